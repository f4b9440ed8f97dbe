// Turns a partitioned program into a plan.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plait/graph/io/host_copies.h"
#include "plait/graph/io/io_layout.h"
#include "plait/graph/passes/passes.h"
#include "plait/runtime/base/memory.h"
#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Describes an input, param, state or output, and the slots of the plan that its pieces are bound
// to.
struct Port {
  std::string name;
  DType dtype;
  Distribution distribution;
  std::vector<int> slots;  // Indexed by mesh position; kNone where there is no piece.
  // It is set for an input or an output that is whole on the host.
  std::optional<HostCopies> host;
};

struct Ports {
  std::vector<Port> inputs;
  std::vector<Port> params;
  std::vector<Port> states;  // Every position has memory of its own, even for equal pieces.
  std::vector<Port> outputs;
  // There is one for each update. Only one of the positions that share a param's piece has a slot.
  std::vector<Port> updates;
  std::vector<Memory> prepacked;  // A session fills in one for each of Plan::prepacked.
};

struct Scheduled {
  Plan plan;
  Ports ports;
};

// Lowers each node whose value is needed to instructions, and finishes the plan. The
// `Buffer::weight` of a param's piece is the param's index times the mesh's size, plus its rank.
absl::StatusOr<Scheduled> Schedule(const Program& program, const Mesh& mesh,
                                   const Topology& topology, int threads,
                                   const IoLayouts& layouts = {}, Optimisations optimisations = {});

}  // namespace plait::internal
