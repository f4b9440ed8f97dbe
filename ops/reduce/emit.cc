#include "plait/ops/reduce/emit.h"

#include <algorithm>
#include <utility>

namespace plait::internal {
namespace {

// Returns into how many chunks to cut `length`. A few long folds are cut, so that
// they keep a team busy and can stop. That changes no bit of the result.
int64_t ChunksFor(const ReduceKernel& kernel, int64_t outer, int64_t length, int64_t inner,
                  int team) {
  const bool shares = outer < int64_t{16} * team && length >= 2 * GrainFor(inner);
  return shares ? CeilDiv(length, kernel.cpu_chunk()) : 1;
}

// The same for a GPU, where a block of threads takes a chunk of up to 32 columns of 16 bytes. One
// launch is quicker than two, unless a block would have much to read.
int64_t GpuChunksFor(int64_t outer, int64_t length, int64_t row_bytes) {
  constexpr int64_t kBlocks = 1024;
  constexpr int64_t kStripBytes = 512;
  constexpr int64_t kFewestBytes = 64 << 10;
  const int64_t worthwhile = length * std::min(row_bytes, kStripBytes) / kFewestBytes;
  const int64_t strips = std::max<int64_t>(outer * CeilDiv(row_bytes, kStripBytes), 1);
  return std::max<int64_t>(std::min(kBlocks / strips, worthwhile), 1);
}

// Moves the last kept axis to the end if that makes the view dense, as it does for an image whose
// channels are last in memory. An axis of one element takes its place, so no sum changes its order.
Operand WithKeptAxisLast(const Operand& x, AxisSet axes) {
  Layout moved = x.layout;
  int kept = moved.rank() - 1;
  while (kept >= 0 && axes[kept]) --kept;
  if (kept < 0 || moved.rank() == kMaxRank || moved.IsDense()) return x;
  moved.shape.push_back(std::exchange(moved.shape[kept], 1));
  moved.strides.push_back(x.layout.strides[kept]);
  return moved.IsDense() ? x.With(moved) : x;
}

}  // namespace

void EmitReduction(PlanBuilder& plan, ReduceKernel kernel, const Operand& given, AxisSet axes,
                   const Operand& result) {
  if (result.layout.size() == 0) return;
  const Operand x = WithKeptAxisLast(given, axes);
  const int comp_node = plan.CompNodeOf(result);
  const DType running = IsFloat(result.dtype()) ? DType::kF32 : DType::kI64;
  const bool as_it_is = !plan.OnGpu(comp_node) || (IsFloat(x.dtype()) && IsFloat(running));

  // Each launch folds the last run of reduced axes that is left. A kept axis ends a run even if its
  // size is 1, so that the order of a sum does not depend on how many sums there are.
  Operand values = plan.Dense(as_it_is ? x : plan.As(running, x));
  Shape shape = x.shape();
  const auto left = [&](int axis) { return axes[axis] && shape[axis] != 1; };
  while (true) {
    int axis = Count(shape) - 1;
    int64_t inner = 1;
    int64_t length = 1;
    for (; axis >= 0 && !left(axis); --axis) inner *= shape[axis];
    for (; axis >= 0 && axes[axis]; --axis) {
      length *= std::exchange(shape[axis], 1);
    }
    const int64_t outer = ElementCount(std::span(shape).first(axis + 1));
    values = plan.Reshape(values, {outer, length, inner});

    const int64_t chunks = plan.OnGpu(comp_node)
                               ? GpuChunksFor(outer, length, inner * SizeOf(values.dtype()))
                               : ChunksFor(kernel, outer, length, inner, plan.team());
    if (chunks > 1) {
      const Operand partial = plan.New(comp_node, running, {outer, chunks, inner});
      plan.Launch(ReduceKernel{kernel.fold}, {values}, {partial});
      values = partial;
    }
    kernel.of_chunks = chunks > 1;
    if (ElementCount(shape) == result.layout.size()) {
      return plan.Launch(kernel, {values}, {plan.Reshape(result, {outer, 1, inner})});
    }
    const Operand folded = plan.New(comp_node, running, {outer, 1, inner});
    plan.Launch(ReduceKernel{.fold = kernel.fold, .of_chunks = kernel.of_chunks}, {values},
                {folded});
    values = folded;
  }
}

}  // namespace plait::internal
