// Declares how the family registers its pooling operators.
#pragma once

#include "plait/graph/ir/registry.h"

namespace plait::internal::sliding {

void RegisterPools(Builtins& builtins);

}  // namespace plait::internal::sliding
