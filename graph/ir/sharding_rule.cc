#include "plait/graph/ir/sharding_rule.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>
#include <utility>

#include "plait/comm/collectives/redistribute.h"
#include "plait/graph/ir/operator.h"

namespace plait::internal {
namespace {

bool Reads(const ShardingContext& node, int input) { return node.op.info().Reads(input); }

// Chooses how to split each label of a rule, by trying the splits that the inputs already have. A
// label's extent is the number of blocks into which all its axes can be split: it is 2 for axes of
// 6 and 4.
class Solver {
 public:
  Solver(const ShardingContext& node, const AxisRule& rule) : node_(node), rule_(rule) {
    kept_partial_ = rule.linear ? ~MeshAxes{0} : 0;
    for (int i = 0; i < node.in.size(); ++i) {
      Measure(rule.inputs[i], node.in[i].shape);
      if (!Reads(node, i)) continue;
      kept_partial_ &= node.in[i].distribution.partial;
      sharded_ |= node.in[i].distribution.sharded();
    }
    for (int i = 0; i < node.out.size(); ++i) Measure(rule.outputs[i], node.out[i].shape);
  }

  ShardingChoice Solve() {
    // Each input in turn keeps its splits, and the others keep theirs where that is compatible.
    int turns_left = 8;  // A concat may have thousands of inputs.
    // An operator without inputs takes one turn too.
    for (int leader = 0; leader < std::max(node_.in.size(), 1) && best_cost_ > 0 && turns_left > 0;
         ++leader) {
      if (leader > 0 && node_.in[leader].distribution.sharded() == 0) continue;
      --turns_left;
      Splits by_label;
      for (const int64_t extent : extents_) by_label.push_back(Split::Whole(extent));
      MeshAxes used = kept_partial_;
      for (int i = 0; i < node_.in.size(); ++i) {
        Adopt((leader + i) % node_.in.size(), by_label, used);
      }
      Consider(by_label);
      // An input may be sharded over a mesh axis that no label has taken. Moving that shard to
      // another label costs less than an all-gather.
      const MeshAxes unassigned = sharded_ & ~used;
      for (int label = 0; unassigned != 0 && label < Count(by_label); ++label) {
        Splits moved = by_label;
        moved[label] = Split::Even(node_.mesh, by_label[label].over | unassigned, extents_[label]);
        if (extents_[label] > 0) Consider(moved);
      }
    }
    return std::move(best_);
  }

 private:
  using Splits = std::vector<Split>;  // These are indexed by label, in units of its extent.

  void Measure(const Labels& labels, const Shape& shape) {
    for (int axis = 0; axis < Count(labels); ++axis) {
      const int label = labels[axis];
      if (label == kWhole) continue;
      extents_.resize(std::max(Count(extents_), label + 1));
      extents_[label] = std::gcd(extents_[label], shape[axis]);
    }
  }

  int64_t UnitOf(int label, int64_t length) const {
    return extents_[label] == 0 ? 1 : length / extents_[label];
  }

  void Adopt(int input, Splits& by_label, MeshAxes& used) const {
    const std::vector<Split>& splits = node_.in[input].distribution.splits;
    for (int axis = 0; axis < Count(splits); ++axis) {
      const int label = rule_.inputs[input][axis];
      const MeshAxes over = splits[axis].over;
      if (label == kWhole || over == 0 || over & used || by_label[label].over != 0) continue;
      Split split = splits[axis];
      const int64_t unit = UnitOf(label, split.length());
      if (unit == 0) continue;  // An empty axis says nothing of the label's other axes.
      if (unit > 1) {
        if (std::ranges::any_of(split.bounds, [&](int64_t bound) { return bound % unit != 0; })) {
          continue;
        }
        for (int64_t& bound : split.bounds) bound /= unit;
      }
      used |= over;
      by_label[label] = std::move(split);
    }
  }

  Distribution Distribute(const Splits& by_label, const Labels& labels, const Shape& shape) const {
    Distribution result{.partial = kept_partial_};
    result.splits.reserve(shape.size());
    for (int axis = 0; axis < Count(shape); ++axis) {
      if (axis >= Count(labels) || labels[axis] == kWhole) {
        result.splits.push_back(Split::Whole(shape[axis]));
        continue;
      }
      const int64_t unit = UnitOf(labels[axis], shape[axis]);
      for (int64_t& bound : result.splits.emplace_back(by_label[labels[axis]]).bounds) {
        bound *= unit;
      }
    }
    return result;
  }

  double BytesToMove(const VarNode& var, const Distribution& from, const Distribution& to) const {
    return MovedElements(node_.mesh, from, to) *
           static_cast<double>(SizeOf(from.StorageOf(var.dtype)));
  }

  void Consider(const Splits& by_label) {
    MeshAxes used = 0;
    for (const Split& split : by_label) used |= split.over;
    ShardingChoice placed;
    double now = 0;
    for (int i = 0; i < node_.in.size(); ++i) {
      const VarNode& input = node_.in[i];
      placed.inputs.push_back(Distribute(by_label, rule_.inputs[i], input.shape));
      if (Reads(node_, i)) now += BytesToMove(input, input.distribution, placed.inputs.back());
    }
    // Partial outputs must be summed later. That cost decides between choices that move data, but a
    // choice that moves none always wins.
    double later = 0;
    for (int i = 0; i < node_.out.size(); ++i) {
      const Distribution summed = Distribute(by_label, rule_.outputs[i], node_.out[i].shape);
      Distribution& output = placed.outputs.emplace_back(summed);
      output.partial |= used & ~output.sharded();
      if (now > 0) later += BytesToMove(node_.out[i], output, summed);
    }
    if (now + later < best_cost_) {
      best_cost_ = now + later;
      best_ = std::move(placed);
    }
  }

  const ShardingContext& node_;
  const AxisRule& rule_;
  std::vector<int64_t> extents_;  // A label's extent is the greatest common divisor of its sizes.
  MeshAxes kept_partial_;
  MeshAxes sharded_ = 0;
  ShardingChoice best_;
  double best_cost_ = std::numeric_limits<double>::infinity();
};

absl::StatusOr<ShardingChoice> RunOnDevice(const ShardingContext& node, int pinned_input,
                                           int device) {
  for (int i = 0; i < node.in.size(); ++i) {
    const Distribution& sharding = node.in[i].distribution;
    if (!Reads(node, i) || sharding.replicated() || sharding.device == device) continue;
    return BadInput(node.in.NameOf(pinned_input), " is on device ", device, " but ",
                    node.in.NameOf(i), " is placed as {", ToString(sharding.Describe(node.mesh)),
                    "}; bring them together with copy or redistribute");
  }
  std::vector<Distribution> outputs;
  outputs.reserve(node.out.size());
  for (int i = 0; i < node.out.size(); ++i) {
    outputs.push_back(Distribution::Pinned(node.out[i].shape, device));
  }
  return node.AsPlaced(std::move(outputs));
}

// Returns the rule without the labels whose splitting would change the order of a sum.
AxisRule InOneOrder(const ShardingContext& node, AxisRule rule) {
  const auto is_summed = [&](int label) {
    for (int i = 0; i < node.out.size(); ++i) {
      if (IsFloat(node.out[i].dtype) && std::ranges::count(rule.outputs[i], label) == 0) {
        return true;
      }
    }
    return false;
  };
  Labels whole;
  for (int i = 0; i < node.in.size(); ++i) {
    for (int axis = 0; axis < Count(rule.inputs[i]); ++axis) {
      const int label = rule.inputs[i][axis];
      if (label == kWhole || !is_summed(label) || std::ranges::count(rule.exact, label) > 0) {
        continue;
      }
      const bool runs = rule.running && i == 0 && node.in[0].shape[axis] != 1;
      (runs ? rule.exact : whole).push_back(label);
      rule.running &= !runs;
    }
  }
  for (std::vector<Labels>* tensors : {&rule.inputs, &rule.outputs}) {
    for (Labels& labels : *tensors) {
      std::ranges::replace_if(
          labels, [&](int label) { return std::ranges::count(whole, label) > 0; }, kWhole);
    }
  }
  rule.linear = false;
  return rule;
}

}  // namespace

Labels Consecutive(int rank, int first) {
  Labels labels(rank);
  std::iota(labels.begin(), labels.end(), first);
  return labels;
}

Labels BroadcastLabels(const Shape& shape, const Shape& target, const Labels& labels) {
  const int added = Count(target) - Count(shape);
  Labels result(shape.size());
  for (int axis = 0; axis < Count(shape); ++axis) {
    result[axis] = shape[axis] == target[added + axis] ? labels[added + axis] : kWhole;
  }
  return result;
}

AxisRule RuleOf(const Program& program, const Node& node) {
  const VarNodes in(program, node.inputs);
  const VarNodes out(program, node.outputs);
  AxisRule rule;
  node.op->Place({Mesh(), *node.op, in, out, &rule}).IgnoreError();
  if (!rule.outputs.empty()) return rule;
  rule.assumed = true;
  for (int i = 0; i < out.size(); ++i) rule.outputs.push_back(Consecutive(out[i].rank()));
  for (int i = 0; i < in.size(); ++i) {
    rule.inputs.push_back(in[i].rank() == out[0].rank()
                              ? BroadcastLabels(in[i].shape, out[0].shape, rule.outputs[0])
                              : Labels(in[i].rank(), kWhole));
  }
  return rule;
}

absl::StatusOr<ShardingChoice> ShardingContext::Follow(const AxisRule& rule) const {
  if (followed != nullptr) *followed = rule;
  for (int i = 0; i < in.size(); ++i) {
    const std::optional<int> device = in[i].distribution.device;
    if (device && Reads(*this, i)) return RunOnDevice(*this, i, *device);
  }
  if (reproducible) return Solver(*this, InOneOrder(*this, rule)).Solve();
  return Solver(*this, rule).Solve();
}

absl::StatusOr<ShardingChoice> ShardingContext::Elementwise(bool linear) const {
  AxisRule rule{.outputs = {Consecutive(out[0].rank())}, .linear = linear};
  for (int i = 0; i < in.size(); ++i) {
    rule.inputs.push_back(BroadcastLabels(in[i].shape, out[0].shape, rule.outputs[0]));
  }
  return Follow(rule);
}

ShardingChoice ShardingContext::AsPlaced(std::vector<Distribution> outputs) const {
  ShardingChoice placed{.outputs = std::move(outputs)};
  for (int i = 0; i < in.size(); ++i) placed.inputs.push_back(in[i].distribution);
  return placed;
}

}  // namespace plait::internal
