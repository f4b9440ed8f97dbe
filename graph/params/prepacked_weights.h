// Caches the values that plans compute once from weights, such as packed matrices.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <vector>

#include "plait/graph/io/host_tensor.h"
#include "plait/graph/schedule/schedule.h"
#include "plait/runtime/base/thread_pool.h"

namespace plait::internal {

// Each value is made once, and lives as long as some plan has it.
class PrepackedWeights {
 public:
  // Returns the total size of the distinct values that a plan needs.
  static int64_t Bytes(const Plan& plan);

  // Fills in `scheduled.ports.prepacked`.
  absl::Status Supply(Scheduled& scheduled, const std::vector<DevicePieces>& params,
                      ThreadPool& threads);

 private:
  using Key = std::tuple<int, std::string, Layout>;
  static Key KeyOf(const Plan& plan, const Plan::PrepackedWeight& prepacked);

  std::mutex mutex_;
  std::map<Key, std::weak_ptr<std::byte>> made_;
};

}  // namespace plait::internal
