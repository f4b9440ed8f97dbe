#include "plait/tools/serve/model.h"

#include <algorithm>
#include <optional>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/status/status_macros.h>

#include "plait/tools/serve/elements.h"

namespace plait::serve {
namespace {

bool HasInput(const Graph& graph, std::string_view prefix) {
  return std::ranges::any_of(
      graph.inputs(), [&](const Declaration& input) { return input.name.starts_with(prefix); });
}

Json DescribePorts(const std::vector<Signature::Port>& ports) {
  Json described = Json::array();
  for (const auto& [name, dtype, shape] : ports) {
    described.push_back({{"name", name}, {"datatype", Datatype(dtype)}, {"shape", shape}});
  }
  return described;
}

Json ConfigurePorts(const std::vector<Signature::Port>& ports) {
  Json described = Json::array();
  for (const auto& [name, dtype, shape] : ports) {
    described.push_back(
        {{"name", name}, {"data_type", absl::StrCat("TYPE_", Datatype(dtype))}, {"dims", shape}});
  }
  return described;
}

Json DescribeTally(const Model::Tally& tally) {
  const auto time = std::chrono::duration_cast<std::chrono::nanoseconds>(tally.time);
  return {{"count", tally.count}, {"ns", time.count()}};
}

}  // namespace

absl::StatusOr<Model::Compiled> Model::Compiled::Of(LoadedGraph loaded,
                                                    const SharedThreads& threads,
                                                    int64_t cache_bytes) {
  SessionOptions& settings = loaded.settings;
  settings.shared_threads = threads;
  settings.cache_bytes = cache_bytes;
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(loaded.graph, settings));
  return Compiled{session.WithoutUpdates(), settings,
                  SessionMemory::Of(session, loaded.graph, settings)};
}

absl::StatusOr<Model> Model::Load(const ModelSource& source, const SharedThreads& threads,
                                  int64_t cache_bytes) {
  ABSL_ASSIGN_OR_RETURN(LoadedGraph loaded, source.load(/*for_generation=*/false));
  Signature signature = Signature::Of(loaded.graph, loaded.settings.dims);
  const bool exported = HasInput(loaded.graph, "past_key_values");
  absl::Status generates;
  if (exported) {
    loaded.graph = Graph();  // The weights must not be held twice.
    absl::StatusOr<LoadedGraph> decoder = source.load(/*for_generation=*/true);
    generates = decoder.status();
    ABSL_ASSIGN_OR_RETURN(
        loaded, decoder.ok() ? std::move(decoder) : source.load(/*for_generation=*/false));
  } else if (loaded.graph.states().empty() || !HasInput(loaded.graph, "past_length")) {
    generates = absl::InvalidArgumentError("it is not a decoder");
  }
  ABSL_ASSIGN_OR_RETURN(Compiled first, Compiled::Of(std::move(loaded), threads, cache_bytes));
  Model model(source, threads, std::move(first));
  model.signature_ = std::move(signature);
  model.generates_ = generates;
  model.converted_ = exported && generates.ok();
  return model;
}

absl::Status Model::Start(const BatcherOptions& options) {
  batching_ = options;
  ABSL_ASSIGN_OR_RETURN(Batcher batcher, Batcher::Create(first_.session, options));
  if (!converted_) for_inference_.emplace(std::set<std::string>(), batcher);
  batchers_.push_back(std::move(batcher));
  return absl::OkStatus();
}

Task<Batcher> Model::ForInference(const std::set<std::string>& optional, Exchange& exchange,
                                  Ticket& ticket) {
  constexpr int64_t kMostGraphs = 8;
  while (compiling_ && !for_inference_.contains(optional)) co_await ticket.WaitBriefly();
  if (for_inference_.contains(optional)) co_return for_inference_.at(optional);

  // Each further graph has its own weights, and requests need some room too.
  const int64_t graphs = std::ssize(batchers_);
  const int64_t bytes = first_.memory.kept;
  if (graphs == kMostGraphs) {
    throw BadRequest("the model already has ", graphs,
                     " graphs, and this set of optional inputs would need another");
  }
  if (graphs * bytes > ticket.budget().limit() / 4 * 3) {
    throw BadRequest("this request needs another copy of the model's weights, of ",
                     FormatBytes(bytes), ", which does not fit (--max-memory)");
  }
  compiling_ = true;
  std::optional<Batcher> batcher;
  MemoryBudget::Reservation memory;
  // The result is kept even if this client has hung up meanwhile.
  const absl::Cleanup finish = [&] {
    compiling_ = false;
    if (!batcher) return;
    for_inference_.emplace(optional, batchers_.emplace_back(*batcher));
    ticket.KeepForGood(std::move(memory));
  };
  co_await ticket.Grow(memory, bytes);
  co_await exchange.Offload([&] {
    LoadedGraph loaded = ValueOrRefuse(source_.load(/*for_generation=*/false));
    if (const absl::Status fed = loaded.graph.RequireInputs(optional); !fed.ok()) {
      throw Refusal(fed);
    }
    const Compiled compiled = ValueOrRefuse(
        Compiled::Of(std::move(loaded), threads_, first_.settings.cache_bytes.value_or(0)));
    batcher = ValueOrRefuse(Batcher::Create(compiled.session, batching_));
  });
  co_return batcher.value();  // NOLINT(*-optional-access)
}

Batcher Model::ForGeneration() const {
  if (generates_.ok()) return batchers_.front();
  throw BadRequest("model ", Quote(name()), " cannot generate: ", generates_.message());
}

BatcherStats Model::load() const {
  BatcherStats sum;
  for (const Batcher& batcher : batchers_) {
    const BatcherStats own = batcher.stats();
    sum.running += own.running;
    sum.requests += own.requests;
    sum.runs += own.runs;
    sum.queue_time += own.queue_time;
    sum.run_time += own.run_time;
    sum.device_lost |= own.device_lost;
  }
  return sum;
}

CacheStats Model::cache() const {
  CacheStats sum = {};
  for (const Batcher& batcher : batchers_) {
    const CacheStats own = batcher.session().cache_stats();
    sum = {sum.plans + own.plans, sum.bytes + own.bytes};
  }
  return sum;
}

void Model::Count(bool succeeded, Seconds took) {
  Tally& tally = succeeded ? successes_ : failures_;
  ++tally.count;
  tally.time += took;
  last_request_ = std::chrono::system_clock::now();
}

Json Model::Metadata() const {
  return {{"name", name()},
          {"versions", Json::array({"1"})},
          {"platform", "plait"},
          {"inputs", DescribePorts(signature_.inputs)},
          {"outputs", DescribePorts(signature_.outputs)}};
}

// With no batch size, Triton's clients take the dims for a tensor's whole shape.
Json Model::Config() const {
  Json inputs = ConfigurePorts(signature_.inputs);
  for (Json& input : ConfigurePorts(signature_.optional)) {
    input["optional"] = true;
    inputs.push_back(std::move(input));
  }
  return {{"name", name()},     {"platform", "plait"},
          {"backend", "plait"}, {"max_batch_size", 0},
          {"input", inputs},    {"output", ConfigurePorts(signature_.outputs)}};
}

Json Model::Statistics() const {
  const BatcherStats batches = load();
  const auto last = std::chrono::floor<std::chrono::milliseconds>(last_request_);
  return {{"name", name()},
          {"version", "1"},
          {"last_inference", last.time_since_epoch().count()},
          {"inference_count", successes_.count},
          {"execution_count", batches.runs},
          {"inference_stats",
           {{"success", DescribeTally(successes_)},
            {"fail", DescribeTally(failures_)},
            {"queue", DescribeTally({batches.requests, batches.queue_time})},
            {"compute_input", DescribeTally({batches.requests})},
            {"compute_infer", DescribeTally({batches.requests, batches.run_time})},
            {"compute_output", DescribeTally({batches.requests})},
            {"cache_hit", DescribeTally({})},
            {"cache_miss", DescribeTally({})}}},
          {"batch_stats", Json::array()}};
}

Json Model::IndexEntry() const {
  return {{"name", name()},
          {"version", "1"},
          {"state", ready() ? "READY" : "UNAVAILABLE"},
          {"reason", ready() ? "" : "a device is lost"}};
}

}  // namespace plait::serve
