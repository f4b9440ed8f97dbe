// Measures what the machine can do at best, anew at each call.
#pragma once

#include <cstdint>

#include "plait/tools/bench/timer.h"

namespace plait::bench {

// Times a memcpy on all threads that reads and writes `traffic` bytes in all.
absl::StatusOr<Timer> MemcpyLimit(int64_t traffic);

// Times all threads as they read `bytes`, in the faster of one stream each and two.
absl::StatusOr<Timer> ReadLimit(int64_t bytes);

// Times `flops` at the best rate of three 2048^3 products by oneDNN on all threads: NN, NT and TN.
absl::StatusOr<Timer> MatMulLimit(double flops);

}  // namespace plait::bench
