// Results, as people read them.
#pragma once

#include <string>
#include <vector>

#include "plait/plait.h"

namespace plait::cli {

using Table = std::vector<std::vector<std::string>>;

// Lines up the columns, and escapes control characters.
std::string Aligned(Table rows);

// Returns text such as "f32[2, 3]".
std::string TypeName(DType dtype, const Shape& shape);

}  // namespace plait::cli
