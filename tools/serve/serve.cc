#include "plait/tools/serve/serve.h"

#include <set>
#include <utility>

#include <absl/status/status_macros.h>
#include <absl/strings/str_cat.h>

#include "plait/tools/serve/http.h"
#include "plait/tools/serve/service.h"

namespace plait::serve {
namespace {

absl::Status CheckNames(const std::vector<ModelSource>& sources) {
  std::set<std::string_view> names;
  for (const ModelSource& source : sources) {
    if (source.name.empty() || source.name.find('/') != std::string::npos) {
      return absl::InvalidArgumentError(
          "a model's name (--name, or NAME=GRAPH) cannot be empty or have a \"/\"");
    }
    if (!names.insert(source.name).second) {
      return absl::InvalidArgumentError(absl::StrCat("two models are named \"", source.name,
                                                     "\"; give one another name with NAME=GRAPH"));
    }
  }
  return absl::OkStatus();
}

// Adds to a lack of memory the limit that would do. `models` are the first sources', once loaded.
absl::Status WithRemedy(const absl::Status& status, const std::vector<ModelSource>& sources,
                        const std::vector<Model>& models, const MemoryLimit& limit) {
  if (!absl::IsResourceExhausted(status)) return status;
  int64_t weights = 0;
  for (const Model& model : models) weights += model.memory().weights;
  for (size_t i = models.size(); i < sources.size(); ++i) {
    const absl::StatusOr<LoadedGraph> loaded = sources[i].load(/*for_generation=*/false);
    if (!loaded.ok()) return status;
    weights += MostWeightBytes(loaded->graph, loaded->settings);
  }
  const int64_t enough = limit.EnoughFor(weights);
  if (enough <= limit.bytes()) return status;
  return {status.code(), absl::StrCat(status.message(), "; a limit of ", enough >> 20,
                                      "MiB would hold the weights and small requests")};
}

}  // namespace

absl::Status Serve(const std::vector<ModelSource>& sources, const Options& options,
                   const std::function<void(const std::string& url)>& announce) {
  ABSL_RETURN_IF_ERROR(CheckNames(sources));
  // An unset shell variable must not open the server to every network.
  if (options.host.empty()) return absl::InvalidArgumentError("--host is empty");
  const MemoryLimit limit(options);
  // The models' threads post to the server, so it outlives them.
  HttpServer server(options);

  const SharedThreads threads(options.threads);
  const int64_t cache_bytes = limit.cache_bytes() / std::ssize(sources);
  std::vector<Model> models;
  int64_t kept_bytes = 0;
  for (const ModelSource& source : sources) {
    const std::string where = sources.size() > 1 ? "model " + source.name + ": " : "";
    absl::StatusOr<Model> model = Model::Load(source, threads, cache_bytes);
    if (!model.ok()) {
      return WithRemedy({model.status().code(), absl::StrCat(where, model.status().message())},
                        sources, models, limit);
    }
    kept_bytes += models.emplace_back(*std::move(model)).memory().kept;
  }
  const absl::StatusOr<MemoryBudget> left = limit.BudgetBeside(kept_bytes);
  if (!left.ok()) return WithRemedy(left.status(), sources, models, limit);
  const MemoryBudget& budget = *left;
  for (Model& model : models) {
    // A connection has one request at a time, so the batcher's queue is never full.
    ABSL_RETURN_IF_ERROR(model.Start({.budget = budget,
                                      .max_running = options.concurrency,
                                      .max_waiting = 2 * options.max_connections}));
  }

  Service service(std::move(models), options, limit, budget);
  ABSL_ASSIGN_OR_RETURN(const std::string url, server.Listen());
  announce(url);
  server.Run(service);
  return absl::OkStatus();
}

}  // namespace plait::serve
