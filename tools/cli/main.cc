#include <algorithm>
#include <csignal>
#include <cstdio>
#include <exception>
#include <future>
#include <thread>

#include "plait/plait.h"
#include "plait/tools/cli/commands.h"
#include "plait/tools/cli/interrupts.h"
#include "plait/tools/cli/terminal.h"
#include "plait/tools/serve/flag_names.h"

namespace plait::cli {
namespace {

// MPI's own start waits for ever for a process that does not come.
absl::StatusOr<Processes> JoinProcesses(const Options& options) {
  constexpr double kShortestPatience = 2;
  constexpr std::chrono::seconds kStartUp(10);
  ProcessOptions joining;
  joining.on_long_wait = WarnFromAnyRank;
  if (options.timeout) {
    joining.patience =
        std::chrono::duration<double>(std::clamp(*options.timeout, kShortestPatience, 1e9));
  }
  std::promise<void> joined;
  const std::jthread watchdog([&, news = joined.get_future()] {
    if (news.wait_for(joining.patience + kStartUp) == std::future_status::ready) return;
    ReportError("MPI has not started in time; does every process run plait --mpi?");
    std::_Exit(kExitFailure);
  });
  absl::StatusOr<Processes> processes = Processes::Start(joining);
  joined.set_value();
  return processes;
}

// Prints the result or the error, and returns the exit status.
int Conclude(const absl::StatusOr<Result>& result) {
  if (!result.ok()) {
    ReportError(serve::WithFlagNames(result.status().message()));
    const bool bad_input =
        absl::IsInvalidArgument(result.status()) || absl::IsResourceExhausted(result.status());
    return bad_input && !IsOutOfMemory(result.status()) ? kExitBadInput : kExitFailure;
  }
  if (std::fputs(result->text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0) {
    return result->exit_status;
  }
  ReportError("cannot write to standard output");
  return kExitFailure;
}

// mpirun ends all processes once one exits with a failure, so each must print its error first.
int ExecuteTogether(Options options) {
  if (options.command != "run" && options.command != "bench" && options.command != "check") {
    return Conclude(absl::InvalidArgumentError("--mpi goes with run, bench and check"));
  }
  const absl::StatusOr<Processes> processes = JoinProcesses(options);
  absl::StatusOr<Result> result = Result();
  if (processes.ok()) {
    if (processes->rank() > 0) SilenceNotices();
    options.processes = *processes;
    result = Execute(options);
  } else {
    result = processes.status();
  }
  if (result.ok()) {
    if (const absl::Status left = processes->Leave(); !left.ok()) return Conclude(left);
    return Conclude(processes->rank() == 0 ? result : Result());
  }
  const int status = Conclude(result);
  if (processes.ok()) processes->Leave(result.status()).IgnoreError();
  // Once a process is lost the others cannot synchronise, so this gives them time to print.
  if (absl::IsUnavailable(result.status())) std::this_thread::sleep_for(std::chrono::seconds(2));
  return status;
}

int Main(int argc, char** argv) {
  // A file size limit is then an error from `write`, which leaves the old file whole.
  std::signal(SIGXFSZ, SIG_IGN);
  const std::variant<Options, int> parsed = ParseOptions(argc, argv, std::string(Version()));
  if (const int* status = std::get_if<int>(&parsed)) return *status;

  const auto& options = std::get<Options>(parsed);
  const int status = options.mpi ? ExecuteTogether(options) : Conclude(Execute(options));
  DeliverInterrupt();
  return status;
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
