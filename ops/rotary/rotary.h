// Rotary position embedding.
#pragma once

#include "plait/graph/ir/graph.h"

namespace plait {

// Returns x * cos + concat(-b, a) * sin, where a and b are the halves of x's last axis. `cos` and
// `sin` have that whole axis, and broadcast to x along the others.
Var rotary(Arg x, Arg cos, Arg sin);

}  // namespace plait
