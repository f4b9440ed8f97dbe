// What a program is to run on.
#pragma once

#include "plait/graph/passes/passes.h"
#include "plait/graph/session/options.h"
#include "plait/runtime/comp_nodes.h"

namespace plait::internal {

// What a program gets under some options, once both are checked. It needs no device.
struct Target {
  static absl::StatusOr<Target> For(const Program& program, const SessionOptions& options);

  Mesh mesh;
  Topology topology;
  int threads;
  Optimisations optimisations;
};

// Their topology gains a transport if the choice was left open and the GPUs are not peers.
absl::StatusOr<CompNodes> OpenCompNodes(Topology topology, const SessionOptions& options);

}  // namespace plait::internal
