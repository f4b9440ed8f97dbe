// From a program to a plan, in the order in which the passes run.
#pragma once

#include <string>
#include <vector>

#include "plait/graph/ir/program.h"
#include "plait/graph/passes/attachment.h"
#include "plait/runtime/base/memory.h"
#include "plait/runtime/plan/plan.h"

namespace plait::internal {

struct Optimisations {
  bool fuse = true;
  bool join_kernels = true;
  bool pack_weights = true;  // It takes a second copy of them.
};

// The mistakes that show before any dim has a size.
absl::Status CheckDeclarations(const Program& program);

// Replaces each optimiser by its gradients, state and updates. It comes once placements are final.
absl::StatusOr<Program> Unfold(Program program);

// Replaces named dims by their sizes and gives every var its type.
absl::StatusOr<Program> Specialise(Program program, const DimSizes& sizes);

// Replaces spelled-out norms, activations and softmaxes by the fused operators, or the reverse.
absl::StatusOr<Program> Recognise(Program program);
absl::StatusOr<Program> Compose(Program program);

// Replaces each `grad` node by the nodes that the gradient rules build. This comes before
// partitioning, on whole tensors, so the number of devices cannot enter a gradient.
absl::StatusOr<Program> ExpandGradients(Program program);

// Drops the nodes that repeat another or that no output depends on.
Program Simplify(Program program);

// Has the backward nodes read fresh copies of the values inside each recomputed span.
Program Recompute(Program program);

// Gives every var its distribution, and adds a `reshard` wherever a node needs another.
absl::StatusOr<Program> Partition(Program program, const Mesh& mesh);

// An input, param or output, and the slots of the plan that its pieces are bound to.
struct Port {
  std::string name;
  DType dtype;
  Distribution distribution;
  bool attached;           // Whether the slots are the caller's own memory.
  std::vector<int> slots;  // By mesh position; kNone where there is no piece.
};

struct Ports {
  std::vector<Port> inputs;
  std::vector<Port> params;
  std::vector<Port> outputs;
  // For each of the program's. Of the positions that share a param's piece, one has a slot.
  std::vector<Port> updates;
  std::vector<Memory> derived;  // For each of the plan's, once a session has made them.
};

struct Scheduled {
  Plan plan;
  Ports ports;
};

// Has each node whose value is needed emit its instructions, and finishes the plan.
absl::StatusOr<Scheduled> Schedule(const Program& program, const Mesh& mesh,
                                   const Topology& topology, int threads,
                                   const Attachments& attachments = {},
                                   Optimisations optimisations = {});

// All of the above but `Schedule`.
absl::StatusOr<Program> Prepare(Program program, const DimSizes& sizes, const Mesh& mesh,
                                Optimisations optimisations = {});

}  // namespace plait::internal
