#include <algorithm>
#include <csignal>
#include <cstdio>
#include <exception>
#include <future>

#include <absl/status/status_macros.h>

#include "plait/plait.h"
#include "plait/tools/cli/commands.h"
#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

// MPI's own start waits for ever for a process that does not come.
absl::StatusOr<Processes> JoinProcesses(const Options& options) {
  constexpr double kShortestPatience = 2;
  constexpr std::chrono::seconds kStartUp(10);
  ProcessOptions joining;
  if (options.timeout) {
    joining.patience =
        std::chrono::duration<double>(std::clamp(*options.timeout, kShortestPatience, 1e9));
  }
  std::promise<void> joined;
  const std::jthread watchdog([&, news = joined.get_future()] {
    if (news.wait_for(joining.patience + kStartUp) == std::future_status::ready) return;
    Complain("MPI has not started in time; does every process run plait --mpi?");
    std::_Exit(kExitFailure);
  });
  absl::StatusOr<Processes> processes = Processes::Start(joining);
  joined.set_value();
  return processes;
}

absl::StatusOr<Result> ExecuteTogether(Options options) {
  if (options.command != "run" && options.command != "bench" && options.command != "check") {
    return absl::InvalidArgumentError("--mpi goes with run, bench and check");
  }
  ABSL_ASSIGN_OR_RETURN(const Processes processes, JoinProcesses(options));
  if (processes.rank() > 0) Hush();
  options.processes = processes;
  const absl::StatusOr<Result> result = Execute(options);
  ABSL_RETURN_IF_ERROR(processes.Leave(result.status()));
  return processes.rank() == 0 ? result : Result();
}

int Main(int argc, char** argv) {
  // A file size limit is then an error from `write`, which leaves the old file whole.
  std::signal(SIGXFSZ, SIG_IGN);
  const std::variant<Options, int> parsed = ParseOptions(argc, argv, std::string(Version()));
  if (const int* status = std::get_if<int>(&parsed)) return *status;

  const auto& options = std::get<Options>(parsed);
  const absl::StatusOr<Result> result = options.mpi ? ExecuteTogether(options) : Execute(options);
  if (!result.ok()) {
    Complain(result.status().message());
    const bool bad_input =
        absl::IsInvalidArgument(result.status()) || absl::IsResourceExhausted(result.status());
    return bad_input ? kExitBadInput : kExitFailure;
  }
  if (std::fputs(result->text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0) {
    return result->exit_status;
  }
  Complain("cannot write to standard output");
  return kExitFailure;
}

}  // namespace
}  // namespace plait::cli

int main(int argc, char** argv) {
  try {
    return plait::cli::Main(argc, argv);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "plait: error: %s\n", error.what());
    return plait::cli::kExitFailure;
  }
}
