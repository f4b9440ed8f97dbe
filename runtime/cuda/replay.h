// Caches the CUDA graphs of one run context.
#pragma once

#include <list>
#include <span>
#include <vector>

#include "plait/runtime/cuda/api.h"
#include "plait/runtime/exec/executable.h"

namespace plait::internal::cuda {

// A graph holds the addresses that it was captured with, and cannot overlap itself. So each context
// keeps its own graphs, for the executables and the sets of addresses that it ran last.
class CudaGraphCache {
 public:
  struct Graph {
    Owned<cudaGraphExec_t> instance;  // It is null until it has been captured.
    bool refused = false;             // It is set if the capture failed.
  };

  explicit CudaGraphCache(Capture capture) : capture_(capture) {}

  // Makes room for the runs of `executable`, so that `Lookup` need not allocate.
  void Select(const Executable& executable);
  void Clear() { plans_.clear(); }

  // Returns a graph for each segment of the selected executable at these addresses, or none if this
  // run is not worth capturing.
  std::span<Graph> Lookup(std::span<std::byte* const> slots);

 private:
  struct AddressSet {
    uint64_t last_run = 0;  // It is zero while the set is unused.
    std::vector<std::byte*> addresses;
    std::vector<Graph> graphs;
  };

  struct CachedPlan {
    uint64_t executable;
    uint64_t runs = 0;
    int new_sets = 0;  // This many runs have had addresses that were not in `sets`.
    std::vector<AddressSet> sets;
  };

  Capture capture_;
  std::span<const int> captured_slots_;
  std::list<CachedPlan> plans_;  // The most recent is first.
};

}  // namespace plait::internal::cuda
