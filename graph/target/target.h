// Resolves what a program is to run on, and opens its comp nodes.
#pragma once

#include "plait/comm/process/coordinator.h"
#include "plait/graph/passes/passes.h"
#include "plait/graph/target/options.h"
#include "plait/runtime/exec/comp_nodes.h"

namespace plait::internal {

// Holds what a program runs on under some options, once both are checked. It needs no device.
struct Target {
  static absl::StatusOr<Target> For(const Program& program, const SessionOptions& options);

  Mesh mesh;
  Topology topology;
  int threads;
  Optimisations optimisations;
  int64_t max_memory;
};

// Gives effect to `micro_batch`, `fully_shard` and `reproducible`, in a program that `Target::For`
// has accepted.
absl::StatusOr<Program> Configure(Program program, const SessionOptions& options);

// Checks that every process can use its GPUs, and returns the unique id with which they all join
// NCCL. It is empty unless the mesh has GPUs in several processes.
absl::StatusOr<std::string> ShareNcclId(const Topology& topology, Coordinator& coordinator);

// Opens the devices. The topology gains a transport if the options leave that choice open and the
// GPUs are not peers.
absl::StatusOr<CompNodes> OpenCompNodes(Topology topology, const SessionOptions& options,
                                        const std::string& unique_id);

}  // namespace plait::internal
