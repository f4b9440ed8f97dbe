// Declares the pass that checks a finished plan.
#pragma once

#include <absl/status/status.h>

#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Checks that every wait follows its record, that no two unordered instructions touch the same
// bytes with one of them writing, that every byte read or returned was written, and that nothing
// writes an input or leaves its buffer. The two ends of every copy agree and suit its route, and a
// transport gets all the sends and receives of an exchange in one call, where they are unordered.
// It shares no logic with the passes that it checks. A failure is a fault in Plait or in an
// operator, and names the instructions.
absl::Status Verify(const Plan& plan);

}  // namespace plait::internal
