#pragma once

#include <cstdint>

namespace plait::test {

// How often any thread has called `operator new`.
int64_t AllocationCount();

}  // namespace plait::test
