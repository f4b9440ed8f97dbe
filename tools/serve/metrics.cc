#include "plait/tools/serve/metrics.h"

#include <algorithm>

#include <absl/strings/str_cat.h>

namespace plait::serve {

void Metrics::CountResponse(int code) { ++responses_[code]; }

void Metrics::CountInference(std::chrono::duration<double> took) {
  ++inferences_;
  seconds_ += took.count();
  for (size_t i = 0; i < kBounds.size(); ++i) {
    if (took.count() <= kBounds[i]) ++within_bound_[i];
  }
}

std::string Metrics::Format(std::span<const Model> models, const Admission& admission) const {
  int64_t running = 0, runs = 0;
  CacheStats cache = {};
  for (const Model& model : models) {
    running += model.load().running;
    runs += model.load().runs;
    cache.plans += model.cache().plans;
    cache.bytes += model.cache().bytes;
  }
  const int64_t waiting = std::max<int64_t>(admission.unanswered() - running, 0);

  std::string text;
  std::string_view name;
  const auto begin = [&](const char* metric, const char* type, const char* help) {
    name = metric;
    absl::StrAppend(&text, "# HELP ", name, " ", help, "\n# TYPE ", name, " ", type, "\n");
  };
  const auto sample = [&](std::string_view suffix, const absl::AlphaNum& value) {
    absl::StrAppend(&text, name, suffix, " ", value, "\n");
  };
  const auto gauge = [&](const char* metric, int64_t value, const char* help) {
    begin(metric, "gauge", help);
    sample("", value);
  };
  gauge("plait_requests_waiting", waiting, "Inference requests that are arriving or queued.");
  gauge("plait_requests_running", running, "Inference requests that are running.");
  gauge("plait_cached_plans", cache.plans, "Plans kept for later requests.");
  gauge("plait_cached_bytes", cache.bytes, "Plans and idle arenas kept for later requests.");
  gauge("plait_budget_bytes", admission.budget().limit(), "Memory for bodies, runs and answers.");
  gauge("plait_reserved_bytes", admission.budget().used(), "The part of that which is in use.");

  begin("plait_runs_total", "counter", "Runs, each of one or more requests.");
  sample("", runs);
  begin("plait_responses_total", "counter", "Responses by HTTP status; 499 is abandoned.");
  for (const auto& [code, count] : responses_) sample(absl::StrCat("{code=\"", code, "\"}"), count);
  begin("plait_inference_seconds", "histogram", "From a whole request to its outputs.");
  for (size_t i = 0; i < kBounds.size(); ++i) {
    sample(absl::StrCat("_bucket{le=\"", kBounds[i], "\"}"), within_bound_[i]);
  }
  sample("_bucket{le=\"+Inf\"}", inferences_);
  sample("_sum", std::to_string(seconds_));
  sample("_count", inferences_);
  return text;
}

}  // namespace plait::serve
