// Each pass is a function from one program to the next. They are listed in the order in which they
// run.
#pragma once

#include <absl/functional/function_ref.h>

#include "plait/graph/ir/shape_rule.h"

namespace plait::internal {

class Match;

struct Optimisations {
  bool fuse = true;
  bool join_kernels = true;
  // A plan may spend memory to save time: on a packed copy of the weights, or on values that it
  // could compute again.
  bool spend_memory = true;
  std::optional<DType> precision;  // The products of an f32 graph are computed in this half type.
};

// Reports the mistakes that show before any dim has a size.
absl::Status CheckDeclarations(const Program& program);
// Reports those of them that are in the declarations and the nodes from the var `first` on.
absl::Status CheckAdditions(const Program& program, VarId first);

// Checks that an update has the type of its param.
absl::Status CheckUpdate(const Program& program, const Program::Update& update,
                         Assumptions* assumed = nullptr);

// Visits the nodes in order. Where `rule` builds a replacement for a node's first output, later
// nodes read the replacement. Expansion, fusion and decomposition all work in this way.
absl::StatusOr<Program> Rewrite(Program program, absl::FunctionRef<Var(const Match&)> rule);

// Splits the params over the mesh axis `dp`, except those that are already split over it, pinned,
// or tiny beside the others. It must come before `ExpandOptimisers`, and `Prepare` does not run it.
absl::StatusOr<Program> FullyShard(Program program);

// Replaces each optimiser by its gradients, state and updates. Placements must be final by now,
// because the state is placed like the params.
absl::StatusOr<Program> ExpandOptimisers(Program program);

// Replaces named dims by their sizes, and gives every var a shape in numbers. The program must have
// passed `CheckDeclarations`. An error leads with the inputs whose sizes are at fault.
absl::StatusOr<Program> Specialise(Program program, const DimSizes& sizes);

// `FusePatterns` replaces decomposed norms, activations and softmaxes by the fused operators, and
// `Decompose` does the reverse.
absl::StatusOr<Program> FusePatterns(Program program);
absl::StatusOr<Program> Decompose(Program program);

// Replaces each `grad` node by the nodes that the gradient rules build. It runs on whole tensors,
// before partitioning, so a gradient cannot depend on the number of devices.
absl::StatusOr<Program> ExpandGradients(Program program);

// Drops the nodes that repeat another or that no output depends on.
Program Simplify(Program program);

// Makes the backward nodes compute the values inside each recomputed span again.
Program Recompute(Program program);

// Gives every var its distribution, and adds a `reshard` wherever a node needs a different one.
absl::StatusOr<Program> Partition(Program program, const Mesh& mesh);

// Moves the reduce-scatter of each fully sharded param's gradient up to the node that computes it.
Program ScatterEarly(Program program);

// Puts the nodes that treat the batch's rows independently into loops over micro-batches. Whatever
// mixes rows runs between the loops, and a loop computes again what it needs of an earlier one.
absl::StatusOr<Program> CutIntoMicroBatches(Program program, const Mesh& mesh);

// Groups the readers of fully sharded params into blocks. Each block gets copies of its own, which
// are gathered before the previous block starts.
Program GatherAhead(Program program);

// Runs all the passes above, in order.
absl::StatusOr<Program> Prepare(Program program, const DimSizes& sizes, const Mesh& mesh,
                                Optimisations optimisations = {});

}  // namespace plait::internal
