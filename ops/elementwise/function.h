#pragma once

#include <cstdint>

namespace plait::internal {

// There is one value for each row of functions.inc.
enum class Function : uint8_t {
#define PLAIT_FUNCTION(Id, ...) k##Id,
#include "plait/ops/elementwise/functions.inc"
};

}  // namespace plait::internal
