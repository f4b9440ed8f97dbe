#include "plait/graph/passes/cuts.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "plait/graph/ir/operator.h"
#include "plait/graph/passes/forecast.h"
#include "plait/graph/passes/fully_shard.h"

namespace plait::internal {
namespace {

bool HasRows(const Cut& cut) { return cut && cut->axis; }

// A micro-batch is a shard in time. So a trial splits the rows over three positions, and sees what
// the operator's own rules make of that. It relies on nothing that a mesh does not rely on.
class Trial {
 public:
  Trial(const Program& program, const Node& node, int64_t rows) : node_(node), rows_(rows) {
    alone_.reproducible = program.reproducible;
    for (std::vector<VarId>* vars : {&node_.inputs, &node_.outputs}) {
      for (VarId& var : *vars) {
        const VarNode& original = program.vars[std::exchange(var, alone_.NewVar())];
        static_cast<TensorType&>(alone_.vars[var]) = original;
      }
    }
  }

  // Returns all the cuts if the sharding rule accepts these. It may cut further inputs.
  std::optional<NodeCuts> Place(const std::vector<Cut>& given) {
    for (int i = 0; i < Count(given); ++i) {
      VarNode& input = alone_.vars[node_.inputs[i]];
      input.distribution = DistributionOf(given[i], input.shape);
    }
    const ShardingContext context{mesh_,
                                  *node_.op,
                                  VarNodes(alone_, node_.inputs),
                                  VarNodes(alone_, node_.outputs),
                                  &(rule_ = {}),
                                  alone_.reproducible};
    // A placement that a graph asks for says nothing of time.
    const absl::StatusOr<ShardingChoice> placed =
        node_.op->info().kind == Kind::kIdentity ? context.AsPlaced({context.in[0].distribution})
                                                 : node_.op->Place(context);
    NodeCuts cuts;
    if (!placed.ok() || !Adopt(placed->inputs, node_.inputs, cuts.inputs) ||
        !Adopt(placed->outputs, node_.outputs, cuts.outputs)) {
      return std::nullopt;
    }
    for (int i = 0; i < Count(given); ++i) {
      const bool newly_cut = !given[i] && HasRows(cuts.inputs[i]);
      if (cuts.inputs[i] != given[i] && !newly_cut) return std::nullopt;
    }
    return cuts;
  }

  // Returns whether the positions depend on each other, when they are placed as they last were.
  bool Couples(const NodeCuts& cuts, std::vector<bool> needed) const {
    for (int i = 0; i < std::min(Count(cuts.inputs), Count(rule_.inputs)); ++i) {
      const std::optional<int> axis = AxisOfRows(cuts.inputs[i]);
      if (axis && std::ranges::count(rule_.coupled, rule_.inputs[i][*axis]) > 0) return true;
    }
    return LowerAlone(alone_, node_, mesh_, std::move(needed)).communicates();
  }

  // In a reproducible run, a micro-batch can add its term only to a running sum.
  bool AddsTerms() const { return !alone_.reproducible || rule_.running; }

 private:
  // The first and the last row are by themselves, which shows a rule that takes rows in groups.
  Distribution DistributionOf(const Cut& cut, const Shape& shape) const {
    Distribution distribution = Distribution::Replicated(shape);
    if (cut && cut->axis) {
      const int64_t unit = cut->unit;
      distribution.splits[*cut->axis] = {Only(0), {0, unit, (rows_ - 1) * unit, rows_ * unit}};
    } else if (cut) {
      distribution.partial = Only(0);
    }
    return distribution;
  }

  // Gives the vars their distributions. Returns false if one of those stands for no cut.
  bool Adopt(std::span<const Distribution> placed, std::span<const VarId> vars,
             std::vector<Cut>& cuts) {
    for (int i = 0; i < Count(vars); ++i) {
      VarNode& var = alone_.vars[vars[i]];
      Cut& cut = cuts.emplace_back();
      if (placed[i].partial != 0) cut.emplace();
      for (int axis = 0; axis < Count(placed[i].splits); ++axis) {
        if (placed[i].splits[axis].over != 0) cut = MicroBatch{axis, var.shape[axis] / rows_};
      }
      var.distribution = DistributionOf(cut, var.shape);
      if (var.distribution != placed[i] || (cut && cut->unit == 0)) return false;
    }
    return true;
  }

  const Mesh mesh_ = *Mesh::Create({{"rows", 3}});
  Program alone_;
  Node node_;
  AxisRule rule_;
  const int64_t rows_;
};

class CutFinder {
 public:
  CutFinder(const Program& program, const Batch& batch, const std::vector<int>& reads)
      : program_(program),
        reads_(reads),
        rows_(batch.rows),
        found_(program.nodes.size()),
        cuts_(program.vars.size()),
        producers_(program.vars.size(), kNone) {
    for (const VarId input : batch.inputs) {
      cuts_[input] = MicroBatch{0, program.vars[input].shape[0] / rows_};
    }
  }

  std::vector<std::optional<NodeCuts>> Find() && {
    const std::vector<bool> scatters = ScatteringNodes(program_);
    for (int index = 0; index < Count(program_.nodes); ++index) {
      for (const VarId output : program_.nodes[index].outputs) producers_[output] = index;
      Follow(index, /*takes_terms=*/scatters[index] && !program_.reproducible);
      while (!wanted_.empty()) {
        const auto [var, cut] = wanted_.back();
        wanted_.pop_back();
        FollowBack(var, cut);
      }
    }
    return std::move(found_);
  }

 private:
  // The inputs may disagree, as in the product of the rows with their own transpose. The largest
  // then stays cut.
  void Follow(int index, bool takes_terms) {
    const Node& node = program_.nodes[index];
    std::vector<Cut> given(node.inputs.size());
    std::vector<int> leaders;
    for (int i = 0; i < Count(given); ++i) {
      const Cut& cut = cuts_[node.inputs[i]];
      if (HasRows(cut) || (takes_terms && node.op->info().Reads(i))) given[i] = cut;
      if (given[i]) leaders.push_back(i);
    }
    if (leaders.empty()) return;
    Trial trial(program_, node, rows_);
    std::optional<NodeCuts> cuts = trial.Place(given);
    std::ranges::stable_sort(leaders, std::greater(), [&](int i) {
      return ElementCount(program_.vars[node.inputs[i]].shape);
    });
    constexpr int kMostLeaders = 4;  // A concat may have thousands of inputs.
    for (int turn = 0; !cuts && turn < std::min(Count(leaders), kMostLeaders); ++turn) {
      std::vector<Cut> one(given.size());
      one[leaders[turn]] = given[leaders[turn]];
      cuts = trial.Place(one);
    }
    if (!cuts) return;
    // What a node makes of the whole batch may still have rows, for later nodes to cut.
    const bool separates = Accept(index, trial, *cuts);
    for (int i = 0; i < Count(node.outputs); ++i) {
      if (separates || HasRows(cuts->outputs[i])) cuts_[node.outputs[i]] = cuts->outputs[i];
    }
  }

  // A node wants the rows of a var that comes from no input, such as the embedding of a constant
  // that was expanded to the batch's size. Its node should then make only those rows.
  void FollowBack(VarId var, const Cut& wanted) {
    const int index = producers_[var];
    if (cuts_[var] || index == kNone) return;
    cuts_[var] = wanted;
    const Node& node = program_.nodes[index];
    if (node.outputs.size() > 1) return;
    Trial trial(program_, node, rows_);
    for (int i = 0; i < Count(node.inputs); ++i) {
      const Shape& shape = program_.vars[node.inputs[i]].shape;
      for (int axis = 0; axis < Count(shape); ++axis) {
        if (shape[axis] == 0 || shape[axis] % rows_ != 0) continue;
        std::vector<Cut> one(node.inputs.size());
        one[i] = MicroBatch{axis, shape[axis] / rows_};
        std::optional<NodeCuts> cuts = trial.Place(one);
        if (cuts && cuts->outputs[0] == wanted && Accept(index, trial, *cuts)) return;
      }
    }
  }

  // Keeps the cuts, and returns true, if the micro-batches can run apart.
  bool Accept(int index, const Trial& trial, NodeCuts& cuts) {
    const Node& node = program_.nodes[index];
    std::vector<bool> needed;
    for (int i = 0; const VarId output : node.outputs) {
      Cut& cut = cuts.outputs[i++];
      needed.push_back(reads_[output] > 0);
      if (!cut && i > 1 && !needed.back()) cut.emplace();  // Nothing will collect it.
      // A lookup in the rows of a mask is formally a sum, but it is better done once.
      if (!cut || (!cut->axis && !IsFloat(program_.vars[output].dtype))) return false;
      if (!cut->axis && needed.back() && !trial.AddsTerms()) return false;
    }
    if (program_.WritesState(node) || !RowsStayInPlace(node, cuts) ||
        trial.Couples(cuts, std::move(needed))) {
      return false;
    }
    found_[index] = cuts;
    for (int i = 0; i < Count(node.inputs); ++i) {
      if (HasRows(cuts.inputs[i])) wanted_.emplace_back(node.inputs[i], cuts.inputs[i]);
    }
    return true;
  }

  // Each position cuts its own rows. So all the vars must give it the same ones, and whole ones.
  bool RowsStayInPlace(const Node& node, const NodeCuts& cuts) const {
    std::optional<Split> shared;
    const auto agrees = [&](VarId var, const Cut& cut) {
      if (!HasRows(cut)) return true;
      Split split = program_.vars[var].distribution.splits[*cut->axis];
      for (int64_t& bound : split.bounds) {
        if (bound % cut->unit != 0) return false;
        bound /= cut->unit;
      }
      if (!shared) shared = split;
      return split == *shared;
    };
    for (int i = 0; i < Count(node.inputs); ++i) {
      if (node.op->info().Reads(i) && !agrees(node.inputs[i], cuts.inputs[i])) return false;
    }
    return std::ranges::equal(node.outputs, cuts.outputs, agrees);
  }

  const Program& program_;
  const std::vector<int>& reads_;
  const int64_t rows_;
  std::vector<std::optional<NodeCuts>> found_;  // This is indexed by node.
  std::vector<Cut> cuts_;                       // These two are indexed by var.
  std::vector<int> producers_;
  std::vector<std::pair<VarId, Cut>> wanted_;
};

}  // namespace

Batch BatchOf(const Program& program) {
  const auto claim = [&](int input) {
    const VarNode& var = program.vars[program.inputs.vars[input]];
    if (var.rank() == 0) return 0;
    if (program.inputs.declared[input].shape[0].named()) return 3;
    return var.distribution.splits[0].over != 0 ? 2 : 1;
  };
  int leader = 0;
  for (int i = 0; i < Count(program.inputs.vars); ++i) {
    leader = claim(i) > claim(leader) ? i : leader;
  }
  if (program.inputs.vars.empty() || claim(leader) == 0) return {};
  const VarId first = program.inputs.vars[leader];
  Batch batch{program.vars[first].shape[0], {first}};
  for (int i = leader + 1; i < Count(program.inputs.vars) && batch.rows > 0; ++i) {
    if (claim(i) != claim(leader)) continue;
    // Under a name of its own, an input may have several rows for each row of the batch.
    const int64_t rows = program.vars[program.inputs.vars[i]].shape[0];
    if (rows == batch.rows || (claim(i) == 3 && rows > 0 && rows % batch.rows == 0)) {
      batch.inputs.push_back(program.inputs.vars[i]);
    }
  }
  return batch;
}

std::vector<std::optional<NodeCuts>> FindCuts(const Program& program, const Batch& batch,
                                              const std::vector<int>& reads) {
  return CutFinder(program, batch, reads).Find();
}

}  // namespace plait::internal
