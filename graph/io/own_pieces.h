// Works out an input's distribution from the pieces that each process feeds.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "plait/comm/process/coordinator.h"
#include "plait/comm/sharding/distribution.h"
#include "plait/graph/io/tensor_ref.h"
#include "plait/graph/ir/graph.h"

namespace plait::internal {

// Returns a distribution for each input that is fed as `TensorRef::OwnPieces`. If there are any,
// the processes tell each other the shapes of their pieces, and all get the same result.
absl::StatusOr<std::map<std::string, Distribution>> MeasureOwnPieces(
    const std::vector<Declaration>& declared, const TensorRefs& inputs, const Mesh& mesh,
    Coordinator& coordinator);

}  // namespace plait::internal
