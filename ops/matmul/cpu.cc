#include <algorithm>
#include <array>

#include "plait/ops/matmul/kernels.h"
#include "plait/runtime/cpu/convert.h"
#include "plait/runtime/cpu/gemm.h"
#include "plait/runtime/cpu/walk.h"

namespace plait::internal {
namespace {

using cpu::Gemm;
using cpu::Walk;

// A vector unit does about sixteen multiply-adds in the time that a memory-bound kernel takes for
// one element.
int64_t WorkOf(int64_t depth) { return 1 + CeilDiv(depth, 16); }

Layout LastMatrix(const Layout& batch) {
  return batch.Permute(std::array{batch.rank() - 2, batch.rank() - 1});
}

Layout Matrices(const Layout& batch) { return batch.Leading(batch.rank() - 2); }

// Walks the matrices of a, b, c and the last input. A bias is the same for all of them.
Walk BatchOf(const Signature& signature) {
  return {Matrices(signature.inputs[0]), Matrices(signature.inputs[1]),
          Matrices(signature.outputs[0]), Matrices(signature.inputs.back())};
}

Gemm::Problem ProblemOf(const MatMulKernel& kernel, const Signature& signature) {
  const int64_t matrices = Matrices(signature.outputs[0]).size();
  const bool batch_suffices =
      matrices % signature.team == 0 || matrices >= int64_t{4} * signature.team;
  const Layout b = LastMatrix(signature.inputs[1]);
  Gemm::Problem problem{.a = LastMatrix(signature.inputs[0]),
                        .b = kernel.packed ? b.Transposed() : b,
                        .c = LastMatrix(signature.outputs[0]),
                        .min_tiles = batch_suffices ? 1 : signature.team,
                        .packed = kernel.packed};
  problem.accumulate = kernel.accumulates;
  if (kernel.resumes) problem.start = LastMatrix(signature.inputs.back());
  if (kernel.accumulates || kernel.resumes) return problem;
  for (const Layout& addend : std::span(signature.inputs).subspan(2)) {
    problem.addends.push_back(LastMatrix(addend));
  }
  return problem;
}

// Calls `visit(first, last, offsets)` for each matrix that has some of the parts from `begin` up to
// `end`, with its own range of them. Every matrix has `each` parts.
template <class Visit>
void ForEachMatrix(const Walk& batch, int64_t each, int64_t begin, int64_t end,
                   const Visit& visit) {
  batch.ForEach(begin / each, CeilDiv(end, each), [&](int64_t matrix, const Walk::Offsets& at) {
    visit(std::max<int64_t>(begin - matrix * each, 0), std::min(end - matrix * each, each), at);
  });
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

// A half type goes by way of f32, which holds each of its values.
void PackInOwnType(const cpu::FloatMatrix& b, std::byte* packed) {
  if (b.dtype == DType::kF32) return PackPanels(b, reinterpret_cast<float*>(packed));
  constexpr int64_t kRows = 64;
  std::array<float, kRows * cpu::kPanel> wide;
  const cpu::Converter narrow = cpu::Casting(DType::kF32, b.dtype);
  const int64_t size = SizeOf(b.dtype);
  for (int64_t k = 0; k < b.rows; k += kRows) {
    const int64_t rows = std::min(kRows, b.rows - k);
    for (int64_t column = 0; column < b.columns; column += cpu::kPanel) {
      PackPanels(b.Block(k, column, rows, std::min(cpu::kPanel, b.columns - column)), wide.data());
      narrow(reinterpret_cast<const std::byte*>(wide.data()), sizeof(float),
             packed + (column * b.rows + k * cpu::kPanel) * size, size, rows * cpu::kPanel);
    }
  }
}

}  // namespace

int64_t MatMulKernel::ScratchBytes(const Signature& signature) const {
  return IsFloat(signature.outputs[0].dtype) ? Gemm::ScratchBytes(ProblemOf(*this, signature)) : 0;
}

std::optional<Tiling> MatMulKernel::TilingFor(const Signature& signature) const {
  constexpr int64_t kThin = 128;  // A matrix with a side this short stays in the cache.
  const Layout& a = signature.inputs[0];
  const int64_t depth = a.shape.back();
  const bool thin = std::min(depth, signature.outputs[0].shape.back()) <= kThin;
  // A copy of a would be made again for each of a chain's small tiles.
  const bool copies = a.dtype != DType::kF32 || a.strides.back() != 1;
  if (!IsFloat(a.dtype) || depth == 0 || (copies && !thin) || accumulates || resumes) {
    return std::nullopt;
  }
  Tiling tiling = Tiling::Pointwise(signature);
  tiling.inputs[0].back() = tiling.inputs[1].end()[-2] = Tiling::kAll;
  if (packed) std::swap(tiling.inputs[1].back(), tiling.inputs[1].end()[-2]);
  tiling.units.end()[-2] = cpu::kStripRows;
  tiling.units.back() = cpu::kStripColumns;
  tiling.work = WorkOf(depth);
  tiling.needs_columns = !thin;
  return tiling;
}

KernelFn MatMulKernel::ForCpu(const Signature& signature) const {
  const Gemm::Problem problem = ProblemOf(*this, signature);
  if (!IsFloat(problem.c.dtype)) return IntegerProduct(BatchOf(signature), problem);
  const Gemm gemm(problem);
  // Reading the operands is most of the work of a thin product.
  const int64_t work =
      std::max(problem.c.size() * WorkOf(problem.a.shape[1]), problem.a.size() + problem.b.size());
  return [*this, gemm, grain = GrainFor(work / gemm.tiles()), batch = BatchOf(signature),
          has_scratch = Gemm::ScratchBytes(problem) > 0](const KernelContext& context) {
    const auto multiply = [&](int64_t begin, int64_t end, int lane) {
      ForEachMatrix(batch, gemm.tiles(), begin, end, [&](int64_t first, int64_t last, auto& at) {
        Gemm::Matrices matrices{context.input(0) + at[0], context.input(1) + at[1],
                                context.output(0) + at[2],
                                has_scratch ? context.scratch(lane) : nullptr};
        const int biases = has_bias ? 1 : 0;
        if (has_bias) matrices.addends[0] = context.input(2);
        if (has_addend && !accumulates) {
          matrices.addends[biases] = context.input(2 + biases) + at[3];
        }
        if (resumes) matrices.start = context.input(accumulates ? 3 : 2) + at[3];
        for (int64_t tile = first; tile < last; ++tile) gemm.RunTile(context, tile, matrices);
      });
    };
    context.ParallelFor(batch.size() * gemm.tiles(), grain, multiply);
  };
}

KernelFn PackKernel::ForCpu(const Signature& signature) {
  const Walk batch = {Matrices(signature.inputs[0]), Matrices(signature.outputs[0])};
  return [batch, shape = cpu::MatrixOf(signature.inputs[0])](const KernelContext& context) {
    const int64_t strips = CeilDiv(shape.columns, cpu::kStripColumns);
    const auto pack = [&](int64_t begin, int64_t end, int /*lane*/) {
      ForEachMatrix(batch, strips, begin, end, [&](int64_t first, int64_t last, auto& at) {
        cpu::FloatMatrix b = shape;
        b.first = context.input(0) + at[0];
        const int64_t column = first * cpu::kStripColumns;
        const int64_t width = std::min(last * cpu::kStripColumns, b.columns) - column;
        PackInOwnType(b.Block(0, column, b.rows, width),
                      context.output(0) + at[1] + column * b.rows * SizeOf(b.dtype));
      });
    };
    context.ParallelFor(batch.size() * strips, GrainFor(shape.rows * cpu::kStripColumns), pack);
  };
}

}  // namespace plait::internal
