#include "plait/graph/report/report.h"

#include <absl/strings/str_replace.h>

#include "plait/graph/params/quantize.h"
#include "plait/graph/report/memory_usage.h"
#include "plait/graph/report/plan_svg.h"
#include "plait/graph/report/transfer_report.h"
#include "plait/runtime/base/status.h"
#include "plait/runtime/io/file.h"

namespace plait {
namespace internal {
namespace {

std::vector<std::string> IdleAxes(const Program& program, const Mesh& mesh) {
  MeshAxes used = 0;
  for (const VarNode& var : program.vars) {
    if (var.distribution.device) return {};
    used |= var.distribution.sharded() | var.distribution.partial;
  }
  std::vector<std::string> idle;
  for (int axis = 0; axis < Count(mesh.axes()); ++axis) {
    if (mesh.SizeOf(Only(axis) & ~used) > 1) idle.push_back(mesh.axes()[axis].name);
  }
  return idle;
}

PlanReport::Port Describe(const Port& port, const Mesh& mesh) {
  const Distribution& sharding = port.distribution;
  PlanReport::Port output{port.name, port.dtype, sharding.shape(), sharding.Describe(mesh)};
  for (int position = 0; !sharding.device && position < mesh.size(); ++position) {
    output.pieces.push_back(sharding.BoxAt(mesh, position).shape);
  }
  return output;
}

// Schedules the program as if every comp node were in this process.
absl::StatusOr<Scheduled> ScheduleWhole(const Program& program, const Target& target) {
  Topology whole = target.topology;
  whole.processes = 1;
  whole.rank = 0;
  Optimisations optimisations = target.optimisations;
  ABSL_ASSIGN_OR_RETURN(Scheduled scheduled,
                        Schedule(program, target.mesh, whole, target.threads, {}, optimisations));
  // A run keeps no value that it could recompute if that would pass the memory limit.
  if (target.max_memory == 0 ||
      MemoryUsageOf(scheduled, target.mesh)[Device()] <= target.max_memory) {
    return scheduled;
  }
  optimisations.spend_memory = false;
  return Schedule(program, target.mesh, whole, target.threads, {}, optimisations);
}

struct Setup {
  Program program;
  Target target;
};

// Returns what a session would plan from.
absl::StatusOr<Setup> SetUp(const Graph& graph, const SessionOptions& options) {
  ABSL_ASSIGN_OR_RETURN(Program program, QuantizedProgram(graph, options, /*only_for_plan=*/true));
  ABSL_ASSIGN_OR_RETURN(Target target, Target::For(program, options));
  ABSL_ASSIGN_OR_RETURN(program, Configure(std::move(program), options));
  return Setup{std::move(program), std::move(target)};
}

// A listing has a line for each item, so a name must not start another.
void KeepToOneLine(std::string& name) { absl::StrReplaceAll({{"\n", "\\x0a"}}, &name); }

}  // namespace

absl::StatusOr<PlanReport> Report(const Program& graph, const Target& target, const DimSizes& sizes,
                                  Listings listings) {
  ABSL_ASSIGN_OR_RETURN(Program program, Prepare(graph, sizes, target.mesh, target.optimisations));
  ABSL_ASSIGN_OR_RETURN(Scheduled scheduled, ScheduleWhole(program, target));
  Plan& plan = scheduled.plan;

  const MemoryUsage usage = MemoryUsageOf(scheduled, target.mesh);
  PlanReport report{.memory_bytes = Total(usage),
                    .positions = MemoryUsageByPosition(program, scheduled, target.mesh),
                    .moves = TransferReport(program, plan, target.mesh),
                    .idle_axes = IdleAxes(program, target.mesh)};
  for (const auto& [device, bytes] : usage) report.device_bytes[device.name()] = bytes;
  for (const Port& port : scheduled.ports.inputs) {
    if (Count(report.inputs) == Count(graph.inputs.vars)) break;  // The loss scale may follow.
    report.inputs.push_back(Describe(port, target.mesh));
  }
  for (const Port& port : scheduled.ports.outputs) {
    report.outputs.push_back(Describe(port, target.mesh));
  }
  for (const int64_t bytes : plan.arena_bytes) report.workspace_bytes += bytes;
  for (const Instruction& instruction : plan.instructions) {
    report.moved_bytes += plan.MovedBytes(instruction);
    report.kernels += instruction.kind == Instruction::Kind::kLaunch ? 1 : 0;
    report.copies += instruction.kind == Instruction::Kind::kCopy ? 1 : 0;
    report.waits += instruction.kind == Instruction::Kind::kWait ? 1 : 0;
  }
  if (listings == Listings::kNone) return report;
  if (listings == Listings::kAll) report.picture = RenderPlanSvg(plan);
  for (VarNode& var : program.vars) KeepToOneLine(var.name);
  for (std::string& label : plan.labels) KeepToOneLine(label);
  report.nodes = Listing(program);
  if (listings == Listings::kAll) report.instructions = Listing(plan);
  return report;
}

}  // namespace internal

absl::StatusOr<PlanReport> Explain(const Graph& graph, const SessionOptions& options,
                                   Listings listings) {
  return internal::CatchExceptions([&]() -> absl::StatusOr<PlanReport> {
    ABSL_ASSIGN_OR_RETURN(const auto setup, internal::SetUp(graph, options));
    return Report(setup.program, setup.target, options.dims, listings);
  });
}

absl::Status SavePlanPicture(const Graph& graph, const SessionOptions& options,
                             const std::string& path) {
  return internal::CatchExceptions([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto setup, internal::SetUp(graph, options));
    const auto& [whole, target] = setup;
    ABSL_ASSIGN_OR_RETURN(const auto program,
                          Prepare(whole, options.dims, target.mesh, target.optimisations));
    ABSL_ASSIGN_OR_RETURN(const auto scheduled, internal::ScheduleWhole(program, target));
    return internal::WriteFile(path, RenderPlanSvg(scheduled.plan));
  });
}

}  // namespace plait
