// Conversion between dtypes.
#pragma once

#include "plait/graph/ir/graph.h"

namespace plait {

// A cast to a float rounds half to even. A cast to an integer drops the fraction, clamps to the
// range of the type, and turns NaN into 0.
Var cast(Arg x, DType dtype);

}  // namespace plait
