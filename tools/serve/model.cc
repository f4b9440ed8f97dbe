#include "plait/tools/serve/model.h"

#include <algorithm>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/status/status_macros.h>

#include "plait/tools/serve/elements.h"
#include "plait/tools/serve/memory.h"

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

absl::StatusOr<Model> Model::Load(ModelSource source, const SharedThreads& threads,
                                  int64_t cache_bytes) {
  Model model(std::move(source), threads, cache_bytes);
  absl::StatusOr<LoadedGraph> loaded = model.source_.load(/*for_generation=*/false);
  ABSL_RETURN_IF_ERROR(loaded.status());
  model.signature_ = Signature::Of(loaded->graph, loaded->settings.dims);
  if (HasInput(loaded->graph, "past_key_values")) {
    loaded = absl::UnknownError("");  // The weights are not to be held twice.
    loaded = model.source_.load(/*for_generation=*/true);
    model.generates_ = loaded.status();
    model.converted_ = loaded.ok();
    if (!loaded.ok()) loaded = model.source_.load(/*for_generation=*/false);
    ABSL_RETURN_IF_ERROR(loaded.status());
  } else if (loaded->graph.states().empty() || !HasInput(loaded->graph, "past_length")) {
    model.generates_ = absl::InvalidArgumentError("it is not a decoder");
  }
  ABSL_ASSIGN_OR_RETURN(model.first_, model.Compile(*std::move(loaded)));
  return model;
}

absl::StatusOr<Model::Compiled> Model::Compile(LoadedGraph loaded) const {
  SessionOptions& settings = loaded.settings;
  settings.shared_threads = threads_;
  settings.cache_bytes = cache_bytes_;
  ABSL_ASSIGN_OR_RETURN(const Session session, plait::Compile(loaded.graph, settings));
  return Compiled{.session = session.WithoutUpdates(),
                  .dims = settings.dims,
                  .kept_bytes = BytesKeptBy(session, loaded.graph, settings)};
}

absl::Status Model::Start(const BatcherOptions& options) {
  batching_ = options;
  ABSL_ASSIGN_OR_RETURN(first_.batcher, Batcher::Create(*first_.session, options));
  return absl::OkStatus();
}

Task<Batcher> Model::ForInference(Exchange& exchange, Ticket& ticket) {
  if (!converted_) co_return *first_.batcher;
  while (compiling_) co_await ticket.WaitBriefly();
  if (export_.batcher) co_return *export_.batcher;

  compiling_ = true;
  Compiled compiled;
  MemoryBudget::Reservation memory;
  // The result is kept even if this client has hung up meanwhile.
  const absl::Cleanup finish = [&] {
    compiling_ = false;
    if (!compiled.batcher) return;
    export_ = compiled;
    export_memory_ = std::move(memory);
  };
  // The export has the decoder's weights, and its requests need some room too.
  const MemoryBudget& budget = *batching_.budget;
  if (first_.kept_bytes > budget.limit() / 4 * 3) {
    throw BadRequest("inference needs a second copy of this decoder's weights, of ",
                     FormatBytes(first_.kept_bytes), ", which does not fit (--max-memory)");
  }
  while (!budget.TryGrow(memory, first_.kept_bytes)) co_await ticket.WaitBriefly();
  co_await exchange.Offload([&] {
    compiled = ValueOrRefuse(Compile(ValueOrRefuse(source_.load(/*for_generation=*/false))));
    compiled.batcher = ValueOrRefuse(Batcher::Create(*compiled.session, batching_));
  });
  co_return *compiled.batcher;
}

const Batcher& Model::ForGeneration() const {
  if (generates_.ok()) return *first_.batcher;
  throw BadRequest("model ", Quote(name()), " cannot generate: ", generates_.message());
}

BatcherStats Model::load() const {
  BatcherStats sum = first_.batcher->stats();
  if (!export_.batcher) return sum;
  const BatcherStats more = export_.batcher->stats();
  sum.running += more.running;
  sum.requests += more.requests;
  sum.runs += more.runs;
  sum.queue_time += more.queue_time;
  sum.run_time += more.run_time;
  sum.device_lost |= more.device_lost;
  return sum;
}

CacheStats Model::cache() const {
  const CacheStats own = first_.session->cache_stats();
  const CacheStats more = export_.session ? export_.session->cache_stats() : CacheStats{};
  return {own.plans + more.plans, own.bytes + more.bytes};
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
  return {{"name", name()},
          {"platform", "plait"},
          {"backend", "plait"},
          {"max_batch_size", 0},
          {"input", ConfigurePorts(signature_.inputs)},
          {"output", ConfigurePorts(signature_.outputs)}};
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
