// Declares the pass that derives all events.
#pragma once

#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Adds the records and waits that let queues run concurrently and still get the result of the
// plan's order. Every wait is for an earlier instruction, so none can block for ever.
//
// An instruction waits for those of other queues that touch its bytes, if either writes them: in
// the same buffer, or in one that had those bytes of the arena. No event falls within a batch.
Plan Synchronise(Plan plan);

}  // namespace plait::internal
