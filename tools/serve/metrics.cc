#include "plait/tools/serve/metrics.h"

#include <absl/strings/str_cat.h>

namespace plait::serve {

void Metrics::CountResponse(int code) {
  const std::scoped_lock lock(mutex_);
  ++responses_[code];
}

void Metrics::CountInference(std::chrono::duration<double> took) {
  const std::scoped_lock lock(mutex_);
  ++inferences_;
  seconds_ += took.count();
  for (size_t i = 0; i < kBounds.size(); ++i) {
    if (took.count() <= kBounds[i]) ++within_bound_[i];
  }
}

std::string Metrics::Format(Queue::Load load, CacheStats cache) const {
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
  gauge("plait_requests_waiting", load.waiting, "Inference requests that are arriving or queued.");
  gauge("plait_requests_running", load.running, "Inference requests that are running.");
  gauge("plait_cached_plans", cache.plans, "Plans kept for later requests.");
  gauge("plait_cached_bytes", cache.bytes, "Plans and idle arenas kept for later requests.");

  const std::scoped_lock lock(mutex_);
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
