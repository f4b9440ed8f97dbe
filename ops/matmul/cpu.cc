#include <algorithm>
#include <array>

#include "plait/ops/matmul/kernels.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/convert.h"
#include "plait/runtime/cpu/gemm.h"
#include "plait/runtime/cpu/walk.h"

namespace plait::internal {
namespace {

using cpu::Gemm;
using cpu::Walk;

Layout MatrixOf(const Layout& batch) {
  return batch.Permute(std::array{batch.rank() - 2, batch.rank() - 1});
}

Walk BatchOf(const Signature& signature) {
  const int rank = signature.outputs[0].rank() - 2;
  return {signature.inputs[0].Leading(rank), signature.inputs[1].Leading(rank),
          signature.outputs[0].Leading(rank)};
}

Gemm::Problem ProblemOf(const Signature& signature) {
  const int64_t matrices = BatchOf(signature).size();
  const bool batch_suffices =
      matrices % signature.team == 0 || matrices >= int64_t{4} * signature.team;
  return {.a = MatrixOf(signature.inputs[0]),
          .b = MatrixOf(signature.inputs[1]),
          .c = MatrixOf(signature.outputs[0]),
          .min_tiles = batch_suffices ? 1 : signature.team};
}

// Integer products are rare, so this is the plain loop.
KernelFn IntegerProduct(const Walk& batch, const Gemm::Problem& p) {
  return [batch, p, store = cpu::Storing(DType::kI64, p.c.dtype)](const KernelContext& context) {
    const int64_t width = SizeOf(p.c.dtype);
    batch.ForEach(0, batch.size(), [&](int64_t /*index*/, const Walk::Offsets& at) {
      const uint64_t* a = cpu::At(context.input<uint64_t>(0), at[0]);
      const uint64_t* b = cpu::At(context.input<uint64_t>(1), at[1]);
      context.ParallelFor(
          p.c.size(), GrainFor(p.a.shape[1]), [&](int64_t begin, int64_t end, int /*lane*/) {
            for (int64_t element = begin; element < end; ++element) {
              const int64_t i = element / p.c.shape[1];
              const int64_t j = element % p.c.shape[1];
              uint64_t sum = 0;
              for (int64_t k = 0; k < p.a.shape[1]; ++k) {
                sum += a[i * p.a.strides[0] + k * p.a.strides[1]] *
                       b[k * p.b.strides[0] + j * p.b.strides[1]];
              }
              store(reinterpret_cast<std::byte*>(&sum), sizeof(sum),
                    context.output(0) + at[2] + (i * p.c.strides[0] + j) * width, width, 1);
            }
          });
    });
  };
}

}  // namespace

int64_t MatMulKernel::ScratchBytes(const Signature& signature) {
  return IsFloat(signature.outputs[0].dtype) ? Gemm::ScratchBytes(ProblemOf(signature)) : 0;
}

absl::StatusOr<KernelFn> MatMulKernel::ForCpu(const Signature& signature) {
  const Gemm::Problem problem = ProblemOf(signature);
  if (!IsFloat(problem.c.dtype)) return IntegerProduct(BatchOf(signature), problem);
  ABSL_ASSIGN_OR_RETURN(const Gemm gemm, Gemm::Create(problem));
  // A vector unit does about sixteen multiply-adds in the time that a memory-bound kernel takes for
  // one element.
  const int64_t grain = GrainFor(problem.c.size() / gemm.tiles() * CeilDiv(problem.a.shape[1], 16));
  return [gemm, grain, batch = BatchOf(signature)](const KernelContext& context) {
    context.ParallelFor(
        batch.size() * gemm.tiles(), grain, [&](int64_t begin, int64_t end, int lane) {
          for (int64_t task = begin; task < end; ++task) {
            const int64_t matrix = task / gemm.tiles();
            batch.ForEach(matrix, matrix + 1, [&](int64_t /*index*/, const Walk::Offsets& at) {
              gemm.RunTile(context, task % gemm.tiles(),
                           {context.input(0) + at[0], context.input(1) + at[1],
                            context.output(0) + at[2], context.scratch(lane)});
            });
          }
        });
  };
}

}  // namespace plait::internal
