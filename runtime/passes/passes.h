// Declares the passes from a list of instructions to a plan that can run, in the order in which
// they run.
#pragma once

#include <absl/status/statusor.h>

#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal {

// Replaces two launches by one, repeatedly, where the second reads what the first writes and either
// kernel has a `Join` that can do both. On a CPU, no bit of a result changes.
Plan JoinLaunches(Plan plan);

// Replaces each chain of CPU kernels that feed one another, and can be cut into the same tiles, by
// one kernel. A value that only the chain reads then exists a tile at a time. No bit of a result
// changes.
Plan JoinChains(Plan plan);

// Gives each buffer an offset and each arena its size. Two buffers share bytes only if the last
// use of one comes before the first use of the other; `Synchronise` makes that hold at run time.
Plan Allocate(Plan plan);

// Adds the records and waits that let queues run concurrently and still get the result of the
// plan's order. Every wait is for an earlier instruction, so none can block for ever.
//
// An instruction waits for those of other queues that touch its bytes, if either writes them: in
// the same buffer, or in one that had those bytes of the arena. No event falls within a batch.
Plan Synchronise(Plan plan);

// Checks that every wait follows its record, that no two unordered instructions touch the same
// bytes with one of them writing, that every byte read or returned was written, and that nothing
// writes an input or leaves its buffer. State is in no arena, and only a kernel that updates it
// writes it. The two ends of every copy agree and suit its route, and a
// transport gets all the sends and receives of an exchange in one call, where they are unordered.
// It shares no logic with the passes that it checks. A failure is a fault in Plait or in an
// operator, and names the instructions.
absl::Status Verify(const Plan& plan);

// Runs all the passes above, in order. The two that join kernels run only if that is asked for,
// and each launch gets its scratch after them.
absl::StatusOr<Plan> FinishPlan(PlanBuilder builder, bool join_kernels);

}  // namespace plait::internal
