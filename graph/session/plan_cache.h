// The plans that a session keeps.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "plait/graph/schedule/schedule.h"
#include "plait/runtime/exec/executable.h"

namespace plait::internal {

// All that a plan depends on besides its session.
struct PlanKey {
  DimSizes sizes;
  IoLayouts layouts;
  bool updates = false;

  bool operator==(const PlanKey&) const = default;
};

// A program made ready for one variant.
struct Compiled {
  Ports ports;
  std::unique_ptr<const Executable> executable;
};

// Drops those that were used longest ago. Any thread may use it.
class PlanCache {
 public:
  // Kernels also hold generated code, whose size is not known.
  static constexpr int kMostPlans = 256;

  explicit PlanCache(int64_t most_bytes) : most_bytes_(most_bytes) {}

  std::shared_ptr<const Compiled> Find(const PlanKey& key);
  void Add(PlanKey key, std::shared_ptr<const Compiled> compiled);

  int count() const;
  int64_t bytes() const;

 private:
  struct Entry {
    PlanKey key;
    std::shared_ptr<const Compiled> compiled;
    int64_t bytes;
  };

  const int64_t most_bytes_;
  mutable std::mutex mutex_;
  std::list<Entry> entries_;  // Most recent first.
  int64_t bytes_ = 0;
};

}  // namespace plait::internal
