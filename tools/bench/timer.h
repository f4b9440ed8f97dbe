// Provides timers. All times are in seconds.
#pragma once

#include <functional>
#include <vector>

#include <absl/status/statusor.h>

namespace plait::bench {

inline constexpr int kThreads = 2;

// Each call takes one measurement, and returns its figure.
using Timer = std::function<absl::StatusOr<double>()>;

double SecondsOf(const std::function<void()>& work);

// A measurement is the median of the calls that fit in 50 ms, or of one. peer.py does the same.
Timer Repeating(std::function<absl::Status()> work);

// `share` is 0.5 for the median.
double Quantile(std::vector<double> values, double share);

}  // namespace plait::bench
