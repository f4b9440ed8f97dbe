// Caches the plans of a session.
#pragma once

#include <memory>

#include "plait/graph/params/param_store.h"
#include "plait/graph/schedule/schedule.h"
#include "plait/graph/session/lru_cache.h"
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
  // These are the slots and the addresses of the params and their packed copies. Each run binds
  // the updated params again.
  std::vector<std::pair<int, std::byte*>> weights;
};

// Returns `Compiled::weights`, for a plan whose packed weights have been supplied.
std::vector<std::pair<int, std::byte*>> AddressesOfWeights(const Scheduled& scheduled,
                                                           const ParamStore::Params& params);

using PlanCache = LruCache<PlanKey, Compiled>;

// These estimate the memory that a plan itself takes.
int64_t BytesOf(const Plan& plan);
int64_t BytesOf(const Compiled& compiled);

}  // namespace plait::internal
