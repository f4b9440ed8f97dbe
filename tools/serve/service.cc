#include "plait/tools/serve/service.h"

#include <future>
#include <utility>

#include <absl/status/status_macros.h>
#include <absl/strings/strip.h>

#include "plait/tools/serve/document.h"
#include "plait/tools/serve/flag_names.h"

namespace plait::serve {
namespace {

constexpr int kAbandoned = 499;  // This is the code that nginx uses.

int CodeOf(const absl::Status& status) {
  if (IsOutOfMemory(status)) return 503;
  if (absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status)) return 400;
  if (absl::IsCancelled(status)) return kAbandoned;
  return absl::IsDeadlineExceeded(status) ? 504 : 500;
}

int Concurrency(const SessionOptions& settings, const Options& options) {
  if (options.concurrency > 0) return options.concurrency;
  return settings.threads > 0 ? settings.threads : DefaultThreads();
}

// The session's threads do the work, so the server keeps to their number.
absl::Status RunUnlessAbandoned(BoundRun& run, RunOptions options, const Request& request) {
  std::stop_source stop;
  options.stop = stop.get_token();
  std::promise<void> done;
  const std::future<void> ended = done.get_future();
  ABSL_RETURN_IF_ERROR(run.Start(options, [&](const absl::Status&) { done.set_value(); }));
  while (ended.wait_for(kPollInterval) == std::future_status::timeout) {
    if (request.abandoned()) stop.request_stop();
  }
  return run.Wait(options);
}

}  // namespace

Service::Service(Session session, const SessionOptions& settings, RunOptions run_options,
                 const Options& options)
    : session_(std::move(session)),
      run_options_(std::move(run_options)),
      name_(options.name),
      metadata_(DescribeModel(name_, session_, settings.dims)),
      queue_(Concurrency(settings, options), options.max_queue) {}

Response Service::Refusal(int code, std::string_view message) const {
  return {code, Dump({{"error", WithFlagNames(message)}})};
}

Response Service::Answer(const Request& request) {
  std::string route(request.path);
  if (std::string_view rest = request.path; absl::ConsumePrefix(&rest, "/v2/models/")) {
    const std::string_view model = rest.substr(0, rest.find('/'));
    if (model != name_) {
      return Refusal(404, absl::StrCat("unknown model ", Quote(model), "; this is ", Quote(name_)));
    }
    route = absl::StrCat("MODEL", absl::StripPrefix(rest.substr(model.size()), "/versions/1"));
  } else if (!route.starts_with('/')) {
    route.clear();
  }
  if (route == "MODEL/infer") {
    return request.method == "POST" ? Infer(request) : Refusal(405, "this path takes POST");
  }
  std::optional<Response> page = Get(route);
  if (!page) return Refusal(404, absl::StrCat("unknown path ", Quote(request.path)));
  if (request.method == "GET" || request.method == "HEAD") return *std::move(page);
  return Refusal(405, "this path takes GET");
}

std::optional<Response> Service::Get(std::string_view route) const {
  if (route == "MODEL") return Response{.body = metadata_};
  if (route == "MODEL/ready") return Response{.body = Dump({{"name", name_}, {"ready", true}})};
  if (route == "/v2/health/live") return Response{.body = Dump({{"live", true}})};
  if (route == "/v2/health/ready") return Response{.body = Dump({{"ready", true}})};
  if (route == "/v2") {
    return Response{.body = Dump({{"name", "plait"},
                                  {"version", Version()},
                                  {"extensions", Json::array({"binary_tensor_data"})}})};
  }
  if (route != "/metrics") return std::nullopt;
  return Response{.body = metrics_.Format(queue_.load(), session_.cache_stats()),
                  .content_type = "text/plain; version=0.0.4"};
}

Response Service::Infer(const Request& request) {
  // The body is read only once it has a place, so the queue bounds the memory of bodies too.
  Queue::Ticket ticket(queue_);
  if (!ticket.admitted()) return Refusal(503, "the queue is full (--max-queue); try again later");
  std::string body;
  if (std::optional<Response> refusal = request.read_body(body)) return *std::move(refusal);

  const auto start = std::chrono::steady_clock::now();
  if (!ticket.AwaitTurn(request.abandoned)) return Refusal(kAbandoned, "the client hung up");
  absl::StatusOr<Response> response = Compute(request, body);
  if (!response.ok()) return Refusal(CodeOf(response.status()), response.status().message());
  metrics_.CountInference(std::chrono::steady_clock::now() - start);
  return *std::move(response);
}

absl::StatusOr<Response> Service::Compute(const Request& request, std::string_view body) const {
  ABSL_ASSIGN_OR_RETURN(const Inference inference,
                        ReadInference(session_, body, request.json_length));
  TensorRefs wanted;
  for (const Inference::Output& output : inference.outputs) wanted[output.name] = {};
  ABSL_ASSIGN_OR_RETURN(BoundRun run, session_.Bind(inference.inputs, wanted));
  ABSL_RETURN_IF_ERROR(RunUnlessAbandoned(run, run_options_, request));
  ABSL_ASSIGN_OR_RETURN(const TensorMap outputs, run.Outputs());
  return WriteOutputs(name_, inference, outputs);
}

}  // namespace plait::serve
