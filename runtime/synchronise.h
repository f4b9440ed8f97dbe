// The pass that derives all events.
#pragma once

#include "plait/runtime/plan.h"

namespace plait::internal {

// Adds the records and waits that let comp nodes run side by side and still get the result of
// the plan's order. Every wait is for an earlier instruction, so none can block for ever.
//
// Only a buffer's own comp node writes it. So another comp node waits before it reads what was
// written, and the owner waits before it overwrites what was read, in this buffer or in one that
// held the same bytes of the arena.
Plan Synchronise(Plan plan);

}  // namespace plait::internal
