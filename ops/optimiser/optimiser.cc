#include "plait/ops/optimiser/optimiser.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <unordered_set>
#include <utility>

#include <absl/strings/str_join.h>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/ir/match.h"
#include "plait/graph/ir/registry.h"
#include "plait/graph/passes/passes.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/optimiser/steps.h"
#include "plait/ops/source/source.h"
#include "plait/ops/transfer/transfer.h"

namespace plait {
namespace internal {
namespace {

Placement StatePlacement(const Declaration& param, const Placement& further) {
  Placement placement = param.placement;
  const auto has_sizes = [](const auto& entry) {
    return !std::get<Shard>(entry.second).sizes.empty();
  };
  if (placement.device || std::ranges::any_of(placement.axes, has_sizes)) return placement;
  for (const auto& [mesh_axis, how] : further.axes) {
    const Shard& shard = std::get<Shard>(how);
    if (ResolveAxis(shard.axis, Count(param.shape)).ok()) placement.axes.emplace(mesh_axis, shard);
  }
  return placement;
}

// Sums of squares that are partial on the same mesh axes are added before they are all-reduced.
Var NormOf(const std::vector<Var>& gradients, const std::vector<Declaration>& states) {
  std::map<std::string, std::vector<Var>> by_kind;
  for (int i = 0; i < Count(gradients); ++i) {
    Placement kind = states[i].placement;
    for (auto& [mesh_axis, how] : kind.axes) how = Partial{};
    by_kind[gradients[i].program()->reproducible ? "" : ToString(kind)].push_back(gradients[i]);
  }
  Var squares;
  for (const auto& [kind, alike] : by_kind) {
    const Var whole = redistribute(SumOfSquares(alike), {});
    squares = squares ? squares + whole : whole;
  }
  return sqrt(squares);
}

// Declares the params that hold an optimiser's state. They start at zero, and are named after the
// param that they serve.
class State {
 public:
  State(Program& program, Declaration like) : program_(program), like_(std::move(like)) {}

  Var Add(std::string_view role) {
    Declaration state = like_;
    state.name = state.key = absl::StrCat("optimiser.", like_.name, ".", role);
    state.alias.clear();
    state.value = *Tensor::Of<int64_t>({}, {0});
    return {&program_, program_.Declare(program_.params, std::move(state))};
  }

  static void Update(Var param, Var value) {
    Program& program = *param.program();
    program.updates.push_back({program.ParamOf(param.id()), value.id()});
  }

 private:
  Program& program_;
  Declaration like_;
};

// The node only records the options, for graph files. `ReplaceOptimisers` rewrites it before
// planning.
class Optimiser final : public Cloneable<Optimiser> {
 public:
  Optimiser(DescentOptions descent, SgdOptions sgd) : descent_(std::move(descent)), sgd_(sgd) {}
  Optimiser(DescentOptions descent, AdamWOptions adam)
      : descent_(std::move(descent)), adam_(adam), is_adam_(true) {}

  OperatorInfo info() const override {
    if (is_adam_) {
      return {"adamw", "loss, params...",
              "Updates the params by AdamW. Gives their gradients' norm.", Kind::kOptimiser};
    }
    return {"sgd", "loss, params...", "Updates the params by SGD. Gives their gradients' norm.",
            Kind::kOptimiser};
  }

  Attributes attributes() override {
    static constexpr std::array<std::string_view, 2> kSchedules = {"linear", "cosine"};
    Attributes all = {{"lr", &descent_.lr, Attribute::kRequired}};
    if (is_adam_) {
      all.insert(all.end(),
                 {{"beta1", &adam_.beta1}, {"beta2", &adam_.beta2}, {"eps", &adam_.eps}});
    } else {
      all.push_back({"momentum", &sgd_.momentum});
    }
    all.insert(all.end(), {{"weight_decay", &descent_.weight_decay},
                           {"decay_vectors", &descent_.decay_vectors},
                           {"clip_norm", &descent_.clip_norm},
                           {"warmup_steps", &descent_.warmup_steps},
                           {"total_steps", &descent_.total_steps},
                           {"schedule", Choice(&descent_.schedule, kSchedules)},
                           {"bounds", &descent_.bounds},
                           {"state_placement", &descent_.state_placement}});
    return all;
  }

  absl::StatusOr<Types> Infer(const ShapeContext& /*in*/) const override { return Types(1); }

  // Builds the gradients, the state and the updates, and returns the norm of the gradients.
  // `reached[i]` says whether the gradient of the loss flows to input i.
  absl::StatusOr<Var> Expand(const std::vector<Var>& in, const std::vector<bool>& reached) const {
    Program& program = *in[0].program();
    ABSL_RETURN_IF_ERROR(CheckOptions());
    const std::span<const Var> params = std::span(in).subspan(1);
    std::vector<Declaration> states;
    for (const Var& param : params) {
      const int index = program.ParamOf(param.id());
      if (index < 0 || !IsFloat(program.params.declared[index].dtype)) {
        return BadInput(program.NameOf(param.id()), " is not a param of a float type");
      }
      const Declaration& declared = program.params.declared[index];
      states.push_back({declared.name, DType::kF32, declared.shape,
                        StatePlacement(declared, descent_.state_placement)});
      states.back().alias = declared.alias;
    }
    ABSL_RETURN_IF_ERROR(Annotate("bounds", CheckBounds(states)));

    std::vector<Var> gradients =
        AddNode(std::make_shared<Grad>(1, Count(params), /*stay_partial=*/true), in, {});
    for (int i = 0; i < Count(params); ++i) {
      gradients[i] = redistribute(gradients[i], states[i].placement);
    }
    const Var norm = NormOf(gradients, states);

    // The name of the step count must not depend on the order of the params, since a checkpoint
    // stores it by name.
    const std::string& first = std::ranges::min_element(states, {}, &Declaration::name)->name;
    const Var steps = State(program, {first, DType::kI64}).Add("steps");
    const Var clipped_by = descent_.clip_norm > 0 ? norm : ScalarBeside(norm, 0, DType::kF32);
    const Var step = BeginStep(steps, in[0], clipped_by);
    State::Update(steps, step);
    for (int i = 0; i < Count(params); ++i) {
      Step(params[i], states[i], reached[1 + i], {step, clipped_by, params[i], gradients[i]});
    }
    return norm;
  }

 private:
  absl::Status CheckOptions() const {
    const auto in_range = [](std::string_view name, double value, double end) {
      if (value >= 0 && value < end) return absl::OkStatus();
      return BadInput(name, " cannot be ", value, end == 1 ? " (valid: 0 up to 1)" : "");
    };
    ABSL_RETURN_IF_ERROR(in_range("lr", descent_.lr, HUGE_VAL));
    ABSL_RETURN_IF_ERROR(in_range("weight_decay", descent_.weight_decay, HUGE_VAL));
    ABSL_RETURN_IF_ERROR(in_range("clip_norm", descent_.clip_norm, HUGE_VAL));
    ABSL_RETURN_IF_ERROR(in_range("momentum", sgd_.momentum, 1));
    ABSL_RETURN_IF_ERROR(in_range("beta1", adam_.beta1, 1));
    ABSL_RETURN_IF_ERROR(in_range("beta2", adam_.beta2, 1));
    ABSL_RETURN_IF_ERROR(in_range("eps", adam_.eps, HUGE_VAL));
    if (descent_.warmup_steps < 0 ||
        (descent_.total_steps != 0 && descent_.total_steps <= descent_.warmup_steps)) {
      return BadInput("cannot warm up for ", descent_.warmup_steps, " steps of ",
                      descent_.total_steps);
    }
    if (descent_.schedule == RateSchedule::kCosine && descent_.total_steps == 0) {
      return BadInput("a cosine schedule needs total_steps");
    }
    const auto is_even_shard = [](const auto& entry) {
      const auto* shard = std::get_if<Shard>(&entry.second);
      return shard != nullptr && *shard == Shard{shard->axis};
    };
    if (!descent_.state_placement.device &&
        std::ranges::all_of(descent_.state_placement.axes, is_even_shard)) {
      return absl::OkStatus();
    }
    return BadInput("state_placement takes only shards, with no unit or sizes");
  }

  absl::Status CheckBounds(const std::vector<Declaration>& trained) const {
    std::vector<std::string_view> names(trained.size());
    std::ranges::transform(trained, names.begin(), &Declaration::name);
    for (const auto& [name, range] : descent_.bounds) {
      if (std::ranges::count(names, name) +
              std::ranges::count(trained, name, &Declaration::alias) ==
          0) {
        return UnknownName("trained param", name, names);
      }
      if (range.size() == 2 && range[0] <= range[1]) continue;
      return BadInput(name, ": expected [low, high], not [", absl::StrJoin(range, ", "), "]");
    }
    return absl::OkStatus();
  }

  // A param of a half type would lose small steps, so its rounding error is kept as state.
  void Step(Var param, const Declaration& like, bool has_gradient, std::vector<Var> inputs) const {
    Program& program = *param.program();
    const DType dtype = program.params.declared[program.ParamOf(param.id())].dtype;
    State state(program, like);
    if (IsHalf(dtype)) inputs.push_back(state.Add("remainder"));
    if (is_adam_ || sgd_.momentum != 0) inputs.push_back(state.Add("momentum"));
    if (is_adam_) inputs.push_back(state.Add("variance"));

    // As in PyTorch, a param that the loss does not depend on stays as it is.
    const bool decays = has_gradient && (descent_.decay_vectors || like.shape.size() > 1);
    DescentRule rule{descent_.lr,
                     decays ? descent_.weight_decay : 0,
                     descent_.clip_norm,
                     descent_.warmup_steps,
                     descent_.total_steps,
                     is_adam_ ? adam_.beta1 : sgd_.momentum,
                     adam_.beta2,
                     adam_.eps,
                     is_adam_,
                     descent_.schedule == RateSchedule::kCosine};
    for (const std::string& name : {like.alias, like.name}) {
      const auto range = descent_.bounds.find(name);
      if (name.empty() || range == descent_.bounds.end()) continue;
      rule.low = static_cast<float>(range->second[0]);
      rule.high = static_cast<float>(range->second[1]);
    }
    const std::vector<Var> next = Descend({rule, like.name}, inputs);
    for (int i = 1; i < Count(next); ++i) State::Update(inputs[3 + i], next[i]);
    State::Update(param, next[0]);
  }

  DescentOptions descent_;
  SgdOptions sgd_;
  AdamWOptions adam_;
  bool is_adam_ = false;
};

bool IsOptimiser(const Node& node) { return node.op->info().kind == Kind::kOptimiser; }

// Returns, for the output of each optimiser, which of its inputs the gradient of its loss reaches.
std::map<VarId, std::vector<bool>> ReachedInputs(const Program& program) {
  std::vector<const Node*> producers(program.vars.size());
  std::map<VarId, std::unordered_set<VarId>> ancestors;  // Nodes that share a loss share the walk.
  std::map<VarId, std::vector<bool>> reached;
  for (const Node& node : program.nodes) {
    for (const VarId output : node.outputs) producers[output] = &node;
    if (!IsOptimiser(node)) continue;
    std::unordered_set<VarId>& seen = ancestors[node.inputs[0]];
    for (std::vector<VarId> pending = {node.inputs[0]}; !pending.empty();) {
      const VarId var = pending.back();
      pending.pop_back();
      if (!seen.insert(var).second || producers[var] == nullptr) continue;
      for (int i = 0; const VarId input : producers[var]->inputs) {
        if (producers[var]->op->info().PassesGradientTo(i++)) pending.push_back(input);
      }
    }
    for (const VarId input : node.inputs) reached[node.outputs[0]].push_back(seen.contains(input));
  }
  return reached;
}

absl::StatusOr<Program> ReplaceOptimisers(Program program) {
  const std::map<VarId, std::vector<bool>> reached = ReachedInputs(program);
  if (reached.empty()) return program;
  const auto expand = [&](const Match& y) {
    const auto* optimiser = y.op<Optimiser>();
    if (optimiser == nullptr) return Var();
    const absl::StatusOr<Var> norm = optimiser->Expand(y.inputs(), reached.at(y.var().id()));
    Program& rewritten = *y.var().program();
    if (!norm.ok()) rewritten.status.Update(Annotate(rewritten.Label(y.node()), norm.status()));
    return norm.value_or(Var());
  };
  const int own_params = Count(program.params.vars);
  const int own_updates = Count(program.updates);
  ABSL_ASSIGN_OR_RETURN(program, Rewrite(std::move(program), expand));
  program.optimiser_params = Count(program.params.vars) - own_params;
  program.optimiser_updates = Count(program.updates) - own_updates;
  std::erase_if(program.nodes, IsOptimiser);
  ABSL_RETURN_IF_ERROR(CheckDeclarations(program));
  return program;
}

Var Optimise(const Optimiser& optimiser, const Arg& loss, std::vector<Var> params) {
  params.insert(params.begin(), loss);
  return AddNode(optimiser.Clone(), params, loss.where)[0];
}

}  // namespace

void RegisterOptimiser(Builtins& builtins) {
  builtins.operators.Add(Optimiser({}, SgdOptions()));
  builtins.operators.Add(Optimiser({}, AdamWOptions()));
  builtins.expansions.push_back(ReplaceOptimisers);
}

}  // namespace internal

Var sgd(Arg loss, const std::vector<Var>& params, DescentOptions descent, SgdOptions options) {
  return Optimise(internal::Optimiser(std::move(descent), options), loss, params);
}

Var adamw(Arg loss, const std::vector<Var>& params, DescentOptions descent, AdamWOptions options) {
  return Optimise(internal::Optimiser(std::move(descent), options), loss, params);
}

}  // namespace plait
