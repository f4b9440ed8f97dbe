#pragma once

#include <cstdint>

namespace plait::test {

// How often any thread has called `operator new`.
int64_t AllocationCount();

// Has one call by this thread fail, after so many more. A negative count has none fail.
void RefuseAllocationAfter(int64_t spared);

}  // namespace plait::test
