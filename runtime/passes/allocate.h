// Declares the pass that places buffers in arenas.
#pragma once

#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Gives each buffer an offset and each arena its size. Two buffers share bytes only if the last
// use of one comes before the first use of the other; `Synchronise` makes that hold at run time.
Plan Allocate(Plan plan);

}  // namespace plait::internal
