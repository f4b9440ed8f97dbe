#include "plait/tools/cli/commands.h"

#include <algorithm>
#include <chrono>

#include <absl/status/status_macros.h>
#include <nlohmann/json.hpp>

#include "plait/tools/cli/check.h"
#include "plait/tools/cli/destinations.h"
#include "plait/tools/cli/format.h"
#include "plait/tools/cli/generate.h"
#include "plait/tools/cli/import.h"
#include "plait/tools/cli/job.h"
#include "plait/tools/cli/plan_text.h"
#include "plait/tools/cli/profile.h"
#include "plait/tools/cli/serve.h"
#include "plait/tools/cli/steps.h"
#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

RunOptions RunOptionsOf(const Options& options) {
  RunOptions run;
  if (options.timeout) run.timeout = std::chrono::duration<double>(*options.timeout);
  return run;
}

absl::StatusOr<std::string> Run(const Options& options) {
  ABSL_ASSIGN_OR_RETURN(const Job job, Job::Load(options));
  if (job.is_first_process()) ABSL_RETURN_IF_ERROR(CheckDestinations(job, options));
  Trace trace;
  const std::unique_ptr<Observer> nan_check = NewNanCheck();
  RunOptions watched = RunOptionsOf(options);
  if (!options.trace.empty()) watched.observers.push_back(&trace);
  if (options.stop_at_nan) watched.observers.push_back(nan_check.get());
  ABSL_ASSIGN_OR_RETURN(std::optional<Results> results, RunSteps(job, options, std::move(watched)));
  if (!results) return "";
  ABSL_ASSIGN_OR_RETURN(std::string summary, std::move(*results).Commit(job.graph().outputs()));
  // The trace comes last, so that a failure to save it does not cost the outputs.
  if (!options.trace.empty()) ABSL_RETURN_IF_ERROR(trace.Save(options.trace));
  return summary;
}

absl::StatusOr<std::string> Bench(const Options& options) {
  using Clock = std::chrono::steady_clock;
  ABSL_ASSIGN_OR_RETURN(const Job job, Job::Load(options));
  ABSL_ASSIGN_OR_RETURN(BoundRun run, job.Bind());
  job.Announce("running");
  RunOptions run_options = RunOptionsOf(options);
  const int rounds = options.profile ? 2 * std::min(options.runs, 1 << 29) : options.runs;
  ProgressBar progress("timing");
  ABSL_RETURN_IF_ERROR(run.Run(run_options));  // This run warms the memory and the caches.

  std::vector<double> times;
  for (int i = 0; i < options.runs; ++i) {
    const Clock::time_point start = Clock::now();
    ABSL_RETURN_IF_ERROR(run.Run(run_options));
    times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    progress.Advance(rounds);
  }
  std::ranges::sort(times);
  const double median = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
  if (options.json) {
    const nlohmann::json report = {{"runs", times.size()},
                                   {"median_ms", median},
                                   {"min_ms", times.front()},
                                   {"max_ms", times.back()}};
    return report.dump() + "\n";
  }
  std::string summary = absl::StrCat("median ", median, " ms  (min ", times.front(), ", max ",
                                     times.back(), ", ", times.size(), " runs)\n");
  if (!options.profile) return summary;

  // An observer slows a run, so these runs are separate from the timed ones.
  Profile profile;
  run_options.observers.push_back(&profile);
  for (int i = 0; i < options.runs; ++i) {
    ABSL_RETURN_IF_ERROR(run.Run(run_options));
    progress.Advance(rounds);
  }
  return absl::StrCat(profile.Format(options.runs), "\n", summary);
}

absl::StatusOr<std::string> Plan(const Options& options) {
  ABSL_ASSIGN_OR_RETURN(const Job job, Job::Load(options));
  ABSL_RETURN_IF_ERROR(CheckDestinations(job, options));
  const Listings listings = options.json           ? Listings::kNone
                            : options.instructions ? Listings::kAll
                                                   : Listings::kNodes;
  ABSL_ASSIGN_OR_RETURN(const PlanReport report, Explain(job.graph(), job.settings(), listings));
  for (const auto& [device, bytes] : report.device_bytes) {
    // The limit does not apply to the host of a run on GPUs.
    if (options.max_memory > 0 && bytes > options.max_memory &&
        std::ranges::count(report.positions, device, &PlanReport::Position::device) > 0) {
      return BadUsage("a run needs ", FormatBytes(bytes), " on ", device,
                      ", past the memory limit of ", FormatBytes(options.max_memory));
    }
  }
  if (!options.svg.empty()) {
    ABSL_RETURN_IF_ERROR(SavePlanPicture(job.graph(), job.settings(), options.svg));
  }
  return options.json ? report.ToJson() : PlanText(report, job);
}

std::string Ops() {
  std::string text;
  for (const OperatorDescription& op : ListOperators()) {
    absl::StrAppend(&text, op.name, "(", op.inputs, ")", op.attributes.empty() ? "" : "  ",
                    op.attributes, "\n    ", op.summary, "\n");
  }
  return text;
}

std::string Devices() {
  for (const std::string& reason : UnusableGpus()) Warn(reason);
  Table table;
  for (const DeviceInfo& device : AvailableDevices()) {
    table.push_back({device.name, device.description, FormatBytes(device.memory_bytes)});
  }
  return Aligned(table);
}

absl::StatusOr<std::string> TextOf(const Options& options) {
  if (options.command == "run") return Run(options);
  if (options.command == "bench") return Bench(options);
  if (options.command == "generate") return Generate(options, RunOptionsOf(options));
  if (options.command == "plan") return Plan(options);
  if (options.command == "import") return Import(options);
  if (options.command == "serve") return Serve(options);
  if (options.command == "schema") return GraphSchema();
  return options.command == "ops" ? Ops() : Devices();
}

}  // namespace

absl::StatusOr<Result> Execute(const Options& options) {
  if (options.command == "check") {
    ABSL_ASSIGN_OR_RETURN(const Job job, Job::Load(options));
    job.Announce("checking");
    return Check(job, RunOptionsOf(options), options.tolerance);
  }
  ABSL_ASSIGN_OR_RETURN(std::string text, TextOf(options));
  return Result{std::move(text)};
}

}  // namespace plait::cli
