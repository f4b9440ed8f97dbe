// Lets the threads that feed several GPUs wait for each other.
#pragma once

#include <algorithm>
#include <atomic>
#include <span>
#include <vector>

#include "plait/runtime/cuda/api.h"

namespace plait::internal::cuda {

// This is a barrier for any subset of the threads. Each passes through rising stages in a run.
class Rendezvous {
 public:
  explicit Rendezvous(int threads) : reached_(threads) {}

  void Reset() { std::ranges::fill(reached_, 0); }

  // Waits until all of `party` have reached `stage`, as `self` has. Returns false if it gave up.
  bool Meet(int self, std::span<const int> party, int stage, absl::FunctionRef<bool()> give_up) {
    reached_[self] = stage;
    bool met = false;
    Poll([&] {
      met = std::ranges::all_of(party, [&](int thread) { return reached_[thread] >= stage; });
      return met || give_up();
    });
    return met;
  }

 private:
  std::vector<std::atomic<int>> reached_;
};

}  // namespace plait::internal::cuda
