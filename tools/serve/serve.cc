#include "plait/tools/serve/serve.h"

#include <sys/eventfd.h>

#include <cerrno>
#include <csignal>
#include <system_error>
#include <utility>

#include <absl/status/status_macros.h>
#include <absl/strings/str_cat.h>

#include "plait/tools/serve/http.h"
#include "plait/tools/serve/service.h"

namespace plait::serve {
namespace {

// Returns an eventfd that the first SIGTERM or SIGINT makes readable. A second ends the process.
absl::StatusOr<int> WatchSignals() {
  static const int stop = eventfd(0, EFD_CLOEXEC);
  if (stop < 0) return absl::ErrnoToStatus(errno, "cannot watch for signals");
  const auto on_signal = [](int /*signal*/) {
    std::signal(SIGTERM, SIG_DFL);
    std::signal(SIGINT, SIG_DFL);
    eventfd_write(stop, 1);
  };
  std::signal(SIGTERM, on_signal);
  std::signal(SIGINT, on_signal);
  return stop;
}

std::string Address(const std::string& host, int port) {
  const bool ipv6 = host.find(':') != std::string::npos;
  return absl::StrCat(ipv6 ? "[" + host + "]" : host, ":", port);
}

}  // namespace

absl::Status Serve(const Graph& graph, SessionOptions settings, const RunOptions& run_options,
                   const Options& options,
                   const std::function<void(const std::string& url)>& announce) {
  if (options.name.empty() || options.name.find('/') != std::string::npos) {
    return absl::InvalidArgumentError("--name cannot be empty or have a \"/\"");
  }
  // An unset shell variable must not open the server to every network.
  if (options.host.empty()) return absl::InvalidArgumentError("--host is empty");
  settings.cache_bytes = options.cache_bytes;
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph, settings));
  Service service(session.WithoutUpdates(), settings, run_options, options);

  HttpServer server(options);
  const std::optional<int> port = server.Listen();
  if (!port) {
    const std::string why = errno == 0 ? "unknown host" : std::generic_category().message(errno);
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", Address(options.host, options.port), ": ", why));
  }
  ABSL_ASSIGN_OR_RETURN(const int stop, WatchSignals());
  announce("http://" + Address(options.host, *port));
  return server.Run(service, stop) ? absl::OkStatus()
                                   : absl::UnavailableError("cannot accept any more connections");
}

}  // namespace plait::serve
