#include "plait/tools/bench/timer.h"

#include <algorithm>
#include <chrono>

#include <absl/status/status_macros.h>

namespace plait::bench {

double SecondsOf(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

Timer Repeating(std::function<absl::Status()> work) {
  return [work = std::move(work)]() -> absl::StatusOr<double> {
    constexpr double kTurn = 0.05;
    std::vector<double> times;
    absl::Status status;
    double total = 0;
    while (total < kTurn && status.ok()) {
      total += times.emplace_back(SecondsOf([&] { status = work(); }));
    }
    ABSL_RETURN_IF_ERROR(status);
    return Quantile(std::move(times), 0.5);
  };
}

double Quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[static_cast<size_t>(share * static_cast<double>(values.size() - 1))];
}

}  // namespace plait::bench
