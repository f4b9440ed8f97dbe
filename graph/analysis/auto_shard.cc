#include "plait/graph/analysis/auto_shard.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/ir/dims.h"
#include "plait/graph/passes/passes.h"
#include "plait/graph/passes/unroll.h"

namespace plait {
namespace internal {
namespace {

// Sorts the axes of all vars into families that the sharding rules cut alike.
class AxisFamilies {
 public:
  struct Family {
    int64_t blocks = 0;  // All its axes can be cut into this many pieces, and no more.
    bool needed_whole = false;
    bool made = false;      // It holds the columns of a weight in some product.
    bool summed = false;    // It holds the rows of a weight in some product.
    bool attended = false;  // It holds the sequence of some attention.
  };

  explicit AxisFamilies(Program program)
      : program_(std::move(program)),
        parents_(program_.vars.size() * kMaxRank),
        families_(parents_.size()),
        from_params_(program_.vars.size()) {
    std::iota(parents_.begin(), parents_.end(), 0);
    for (VarId id = 0; VarNode& var : program_.vars) {
      var.distribution = Distribution::Replicated(var.shape);
      for (int axis = 0; axis < var.rank(); ++axis) Of(id, axis).blocks = var.shape[axis];
      ++id;
    }
    for (const VarId param : program_.params.vars) from_params_[param] = true;
    for (const Node& node : program_.nodes) {
      if (AsGrad(node) == nullptr && node.op->info().kind != Kind::kOptimiser) Follow(node);
    }
  }

  Family& Of(VarId var, int axis) { return families_[Root(var * kMaxRank + axis)]; }

 private:
  int Root(int axis) {
    while (parents_[axis] != axis) axis = parents_[axis] = parents_[parents_[axis]];
    return axis;
  }

  void Join(int a, int b) {
    const Family other = families_[Root(b)];
    Family& family = families_[parents_[Root(b)] = Root(a)];
    family = {std::gcd(family.blocks, other.blocks), family.needed_whole || other.needed_whole,
              family.made || other.made, family.summed || other.summed,
              family.attended || other.attended};
  }

  void Follow(const Node& node) {
    const AxisRule rule = RuleOf(program_, node);
    std::map<int, int> first_with;
    const auto label = [&](VarId var, const Labels& labels, bool is_input) {
      for (int axis = 0; axis < Count(labels); ++axis) {
        const int id = var * kMaxRank + axis;
        if (labels[axis] != kWhole) {
          Join(first_with.try_emplace(labels[axis], id).first->second, id);
        } else if (is_input && program_.vars[var].shape[axis] > 1) {
          Of(var, axis).needed_whole = true;
        }
      }
    };
    for (int i = 0; i < Count(node.inputs); ++i) label(node.inputs[i], rule.inputs[i], true);
    for (int i = 0; i < Count(node.outputs); ++i) label(node.outputs[i], rule.outputs[i], false);

    for (int i = 0; node.op->info().kind == Kind::kAttention && i < 3; ++i) {
      Of(node.inputs[i], 2).attended = true;
    }
    // Views and casts of a weight are weights too.
    if (node.inputs.size() == 1) from_params_[node.outputs[0]] = from_params_[node.inputs[0]];
    const Kind kind = node.op->info().kind;
    const bool multiplies = kind == Kind::kMatMul || kind == Kind::kQuantizedMatMul;
    for (int i = 0; multiplies && i < Count(node.inputs); ++i) {
      for (int axis = 0; from_params_[node.inputs[i]] && axis < Count(rule.inputs[i]); ++axis) {
        Family& family = Of(node.inputs[i], axis);
        (std::ranges::count(rule.outputs[0], rule.inputs[i][axis]) > 0 ? family.made
                                                                       : family.summed) = true;
      }
    }
  }

  Program program_;
  std::vector<int> parents_;
  std::vector<Family> families_;  // Only the entries of roots are valid.
  std::vector<bool> from_params_;
};

bool IsFreeOn(const std::string& axis, const Declaration& declared) {
  return !declared.placement.device && !declared.placement.axes.contains(axis);
}

void ShardBatch(std::vector<Declaration>& inputs) {
  const auto leader =
      std::ranges::find_if(inputs, [](const Declaration& d) { return !d.shape.empty(); });
  for (Declaration& input : inputs) {
    if (!input.shape.empty() && input.shape[0] == leader->shape[0] && IsFreeOn("dp", input)) {
      input.placement.axes["dp"] = Shard{0};
    }
  }
}

// Tries to make an assumption hold by changing the dims that it names, together or one at a time.
void Satisfy(const Assumption& assumption, const DimSizes& max_sizes, DimSizes& sizes) {
  constexpr int64_t kLargest = 4096;
  const std::set<std::string> names = (assumption.a - assumption.b).Names();
  std::vector<std::set<std::string>> choices = {names};
  for (const std::string& name : names) choices.push_back({name});
  // A size of 1 broadcasts with anything, but it would hide an axis from the sharding rules.
  const Assumption equal{assumption.a, assumption.b};
  for (const std::set<std::string>& changed : choices) {
    DimSizes tried = sizes;
    for (int64_t size = 1; size <= kLargest && !equal.HoldsAt(tried); ++size) {
      for (const std::string& name : changed) {
        const auto most = max_sizes.find(name);
        tried[name] = most == max_sizes.end() ? size : std::min(size, most->second);
      }
    }
    if (!equal.HoldsAt(tried)) continue;
    sizes = std::move(tried);
    return;
  }
}

// The sharding rules work on numbers, but give the same answer for any sizes that leave no axis
// shorter than 2. So this solves for such sizes, subject to what the shape rules assume.
absl::StatusOr<DimSizes> SolveDims(Program program, const DimSizes& given) {
  DimSizes sizes = given;
  for (const std::string& name : DimNames(program)) {
    const auto most = program.max_sizes.find(name);
    sizes.try_emplace(name,
                      most == program.max_sizes.end() ? 2 : std::min<int64_t>(2, most->second));
  }
  const auto size_of = [&](const std::string& name) {
    return DimExpr::Named(name).Substitute(given);
  };
  ABSL_ASSIGN_OR_RETURN(program, Unroll(std::move(program), sizes));
  ABSL_ASSIGN_OR_RETURN(const Assumptions assumed, Substitute(program, size_of));
  std::set<std::string> seen;
  for (const VarNode& var : program.vars) {
    for (const DimExpr& size : var.symbolic_shape ? *var.symbolic_shape : DimExprs()) {
      if (size.number() || !seen.insert(size.ToString()).second) continue;
      Satisfy(Assumption::AtMost(2, size), program.max_sizes, sizes);
    }
  }
  for (int round = 0; round < 2; ++round) {  // A later assumption may undo an earlier one.
    for (const Assumption& one : assumed) {
      if (!one.HoldsAt(sizes)) Satisfy(one, program.max_sizes, sizes);
    }
  }
  return sizes;
}

// Returns the nodes that a run would place, with their patterns fused.
absl::StatusOr<Program> PlacedNodes(const Program& program, const DimSizes& dims) {
  ABSL_ASSIGN_OR_RETURN(const DimSizes sizes, SolveDims(program, dims));
  ABSL_ASSIGN_OR_RETURN(
      Program specialised,
      Annotate("cannot choose shards without sizes for the dims (SessionOptions::dims)",
               Specialise(program, sizes)));
  ABSL_ASSIGN_OR_RETURN(Program fused, FusePatterns(std::move(specialised)));
  for (const Node& node : fused.nodes) {
    if (node.op->info().kind == Kind::kOptimiser) fused.outputs.push_back({"", node.outputs[0]});
  }
  return Simplify(std::move(fused));
}

// The sequence is the axis that attention runs along. If that cannot be followed back to any input,
// it is the second axis of token ids, or of [batch, sequence, features].
void ShardSequence(Program::Sources& inputs, AxisFamilies& families) {
  std::vector<std::pair<Declaration*, int>> attended, usual;
  for (int i = 0; Declaration& input : inputs.declared) {
    const int rank = Count(input.shape);
    for (int axis = 0; axis < rank; ++axis) {
      if (families.Of(inputs.vars[i], axis).attended) attended.emplace_back(&input, axis);
    }
    if (rank == (IsFloat(input.dtype) ? 3 : 2)) usual.emplace_back(&input, 1);
    ++i;
  }
  for (const auto& [input, axis] : attended.empty() ? usual : attended) {
    if (IsFreeOn("sp", *input)) input->placement.axes["sp"] = Shard{axis};
  }
}

void ShardWeights(Program& program, AxisFamilies& families) {
  // This groups the axes of params and states by family, in the order in which they first show the
  // families.
  using Member = std::pair<Declaration*, int>;
  std::vector<std::pair<const AxisFamilies::Family*, std::vector<Member>>> found;
  std::map<const AxisFamilies::Family*, size_t> index;
  for (Program::Sources* sources : {&program.params, &program.states}) {
    for (int i = 0; Declaration& param : sources->declared) {
      for (int axis = 0; axis < Count(param.shape); ++axis) {
        const AxisFamilies::Family& family = families.Of(sources->vars[i], axis);
        if (family.needed_whole || !family.made || !family.summed || family.blocks < 2) continue;
        if (param.shape[axis].named()) continue;
        const auto [at, added] = index.try_emplace(&family, found.size());
        if (added) found.emplace_back().first = &family;
        found[at->second].second.emplace_back(&param, axis);
      }
      ++i;
    }
  }
  for (const auto& [family, members] : found) {
    const auto is_free = [](const Member& member) { return IsFreeOn("tp", *member.first); };
    if (!std::ranges::all_of(members, is_free) ||
        std::ranges::adjacent_find(members, {}, &Member::first) != members.end()) {
      continue;
    }
    for (const auto& [param, axis] : members) {
      param->placement.axes["tp"] = Shard{axis, param->shape[axis].size / family->blocks};
    }
  }
}

}  // namespace
}  // namespace internal

absl::Status AutoShard(Graph& graph, const DimSizes& dims) {
  return internal::CatchExceptions([&]() -> absl::Status {
    internal::Program& program = graph.program();
    ABSL_RETURN_IF_ERROR(CheckDeclarations(program));
    const auto has = [&](std::string_view axis) {
      return std::ranges::count(program.mesh, axis, &MeshAxis::name) > 0;
    };
    if (!has("dp") && !has("tp") && !has("sp")) {
      return internal::BadInput(
          "to choose shards, the mesh needs an axis named dp, tp or sp (Graph::SetMeshAxis)");
    }
    if (has("tp") || has("sp")) {
      ABSL_ASSIGN_OR_RETURN(internal::Program placed, internal::PlacedNodes(program, dims));
      internal::AxisFamilies families(std::move(placed));
      if (has("tp")) ShardWeights(program, families);
      if (has("sp")) ShardSequence(program.inputs, families);
    }
    if (has("dp")) internal::ShardBatch(program.inputs.declared);
    return absl::OkStatus();
  });
}

}  // namespace plait
