// What a program is to run on.
#pragma once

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

// Their topology gains a transport if the choice was left open and the GPUs are not peers.
// GPUs in several processes need the invitation that `NcclUniqueId` gave the first.
absl::StatusOr<CompNodes> OpenCompNodes(Topology topology, const SessionOptions& options,
                                        const std::string& unique_id);

}  // namespace plait::internal
