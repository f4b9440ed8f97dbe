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
  return shares ? CeilDiv(length, kernel.chunk()) : 1;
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

// Returns x as [outer, length, inner], where the length is that of the first run of `axes`. The
// later runs are summed now.
Operand FirstRun(PlanBuilder& plan, Operand x, AxisSet axes) {
  Shape shape = x.shape();
  int begin = 0;
  while (!axes[begin]) ++begin;
  int end = begin;
  while (end < Count(shape) && axes[end]) axes.reset(end++);
  for (int axis = end; axis < Count(shape); ++axis) shape[axis] = axes[axis] ? 1 : shape[axis];
  if (plan.OnGpu(plan.CompNodeOf(x)) && !IsFloat(x.dtype())) x = plan.As(DType::kF32, x);
  if (shape != x.shape()) {
    const Operand folded = plan.New(plan.CompNodeOf(x), DType::kF32, shape);
    EmitReduction(plan, {Fold::kSum}, std::exchange(x, folded), axes, folded);
  }
  const auto size = [&](int from, int to) {
    return ElementCount(std::span(shape).subspan(from, to - from));
  };
  return plan.Reshape(x, {size(0, begin), size(begin, end), size(end, Count(shape))});
}

// Keeps the sum of each leaf that the piece closes, and the lanes of the one that it leaves open.
void SumLeaves(PlanBuilder& plan, const Operand& x, RunningSum& sum, bool finishes) {
  const int here = plan.CompNodeOf(x);
  const auto rows = [&](int64_t count) {
    return plan.New(here, DType::kF32, {x.shape()[0], count, x.shape()[2]});
  };
  const int64_t earlier = sum.terms;
  for (const Stretch& stretch : sum.Advance(x.shape()[1], kSumLeaf, finishes)) {
    Operand terms = plan.Dense(x.Slice(1, stretch.begin, stretch.length));
    if (stretch.resumes || !stretch.closes) {
      sum.open = stretch.resumes ? plan.On(here, plan.Linger(sum.open)) : rows(kSumLanes);
      if (!stretch.resumes) plan.Fill(sum.open, 0);
      if (stretch.length > 0) {
        plan.Launch(SumLanesKernel{stretch.resumes ? earlier % kSumLeaf : 0}, {terms, sum.open},
                    {sum.open});
      }
      terms = sum.open;
    }
    if (!stretch.closes) continue;
    plan.Launch(ReduceKernel{Fold::kSum}, {terms},
                {sum.closed.emplace_back(rows(CeilDiv(terms.shape()[1], kSumLeaf)))});
  }
}

}  // namespace

void EmitSum(PlanBuilder& plan, const Operand& x, AxisSet axes, const Operand& result, Relay& relay,
             double divisor) {
  if (!relay.shared()) return EmitReduction(plan, {Fold::kSum, divisor}, x, axes, result);
  if (result.layout.size() == 0) return;
  const Operand terms = FirstRun(plan, x, axes);
  RunningSum& sum = relay.Next();
  SumLeaves(plan, terms, sum, relay.finishes());
  if (!relay.finishes()) return;

  Shape shape = terms.shape();
  shape[1] = CeilDiv(sum.terms, kSumLeaf);
  const Operand leaves = plan.New(plan.CompNodeOf(result), DType::kF32, shape);
  std::vector<PlanBuilder::Transfer> transfers;
  transfers.reserve(sum.closed.size());
  for (int64_t first = 0; const Operand& some : sum.closed) {
    transfers.push_back({plan.Linger(some), leaves.Slice(1, first, some.shape()[1])});
    first += some.shape()[1];
  }
  plan.Exchange(transfers);
  plan.Launch(ReduceKernel{Fold::kSum, divisor, /*of_chunks=*/true}, {leaves},
              {plan.Reshape(result, {shape[0], 1, shape[2]})});
}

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

    const int64_t chunks = !plan.OnGpu(comp_node)
                               ? ChunksFor(kernel, outer, length, inner, plan.team())
                           : plan.KeepsOrder(comp_node) && IsFloat(running)
                               ? CeilDiv(length, kernel.chunk())
                               : GpuChunksFor(outer, length, inner * SizeOf(values.dtype()));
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
