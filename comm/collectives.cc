#include "plait/comm/collectives.h"

#include <algorithm>
#include <map>

namespace plait::internal {
namespace {

class Gathering {
 public:
  Gathering(PlanBuilder& plan, std::span<const Operand> pieces, int axis)
      : plan_(plan), pieces_(pieces), axis_(axis), count_(Count(pieces)) {
    for (const Operand& piece : pieces) bounds_.push_back(bounds_.back() + piece.shape()[axis]);
    Shape shape = pieces[0].shape();
    shape[axis] = bounds_.back();
    for (int i = 0; i < count_; ++i) {
      wholes_.push_back(plan.New(plan.CompNodeOf(pieces[i]), pieces[i].dtype(), shape));
      plan.Copy(pieces[i], Range(i, i, 1));
    }
  }

  std::vector<Operand> Direct() && {
    plan_.BeginExchange();
    for (int distance = 1; distance < count_ && plan_.status().ok(); ++distance) {
      for (int i = 0; i < count_; ++i) {
        const int source = (i + distance) % count_;
        plan_.Copy(pieces_[source], Range(i, source, 1));
      }
    }
    return std::move(wholes_);
  }

  std::vector<Operand> Ring() && {
    for (int held = 1; held < count_ && plan_.status().ok(); ++held)
      Round(held, /*distance=*/1, /*wanted=*/1);
    return std::move(wholes_);
  }

  // Bruck's schedule, which needs no power of two.
  std::vector<Operand> Doubling() && {
    for (int held = 1; held < count_; held *= 2) Round(held, held, std::min(held, count_ - held));
    return std::move(wholes_);
  }

 private:
  // Place i holds `held` pieces from piece i on, wrapping round. It takes the `wanted` next ones
  // from the place `distance` ahead.
  void Round(int held, int distance, int wanted) {
    plan_.BeginExchange();
    for (int i = 0; i < count_; ++i) {
      const int peer = (i + distance) % count_;
      const int first = (i + held) % count_;
      const int before_wrap = std::min(wanted, count_ - first);
      plan_.Copy(Range(peer, first, before_wrap), Range(i, first, before_wrap));
      plan_.Copy(Range(peer, 0, wanted - before_wrap), Range(i, 0, wanted - before_wrap));
    }
  }

  Operand Range(int place, int first, int count) const {
    return wholes_[place].Slice(axis_, bounds_[first], bounds_[first + count] - bounds_[first]);
  }

  PlanBuilder& plan_;
  const std::span<const Operand> pieces_;
  const int axis_;
  const int count_;
  std::vector<int64_t> bounds_ = {0};
  std::vector<Operand> wholes_;
};

}  // namespace

std::vector<Operand> AllGather(PlanBuilder& plan, std::span<const Operand> pieces, int axis,
                               GatherSchedule schedule) {
  // Direct copies wait for nothing but their sources; past a few places there are too many.
  constexpr size_t kMostDirect = 8;
  if (schedule == GatherSchedule::kAuto) {
    schedule = pieces.size() <= kMostDirect ? GatherSchedule::kDirect : GatherSchedule::kDoubling;
  }
  Gathering gathering(plan, pieces, axis);
  if (schedule == GatherSchedule::kDirect) return std::move(gathering).Direct();
  if (schedule == GatherSchedule::kRing) return std::move(gathering).Ring();
  return std::move(gathering).Doubling();
}

void ReduceScatter(PlanBuilder& plan, std::span<const Operand> terms, int axis,
                   std::span<const Operand> parts) {
  std::map<int, std::vector<Operand>> by_comp_node;
  for (const Operand& term : terms) by_comp_node[plan.CompNodeOf(term)].push_back(term);
  std::vector<Operand> sums;
  for (const auto& [comp_node, local] : by_comp_node) {
    if (local.size() == 1) {
      sums.push_back(local[0]);
    } else {
      const DType dtype = IsHalf(local[0].dtype()) ? DType::kF32 : local[0].dtype();
      plan.Sum(local, sums.emplace_back(plan.New(comp_node, dtype, local[0].shape())));
    }
  }
  int64_t begin = 0;
  for (const Operand& part : parts) {
    std::vector<Operand> slices = sums;
    for (Operand& slice : slices) slice = slice.Slice(axis, begin, part.shape()[axis]);
    if (part.buffer != kNone) plan.Sum(slices, part);
    begin += part.shape()[axis];
  }
}

std::vector<Operand> RingShift(PlanBuilder& plan, std::span<const Operand> ring) {
  plan.BeginExchange();
  std::vector<Operand> shifted;
  shifted.reserve(ring.size());
  for (size_t i = 0; i < ring.size(); ++i) {
    shifted.push_back(plan.On(plan.CompNodeOf(ring[i]), ring[(i + 1) % ring.size()]));
  }
  return shifted;
}

}  // namespace plait::internal
