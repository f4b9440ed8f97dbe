#include "plait/ops/matmul/contraction.h"

#include <algorithm>
#include <utility>

#include "plait/ops/matmul/kernels.h"
#include "plait/runtime/cpu/panels.h"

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

}  // namespace

void EmitContraction(PlanBuilder& plan, const Contraction& labels, const Operand& a,
                     const Operand& b, const Operand& result) {
  if (result.layout.size() == 0) return;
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
  const Operand z = product.AsMatrices(plan, batch, sizes, rows, columns);
  const bool packed = PaysToPrepack(plan, y);
  plan.Launch(MatMulKernel{.packed = packed}, {x, packed ? Packed(plan, y) : y}, {z});
}

}  // namespace plait::internal
