// Attribute values as graph files spell them.
#pragma once

#include <vector>

#include "plait/graph/ir/attribute.h"
#include "plait/runtime/io/json.h"

namespace plait::internal {

// No value is rounded. An optional attribute that is unset is null.
OrderedJson ToJson(const Attribute& attribute);
OrderedJson ToJson(const std::vector<Dim>& shape);
// A pinned placement is the number of its position.
OrderedJson ToJson(const Placement& placement);
OrderedJson ToJson(const Tensor& literal);

}  // namespace plait::internal
