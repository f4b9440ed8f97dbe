// Collectives over a list of operands, which may lie on any comp nodes, the same ones too.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plait/comm/collectives/gather_schedule.h"
#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal {

// For each piece, the concatenation of all along `axis`, on that piece's comp node.
std::vector<Operand> AllGather(PlanBuilder& plan, std::span<const Operand> pieces, int axis,
                               GatherSchedule schedule);

// Adds `terms`, those that share a comp node before any moves, and deals the sum out along `axis`
// to fill `parts`. A part with no buffer is passed over.
void ReduceScatter(PlanBuilder& plan, std::span<const Operand> terms, int axis,
                   std::span<const Operand> parts);

// For each term, the sum of all as `dtype`, on that term's comp node. The results agree bit for
// bit.
std::vector<Operand> AllReduce(PlanBuilder& plan, std::span<const Operand> terms, DType dtype);

// Moves each operand to the comp node of the one before it, and the first to that of the last.
std::vector<Operand> RingShift(PlanBuilder& plan, std::span<const Operand> ring);

}  // namespace plait::internal
