// What a program is to run on.
#pragma once

#include "plait/comm/process/coordinator.h"
#include "plait/graph/passes/passes.h"
#include "plait/graph/target/options.h"
#include "plait/runtime/exec/comp_nodes.h"

namespace plait::internal {

// What a program gets under some options, once both are checked. It needs no device.
struct Target {
  static absl::StatusOr<Target> For(const Program& program, const SessionOptions& options);

  // The same, with every comp node in this process.
  Target Undivided() const;

  Mesh mesh;
  Topology topology;
  int threads;
  Optimisations optimisations;
};

// Checks that every process can use its GPUs, and returns the unique id with which they all join
// NCCL. It is empty unless the mesh has GPUs in several processes.
absl::StatusOr<std::string> ShareNcclId(const Topology& topology, Coordinator& coordinator);

// The comp nodes' topology gains a transport if the choice was left open and the GPUs are not
// peers.
absl::StatusOr<CompNodes> OpenCompNodes(Topology topology, const SessionOptions& options,
                                        const std::string& unique_id);

}  // namespace plait::internal
