// Working out how an input lies from the pieces that each process feeds.
#pragma once

#include <map>
#include <string>

#include "plait/graph/session/engine.h"

namespace plait::internal {

// For each input that is `TensorRef::OwnPieces`. If there are any, the processes tell each other
// the shapes of theirs, and all get the same result.
absl::StatusOr<std::map<std::string, Distribution>> MeasureOwnPieces(const Engine& engine,
                                                                     const TensorRefs& inputs);

}  // namespace plait::internal
