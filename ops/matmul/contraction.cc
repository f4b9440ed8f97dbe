#include "plait/ops/matmul/contraction.h"

#include <algorithm>
#include <utility>

#include <absl/functional/function_ref.h>

#include "plait/ops/matmul/kernels.h"
#include "plait/runtime/cpu/panels.h"
#include "plait/runtime/kernel/sum_order.h"

namespace plait::internal {
namespace {

struct Labelled {
  bool Has(int label) const { return std::ranges::find(labels, label) != labels.end(); }

  // The axes with these labels, in this order.
  Layout Select(const Labels& wanted) const {
    std::vector<int> axes;
    for (const int label : wanted) {
      if (Has(label)) {
        axes.push_back(static_cast<int>(std::ranges::find(labels, label) - labels.begin()));
      }
    }
    return operand.layout.Permute(axes);
  }

  bool Merges(const Labels& group) const {
    const Layout axes = Select(group);
    return axes.Reshape({axes.size()}).has_value();
  }

  // As [batch..., rows, columns], repeated along the batch axes that it lacks.
  Operand AsMatrices(PlanBuilder& plan, Labels order, Shape batch, const Labels& rows,
                     const Labels& columns) const {
    Shape own;
    for (const int label : order) own.push_back(Select({label}).size());
    for (const Labels* group : {&rows, &columns}) {
      order.insert(order.end(), group->begin(), group->end());
      batch.push_back(own.emplace_back(Select(*group).size()));
    }
    return plan.Reshape(operand.With(Select(order)), own).Broadcast(batch);
  }

  // Returns some of the entries along a label, or all of a tensor that lacks it.
  Operand Part(int label, int64_t begin, int64_t length) const {
    if (label == kWhole || !Has(label)) return operand;
    const auto axis = std::ranges::find(labels, label) - labels.begin();
    return operand.Slice(static_cast<int>(axis), begin, length);
  }

  Operand operand;
  Labels labels;
};

// A weight is packed once for all runs, unless the copy would be mostly padding.
bool PaysToPrepack(const PlanBuilder& plan, const Operand& b) {
  const bool mostly_padding = b.shape().back() < cpu::kPanel / 2 && b.layout.size() > GrainFor(1);
  return plan.IsWeight(b) && IsFloat(b.dtype()) && b.layout.size() > 0 && !mostly_padding;
}

// What a batch only repeats is packed once.
Operand Packed(PlanBuilder& plan, const Operand& b) {
  const int columns = b.layout.rank() - 2;
  const Layout distinct = b.layout.WithoutRepeats(columns);
  Shape shape = distinct.Transposed().shape;
  shape[columns] = RoundUp(shape[columns], cpu::kPanel);
  // Without its leading ones, a weight is the same to every plan.
  const auto ones =
      std::find_if(shape.begin(), shape.begin() + columns, [](int64_t n) { return n != 1; }) -
      shape.begin();
  const int rank = Count(shape) - static_cast<int>(ones);
  return plan
      .Prepack(PackKernel{}, b.With(distinct.Permute(Consecutive(rank, Count(shape) - rank))),
               b.dtype(), {shape.end() - rank, shape.end()})
      .Slice(rank - 2, 0, b.shape().back())
      .Broadcast(b.layout.Transposed().shape);
}

// Launches x y, for the terms of a stretch. `extra` has the operands that the kernel's flags ask
// for.
void Multiply(PlanBuilder& plan, MatMulKernel kernel, Operand x, Operand y, const Stretch& terms,
              std::vector<Operand> extra, const Operand& z) {
  x = x.Slice(x.layout.rank() - 1, terms.begin, terms.length);
  y = y.Slice(y.layout.rank() - 2, terms.begin, terms.length);
  kernel.packed = PaysToPrepack(plan, y);
  extra.insert(extra.begin(), {x, kernel.packed ? Packed(plan, y) : y});
  plan.Launch(kernel, std::move(extra), {z});
}

// Adds x y to a running sum, whose operands are shaped like `result`. `as_z` views them as
// matrices.
void Advance(PlanBuilder& plan, const Operand& x, const Operand& y, const Operand& result,
             absl::FunctionRef<Operand(const Operand&)> as_z, RunningSum& sum, bool finishes) {
  const int here = plan.CompNodeOf(result);
  const auto fresh = [&] { return plan.New(here, DType::kF32, result.shape()); };
  const std::vector<Stretch> stretches = sum.Advance(x.shape().back(), kProductLeaf, finishes);
  const bool at_once = sum.closed.empty() && stretches.size() == 1 && !stretches[0].resumes;
  const bool into_result = finishes && (at_once || result.dtype() == DType::kF32);
  if (into_result && !sum.closed.empty()) {
    plan.Copy(plan.Linger(std::exchange(sum.closed[0], result)), result);
  }
  for (const Stretch& terms : stretches) {
    const bool adds = terms.closes && !sum.closed.empty();
    if (adds && terms.length == 0 && !terms.resumes) continue;
    std::vector<Operand> extra;
    if (adds) extra.push_back(as_z(sum.closed[0] = plan.On(here, plan.Linger(sum.closed[0]))));
    if (terms.resumes) extra.push_back(as_z(sum.open = plan.On(here, plan.Linger(sum.open))));
    if (terms.closes && !adds) {
      sum.closed = {into_result ? result : terms.resumes ? sum.open : fresh()};
    }
    if (!terms.closes && !terms.resumes) sum.open = fresh();
    Multiply(plan, {.has_addend = adds, .accumulates = adds, .resumes = terms.resumes}, x, y, terms,
             std::move(extra), as_z(terms.closes ? sum.closed[0] : sum.open));
  }
  if (finishes && !into_result) plan.Copy(sum.closed[0], result);
}

void EmitTile(PlanBuilder& plan, const Contraction& labels, const Operand& a, const Operand& b,
              const Operand& result, RunningSum& sum, bool finishes) {
  const auto widened = [&](const Operand& x) {
    return IsFloat(x.dtype()) ? x : plan.As(DType::kI64, x);
  };
  Labelled left{widened(a), labels.a};
  Labelled right{widened(b), labels.b};
  const Labelled product{result, labels.result};

  // The result's last axis gives the columns, so that its rows are dense.
  Labels batch = labels.result;
  std::erase(batch, kWhole);
  Labels columns;
  if (!batch.empty() && left.Has(batch.back()) != right.Has(batch.back())) {
    if (left.Has(batch.back())) std::swap(left, right);
    columns = {batch.back()};
    batch.pop_back();
  }
  // The rows are as many of the left's own axes as strides can merge: one large product is
  // faster than many small ones.
  Labels rows;
  for (int i = Count(batch) - 1; i >= 0; --i) {
    Labels more = rows;
    more.insert(more.begin(), batch[i]);
    if (right.Has(batch[i]) || !left.Merges(more) || !product.Merges(more)) continue;
    rows = std::move(more);
    batch.erase(batch.begin() + i);
  }
  Labels depth = left.labels;
  std::erase_if(depth, [&](int label) { return label == kWhole || product.Has(label); });

  const Shape sizes = product.Select(batch).shape;
  const Operand x = left.AsMatrices(plan, batch, sizes, rows, depth);
  const Operand y = right.AsMatrices(plan, batch, sizes, depth, columns);
  const auto as_z = [&](const Operand& z) {
    return Labelled{z, labels.result}.AsMatrices(plan, batch, sizes, rows, columns);
  };
  Advance(plan, x, y, result, as_z, sum, finishes);
}

constexpr int64_t kMostTiles = 16;

// Returns the axis of a result to cut into tiles, and their length. A tile is about as large as the
// kernel's own, so the cut costs little.
std::pair<int, int64_t> TilesOf(const Shape& shape) {
  constexpr int64_t kLeastRows = 256;
  constexpr int64_t kLeastColumns = 384;
  const int last = Count(shape) - 1;
  const int64_t down = std::min(ElementCount(shape) / shape[last] / kLeastRows, kMostTiles);
  const int64_t across = std::clamp<int64_t>(shape[last] / kLeastColumns, 1, kMostTiles);
  if (down < std::max<int64_t>(across, 2)) {
    return {last, RoundUp(CeilDiv(shape[last], across), cpu::kStripColumns)};
  }
  int axis = 0;
  while (shape[axis] == 1) ++axis;
  return {axis, CeilDiv(shape[axis], down)};
}

}  // namespace

void EmitContraction(PlanBuilder& plan, const Contraction& labels, const Operand& a,
                     const Operand& b, const Operand& result) {
  RunningSum sum;
  if (result.layout.size() > 0) EmitTile(plan, labels, a, b, result, sum, /*finishes=*/true);
}

void EmitContraction(PlanBuilder& plan, const Contraction& labels,
                     std::span<const ContractionPiece> pieces) {
  for (int64_t tile = 0; tile < kMostTiles; ++tile) {
    for (const auto& [a, b, result, relay] : pieces) {
      if (result.layout.size() == 0) continue;
      if (relay->positions() == 1 || result.layout.size() == 1) {
        if (tile == 0) EmitTile(plan, labels, a, b, result, relay->Next(), relay->finishes());
        continue;
      }
      const auto [axis, step] = TilesOf(result.shape());
      const int64_t begin = tile * step;
      const int64_t length = std::min(step, result.shape()[axis] - begin);
      if (length <= 0) continue;
      const int label = labels.result[axis];
      EmitTile(plan, labels, Labelled{a, labels.a}.Part(label, begin, length),
               Labelled{b, labels.b}.Part(label, begin, length), result.Slice(axis, begin, length),
               relay->Next(), relay->finishes());
    }
  }
}

}  // namespace plait::internal
