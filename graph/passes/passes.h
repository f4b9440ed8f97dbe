// The passes from one program to the next, in the order in which they run.
#pragma once

#include <string>
#include <vector>

#include "plait/graph/ir/program.h"

namespace plait::internal {

struct Optimisations {
  bool fuse = true;
  bool join_kernels = true;
  bool pack_weights = true;  // It takes a second copy of them.
};

// The mistakes that show before any dim has a size.
absl::Status CheckDeclarations(const Program& program);

// Replaces each optimiser by its gradients, state and updates. It comes once placements are final.
absl::StatusOr<Program> ExpandOptimisers(Program program);

// Replaces named dims by their sizes and gives every var its type.
absl::StatusOr<Program> Specialise(Program program, const DimSizes& sizes);

// Replaces spelled-out norms, activations and softmaxes by the fused operators, or the reverse.
absl::StatusOr<Program> FusePatterns(Program program);
absl::StatusOr<Program> Decompose(Program program);

// Replaces each `grad` node by the nodes that the gradient rules build. This comes before
// partitioning, on whole tensors, so the number of devices cannot enter a gradient.
absl::StatusOr<Program> ExpandGradients(Program program);

// Drops the nodes that repeat another or that no output depends on.
Program Simplify(Program program);

// Has the backward nodes read fresh copies of the values inside each recomputed span.
Program Recompute(Program program);

// Gives every var its distribution, and adds a `reshard` wherever a node needs another.
absl::StatusOr<Program> Partition(Program program, const Mesh& mesh);

// Runs all the passes above, in order.
absl::StatusOr<Program> Prepare(Program program, const DimSizes& sizes, const Mesh& mesh,
                                Optimisations optimisations = {});

}  // namespace plait::internal
