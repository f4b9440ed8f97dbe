// What the machine can do at best, measured anew at each call. Times are in seconds.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include <absl/status/statusor.h>

namespace plait::bench {

inline constexpr int kThreads = 2;

using Timer = std::function<absl::StatusOr<double>()>;

double SecondsOf(const std::function<void()>& work);

// A memcpy on all threads that reads and writes `traffic` bytes in all.
absl::StatusOr<Timer> MemcpyLimit(int64_t traffic);

// `flops` at the best rate of three 2048^3 products by oneDNN on all threads: NN, NT and TN.
absl::StatusOr<Timer> MatMulLimit(double flops);

// The time that a Python script prints.
Timer PeerLimit(const std::string& script);

}  // namespace plait::bench
