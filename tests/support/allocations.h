#pragma once

#include <cstdint>

namespace plait::test {

// Returns how often any thread has called `operator new`.
int64_t AllocationCount();

// Makes one call by this thread fail, after `spared` more. With a negative count, none fails.
void RefuseAllocationAfter(int64_t spared);

}  // namespace plait::test
