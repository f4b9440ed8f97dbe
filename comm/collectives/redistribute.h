// Moves a tensor from any distribution to any other. All-gather, reduce-scatter, all-reduce and
// all-to-all over mesh axes are all cases of this.
#pragma once

#include <vector>

#include "plait/comm/sharding/distribution.h"
#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal {

// Describes a tensor as the comp nodes of a plan hold it.
struct Pieces {
  DType dtype = DType::kF32;  // It is the whole tensor's type; see Distribution::StorageOf.
  Distribution distribution;
  std::vector<Operand> at;  // Indexed by mesh position. A pinned tensor has only one piece.
};

// Each position takes the boxes that it lacks from their nearest holders, and adds partial ones
// in the order of the mesh. A piece that it already holds stays a view.
Pieces Redistribute(PlanBuilder& plan, const Mesh& mesh, const Pieces& from,
                    const Distribution& to);

// Returns how many elements `Redistribute` moves. The count is exact unless `to` is partial.
double MovedElements(const Mesh& mesh, const Distribution& from, const Distribution& to);

}  // namespace plait::internal
