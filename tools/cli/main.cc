#include <csignal>
#include <cstdio>
#include <exception>

#include "plait/plait.h"
#include "plait/tools/cli/commands.h"
#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

int Main(int argc, char** argv) {
  // A file size limit is then an error from `write`, which leaves the old file whole.
  std::signal(SIGXFSZ, SIG_IGN);
  const std::variant<Options, int> parsed = ParseOptions(argc, argv, std::string(Version()));
  if (const int* status = std::get_if<int>(&parsed)) return *status;

  const absl::StatusOr<Result> result = Execute(std::get<Options>(parsed));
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
