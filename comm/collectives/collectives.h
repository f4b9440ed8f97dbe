// Emits collectives over lists of operands, which may be on any comp nodes, and may share them.
#pragma once

#include <span>
#include <vector>

#include "plait/comm/collectives/gather_schedule.h"
#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal {

// Returns, for each piece, the concatenation of all the pieces along `axis`, on its comp node.
std::vector<Operand> AllGather(PlanBuilder& plan, std::span<const Operand> pieces, int axis,
                               GatherSchedule schedule);

// Adds `terms` and scatters the sum along `axis` into `parts`. Terms that share a comp node are
// added before any is moved. A part with no buffer is skipped.
void ReduceScatter(PlanBuilder& plan, std::span<const Operand> terms, int axis,
                   std::span<const Operand> parts);

// Returns, for each term, the sum of all the terms as `dtype`, on that term's comp node. The
// results agree bit for bit.
std::vector<Operand> AllReduce(PlanBuilder& plan, std::span<const Operand> terms, DType dtype);

// Moves each operand to the comp node of the one before it, and the first to that of the last.
std::vector<Operand> RingShift(PlanBuilder& plan, std::span<const Operand> ring);

}  // namespace plait::internal
