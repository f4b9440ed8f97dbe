#include "plait/tools/serve/service.h"

#include <algorithm>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/escaping.h>
#include <absl/strings/strip.h>

#include "plait/tools/serve/calls.h"

namespace plait::serve {
namespace {

std::optional<int> MostSubmitted(const Options& options) {
  if (!options.max_queue) return std::nullopt;
  const int threads = options.threads > 0 ? options.threads : DefaultThreads();
  return *options.max_queue + (options.concurrency > 0 ? options.concurrency : threads);
}

// Drops the query, and decodes the percent signs.
std::string PathOf(std::string_view target) {
  target = target.substr(0, target.find('?'));
  std::string path;
  for (std::string byte; !target.empty();) {
    const bool escaped = target.size() >= 3 && target[0] == '%' &&
                         absl::HexStringToBytes(target.substr(1, 2), &byte);
    path += escaped ? byte[0] : target[0];
    target.remove_prefix(escaped ? 3 : 1);
  }
  return path;
}

}  // namespace

Service::Service(std::vector<Model> models, const Options& options, const MemoryLimit& limit,
                 const MemoryBudget& budget)
    : models_(std::move(models)),
      most_submitted_(MostSubmitted(options)),
      limit_(limit),
      admission_(options, budget) {}

void Service::Tick() {
  admission_.Relieve();
  limit_.Trim();
}

Task<> Service::Answer(Exchange& exchange) {
  const RequestHead& request = exchange.request();
  const std::string whole = PathOf(request.target);
  std::string_view path = whole;
  Model* const model = Route(path);
  if (model != nullptr ? path == "/infer" || path == "/generate" || path == "/generate_stream"
                       : path == "/v2/repository/index") {
    if (request.method != "POST") throw Refusal(405, "this path takes POST");
    if (model == nullptr) co_return co_await Index(exchange);
    co_return co_await Compute(exchange, *model, path);
  }
  std::optional<Page> page = model != nullptr ? Get(*model, path) : Get(path);
  if (!page) throw Refusal(404, "unknown path ", Quote(whole));
  if (request.method != "GET" && request.method != "HEAD") {
    throw Refusal(405, "this path takes GET");
  }
  co_await exchange.Respond(page->head, std::move(page->body));
}

Model* Service::Route(std::string_view& path) {
  std::string_view rest = path;
  if (!absl::ConsumePrefix(&rest, "/v2/models/")) return nullptr;
  const std::string_view name = rest.substr(0, rest.find('/'));
  const auto model = std::ranges::find(models_, name, &Model::name);
  if (model != models_.end()) {
    path = absl::StripPrefix(rest.substr(name.size()), "/versions/1");
    return &*model;
  }
  if (rest == "stats") return nullptr;
  std::string names;
  for (const Model& other : models_) names += (names.empty() ? "" : ", ") + other.name();
  throw Refusal(404, "unknown model ", Quote(name), "; the choices are ", names);
}

std::optional<Service::Page> Service::Get(const Model& model, std::string_view path) {
  if (path.empty()) return Page{.body = Dump(model.Metadata())};
  if (path == "/config") return Page{.body = Dump(model.Config())};
  if (path == "/stats") {
    return Page{.body = Dump({{"model_stats", Json::array({model.Statistics()})}})};
  }
  if (path != "/ready") return std::nullopt;
  const bool ready = model.ready();
  return Page{{.code = ready ? 200 : 503}, Dump({{"name", model.name()}, {"ready", ready}})};
}

std::optional<Service::Page> Service::Get(std::string_view path) const {
  if (path == "/v2/health/live") return Page{.body = Dump({{"live", true}})};
  if (path == "/v2/health/ready") {
    const bool ready = std::ranges::all_of(models_, &Model::ready);
    return Page{{.code = ready ? 200 : 503}, Dump({{"ready", ready}})};
  }
  if (path == "/v2") {
    const Json extensions = {"binary_tensor_data", "model_configuration", "statistics"};
    return Page{.body =
                    Dump({{"name", "plait"}, {"version", Version()}, {"extensions", extensions}})};
  }
  if (path == "/v2/models/stats") {
    Json all = Json::array();
    for (const Model& model : models_) all.push_back(model.Statistics());
    return Page{.body = Dump({{"model_stats", all}})};
  }
  if (path != "/metrics") return std::nullopt;
  return Page{{.content_type = "text/plain; version=0.0.4"}, metrics_.Format(models_, admission_)};
}

Task<> Service::Index(Exchange& exchange) {
  Ticket ticket(admission_, exchange);
  const std::string_view body = co_await ticket.ReadBody();
  bool only_ready = false;
  co_await RunWork(exchange, body.size(), [&] {
    if (body.empty()) return;
    Json request = ParseDocument(body).tree;
    CheckFields("the request", request, {{"ready", Json::value_t::boolean}});
    only_ready = request.value("ready", false);
  });
  Json entries = Json::array();
  for (const Model& model : models_) {
    if (!only_ready || model.ready()) entries.push_back(model.IndexEntry());
  }
  co_await exchange.Respond({}, Dump(entries));
}

Task<> Service::Compute(Exchange& exchange, Model& model, std::string_view path) {
  Ticket ticket(admission_, exchange);
  const std::string_view body = co_await ticket.ReadBody();
  if (most_submitted_ && model.submitted >= *most_submitted_) {
    throw Refusal(503, "the queue is full (--max-queue); try again later");
  }
  ++model.submitted;
  // The request leaves the queue once its result is known, however long that then takes to send.
  auto conclude = [&, start = Clock::now(), open = true](bool succeeded) mutable {
    if (!std::exchange(open, false)) return;
    --model.submitted;
    const Seconds took = Clock::now() - start;
    model.Count(succeeded, took);
    if (succeeded) metrics_.CountInference(took);
  };
  const absl::Cleanup failure = [&] { conclude(false); };
  const Call call = {exchange, ticket, model, body, [&] { conclude(true); }};
  if (path == "/infer") co_return co_await Infer(call);
  co_await Generate(call, path == "/generate_stream");
}

}  // namespace plait::serve
