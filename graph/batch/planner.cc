#include "plait/graph/batch/planner.h"

#include <algorithm>
#include <bit>
#include <utility>

#include <absl/strings/str_join.h>

#include "plait/graph/analysis/row_axes.h"
#include "plait/graph/ir/core_operators.h"

namespace plait::internal {
namespace {

constexpr int kMostCached = 1024;

// A full run keeps the devices busy, and on a few cores it takes some tens of milliseconds.
int64_t DefaultRows(const Target& target) {
  const int64_t gpus = std::ssize(target.topology.Gpus());
  return gpus > 0 ? 8192 * gpus : std::max<int64_t>(384, int64_t{64} * target.threads);
}

bool IsView(const Node& node) {
  using enum Kind;
  const Kind kind = node.op->info().kind;
  return kind == kReshape || kind == kTranspose || kind == kSlice || kind == kBroadcast;
}

// Returns a hash of the operators that compute, and of where their sums are split.
size_t ArithmeticOf(const Program& program) {
  std::string text;
  for (const Node& node : program.nodes) {
    if (IsView(node) || node.inputs.empty() || dynamic_cast<const Reshard*>(node.op.get())) {
      continue;
    }
    absl::StrAppend(&text, node.op->info().name,
                    program.vars[node.outputs[0]].distribution.partial);
  }
  return std::hash<std::string>()(text);
}

// Estimates a run's work, in multiply-adds.
struct Work {
  static constexpr double kPerElement = 8;

  explicit Work(const Program& program) {
    for (const VarId input : program.inputs.vars) {
      total += kPerElement * StepsFor(program.vars[input].shape);
    }
    for (const Node& node : program.nodes) {
      if (!IsView(node) && node.op->info().kind != Kind::kAppend) Add(program, node);
    }
  }

  void Add(const Program& program, const Node& node) {
    using enum Kind;
    const OperatorInfo info = node.op->info();
    const Shape& out = program.vars[node.outputs[0]].shape;
    std::vector<Shape> in;
    double largest = StepsFor(out);
    for (const VarId input : node.inputs) {
      in.push_back(program.vars[input].shape);
      if (info.Reads(Count(in) - 1)) largest = std::max(largest, StepsFor(in.back()));
    }
    // Without a cost rule, a node passes once over its largest tensor, unless that is a table.
    const double steps = node.op->MultiplyAdds(in, out);
    total += steps + kPerElement * (steps > 0 || info.kind == kGather ? StepsFor(out) : largest);
    if (steps == 0) return;
    if (info.kind == kConvolution) per_row += StepsFor(in[1]);
    if (info.kind == kQuantizedMatMul || (info.kind == kMatMul && in[1].size() <= 2)) {
      const int64_t count = ElementCount(out) / (out.empty() ? 1 : out.back());
      with_weights += steps;
      per_row += steps / static_cast<double>(count);
      rows = std::max(rows, count);
    }
  }

  double total = 0;
  double per_row = 0;  // This is what one token or pixel costs in products with weights.
  // These describe the products with a single matrix, which requests can share.
  double with_weights = 0;
  int64_t rows = 1;
};

// Returns the inputs that have the dim, unless one has it on another axis than its first.
std::set<std::string> InputsLedBy(const Program& program, const Dim& dim) {
  std::set<std::string> inputs;
  for (const Declaration& input : program.inputs.declared) {
    const int64_t axes = std::ranges::count(input.shape, dim);
    if (axes == 0) continue;
    if (axes > 1 || input.shape[0] != dim) return {};
    inputs.insert(input.name);
  }
  return inputs;
}

void FindPlaces(const Program& program, RequestPlan::Batch& batch) {
  for (const VarId id : program.inputs.vars) {
    const VarNode& input = program.vars[id];
    if (!batch.inputs.contains(input.name)) continue;
    const int64_t places = input.distribution.splits[0].pieces() / batch.size;
    if (places < 2) continue;
    batch.places = static_cast<int>(places);
    batch.split_inputs[input.name] = input.distribution;
  }
}

// Planning takes longer than a GPU's run, so few sizes are planned: every position gets room for
// the rows of the fullest, and up to an eighth more. Nothing reads the rows that are left over.
std::vector<int64_t> RoundedUp(std::vector<int64_t> rows, int positions) {
  for (auto value = rows.begin(); value != rows.end(); value += positions) {
    const auto most = static_cast<uint64_t>(*std::max_element(value, value + positions));
    const auto step = static_cast<int64_t>(std::max<uint64_t>(std::bit_floor(most) / 8, 1));
    std::fill_n(value, positions, RoundUp(static_cast<int64_t>(most), step));
  }
  return rows;
}

int64_t StateBytesOnHost(const Program& program, const Target& target) {
  int64_t bytes = 0;
  for (const VarId id : program.states.vars) {
    const VarNode& var = program.vars[id];
    for (int position = 0; position < target.mesh.size(); ++position) {
      if (!var.distribution.Includes(position) || target.topology.OnGpu(position)) continue;
      // Anything this large is refused, and the sum must not overflow first.
      bytes = std::min(bytes, int64_t{1} << 60) +
              ElementCount(var.distribution.BoxAt(target.mesh, position).shape) * SizeOf(var.dtype);
    }
  }
  return bytes;
}

}  // namespace

Planner::Planner(Engine& engine, int64_t max_rows)
    : engine_(engine),
      max_rows_(max_rows > 0 ? max_rows : DefaultRows(engine.target())),
      requests_(engine.plans().most_bytes() / 2, kMostCached),
      runs_(engine.plans().most_bytes() / 2, kMostCached) {
  weights_ = MemoryUsageOfParams(engine.program(), engine.target()).value_or(MemoryUsage());
  const int64_t packed = weights_[Device()];
  spend_memory_ = CheckMemory({{Device(), packed}}).ok();
  if (spend_memory_ && !engine.quantized()) weights_[Device()] += packed;
}

absl::Status Planner::CheckMemory(MemoryUsage workspace) const {
  for (const auto& [device, bytes] : weights_) workspace[device] += bytes;
  return engine_.CheckMemory("a joined run needs", workspace);
}

absl::StatusOr<std::shared_ptr<const RequestPlan>> Planner::PlanFor(const PlanKey& key) {
  // A row of a small model counts as this much, so that no piece is too short to be worth a run.
  constexpr double kLeastPerRow = 1 << 20;
  // A long run has more work than this, which is a tenth of a second on a core, and than this many
  // full runs.
  constexpr double kLongWork = 0x1p33;
  constexpr double kLongLoad = 4;
  if (std::shared_ptr<const RequestPlan> found = requests_.Find(key)) return found;
  ABSL_ASSIGN_OR_RETURN(Program program, engine_.ProgramFor(key));
  auto plan = std::make_shared<RequestPlan>(key);
  for (const auto& [name, var] : program.outputs) {
    plan->outputs.push_back({{program.vars[var]}, name});
  }
  plan->state_bytes = StateBytesOnHost(program, engine_.target());
  plan->arithmetic = ArithmeticOf(program);
  const Work work(program);
  const double full = static_cast<double>(max_rows_) * std::max(work.per_row, kLeastPerRow);
  plan->rows = work.rows;
  plan->load = work.total / full;

  // The params of a graph that has updates could change between the pieces of a request.
  if (plan->load > 1 && program.updates.empty()) {
    FindBatch(*plan);
    CutIntoPieces(*plan);
  } else if (plan->load <= 1 && !key.updates) {
    ABSL_RETURN_IF_ERROR(
        AllowJoining(*plan, std::move(program), 8 * work.with_weights < work.total));
  }
  plan->is_long = !key.updates && plan->load > kLongLoad && plan->load * full > kLongWork;
  requests_.Add(key, plan, plan->own.plan_bytes);
  return plan;
}

void Planner::FindBatch(RequestPlan& plan) const {
  if (!engine_.program().states.vars.empty()) return;
  Graph graph;
  Program& program = graph.program() = engine_.program();
  program.updates.clear();
  std::erase_if(program.outputs, [&](const Program::Output& output) {
    return std::ranges::count(plan.outputs, output.name, &RequestPlan::Output::name) == 0;
  });
  std::set<std::string> tried;
  for (const Declaration& input : program.inputs.declared) {
    if (input.shape.empty() || !input.shape[0].named()) continue;
    const std::string& dim = input.shape[0].name;
    if (!tried.insert(dim).second || engine_.fixed_dims().contains(dim)) continue;
    std::set<std::string> inputs = InputsLedBy(program, dim);
    DimSizes sizes = plan.key.sizes;
    const int64_t size = sizes[dim];
    if (inputs.empty() || size == 0) continue;
    sizes[dim] = std::max<int64_t>(size, 2);
    const auto axes = FindRowAxes(graph, inputs, sizes);
    const auto separate = [](const auto& output) { return output.second.mixed_by.empty(); };
    if (!axes.ok() || !std::ranges::all_of(*axes, separate)) continue;
    for (RequestPlan::Output& output : plan.outputs) output.axis = axes->at(output.name).axis;
    plan.batch = {dim, std::move(inputs), size};
    return;
  }
}

void Planner::CutIntoPieces(RequestPlan& plan) const {
  const std::string& dim = plan.batch.dim;
  const int64_t size = plan.batch.size;
  if (size == 0) return;
  const auto keeps_bits = [&](int64_t items) {
    PlanKey key = plan.key;
    key.sizes[dim] = items;
    const absl::StatusOr<Program> program = engine_.ProgramFor(key);
    return program.ok() && ArithmeticOf(*program) == plan.arithmetic;
  };
  const int64_t most = std::max<int64_t>(
      static_cast<int64_t>(static_cast<double>(size) / plan.load), engine_.mesh().size());
  for (int64_t piece = CeilDiv(size, CeilDiv(size, most)); piece < size; piece = 2 * piece) {
    if (!keeps_bits(piece) || (size % piece > 0 && !keeps_bits(size % piece))) continue;
    plan.piece = piece;
    plan.load *= static_cast<double>(piece) / static_cast<double>(size);
    plan.rows = CeilDiv(plan.rows, size) * piece;
    return;
  }
}

void Planner::AllowStacking(RequestPlan& plan) {
  const Program& program = engine_.program();
  if (plan.batch.size == 0 || plan.batch.inputs.size() < program.inputs.vars.size() ||
      program.max_sizes.contains(plan.batch.dim)) {
    return;
  }
  DimSizes others = plan.key.sizes;
  others.erase(plan.batch.dim);
  std::string signature = absl::StrJoin(others, " ", absl::PairFormatter("="));
  for (const auto& output : plan.outputs) {
    absl::StrAppend(&signature, " ", output.name.size(), ":", output.name);
  }
  plan.group = plan.stack = GroupFor(std::move(signature), {});
}

// Own stages cost a GPU launches for each request, and a mesh its waits, which a stack does not.
absl::Status Planner::AllowJoining(RequestPlan& plan, Program program, bool mostly_unshared) {
  const Target& target = engine_.target();
  if (target.topology.size() > 1 || target.topology.OnGpu(0)) {
    FindBatch(plan);
    FindPlaces(program, plan.batch);
    AllowStacking(plan);
  }
  if (plan.rows >= max_rows_ || (plan.stack && mostly_unshared)) return absl::OkStatus();
  // Stages have no loops, and cannot be repeated in search of a loss scale.
  const bool scales_losses = program.inputs.vars.size() > engine_.program().inputs.vars.size();
  if (scales_losses || program.micro_batches > 1) return absl::OkStatus();
  std::optional<Stages> stages = CutIntoStages(std::move(program));
  if (!stages) return absl::OkStatus();
  plan.own = StagePlans(target, stages->values);
  for (const Stage& stage : std::exchange(stages->own, {})) {
    ABSL_RETURN_IF_ERROR(plan.own.Add(engine_, stage, stage.program, spend_memory_));
  }
  std::string signature = std::exchange(stages->signature, {});
  plan.group = GroupFor(std::move(signature), {*std::move(stages)});
  return absl::OkStatus();
}

std::shared_ptr<const RequestPlan> Planner::Moved(const std::shared_ptr<const RequestPlan>& plan,
                                                  int place) {
  if (place == 0) return plan;
  const int64_t size = plan->batch.size;
  PlanKey key = plan->key;
  for (auto [name, distribution] : plan->batch.split_inputs) {
    std::vector<int64_t>& bounds = distribution.splits[0].bounds;
    for (int rank = 0; rank < Count(bounds) - 1; ++rank) {
      bounds[rank] = std::clamp<int64_t>(rank - place * size, 0, size);
    }
    key.layouts.inputs[name].sharding = std::move(distribution);
  }
  const std::shared_ptr<const RequestPlan> moved = PlanFor(key).value_or(plan);
  return moved->group == plan->group && moved->arithmetic == plan->arithmetic ? moved : plan;
}

std::shared_ptr<const Group> Planner::GroupFor(std::string signature, Group group) {
  const std::scoped_lock lock(mutex_);
  std::erase_if(groups_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<const Group>& known = groups_[std::move(signature)];
  std::shared_ptr<const Group> found = known.lock();
  if (found == nullptr) known = found = std::make_shared<Group>(std::move(group));
  return found;
}

absl::StatusOr<std::shared_ptr<const SharedPlans>> Planner::PlansFor(
    const std::shared_ptr<const Group>& group, const std::vector<int64_t>& rows) {
  if (engine_.comp_nodes().gpus == nullptr) return PlanShared(group, rows);
  ABSL_ASSIGN_OR_RETURN(auto plans, PlanShared(group, RoundedUp(rows, engine_.mesh().size())));
  // The rows that are left over hold anything, which could fail a check of ids.
  const auto checks = [](const auto& step) { return !step.executable->checks().empty(); };
  return std::ranges::any_of(plans->steps, checks) ? PlanShared(group, rows) : plans;
}

absl::StatusOr<std::shared_ptr<const SharedPlans>> Planner::PlanShared(
    const std::shared_ptr<const Group>& group, const std::vector<int64_t>& rows) {
  if (std::shared_ptr<const SharedPlans> found = runs_.Find({group, rows})) return found;
  const Mesh& mesh = engine_.mesh();
  std::vector<StageValue> joined;
  for (const StageValue& value : std::span(group->stages.values).first(group->stages.joined)) {
    joined.push_back(value.WithRows(mesh, std::span(rows).subspan(joined.size() * mesh.size())));
  }
  auto plans = std::make_shared<SharedPlans>(engine_.target(), joined);
  for (const Stage& stage : group->stages.shared) {
    ABSL_ASSIGN_OR_RETURN(const Program program, WithRows(stage, joined));
    ABSL_RETURN_IF_ERROR(plans->Add(engine_, stage, program, spend_memory_));
  }
  runs_.Add({group, rows}, plans, plans->plan_bytes);
  return plans;
}

}  // namespace plait::internal
