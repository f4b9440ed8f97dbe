// Caches the plans of a session.
#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "plait/graph/schedule/schedule.h"
#include "plait/runtime/exec/executable.h"

namespace plait::internal {

// Holds everything that a plan depends on besides its session.
struct PlanKey {
  DimSizes sizes;
  IoLayouts layouts;
  bool updates = false;

  bool operator==(const PlanKey&) const = default;
};

// Holds a program that is compiled for one PlanKey.
struct Compiled {
  Ports ports;
  std::unique_ptr<const Executable> executable;
};

// The cache evicts the least recently used plans. Any thread may use it.
class PlanCache {
 public:
  // The count is limited too, since kernels hold generated code whose size is not known.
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
  std::list<Entry> entries_;  // The most recently used is first.
  int64_t bytes_ = 0;
};

}  // namespace plait::internal
