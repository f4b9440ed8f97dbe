// Which parts of a tensor a process has to read.
#pragma once

#include <utility>
#include <vector>

#include "plait/comm/sharding/mesh.h"
#include "plait/comm/sharding/placement.h"
#include "plait/runtime/tensor/tensor_file.h"

namespace plait {

// Returns the parts that are placed at the mesh positions from `positions.first` up to `second`.
// If the placement is invalid it asks for the whole tensor, and leaves the error to the session.
TensorParts PartsAt(std::pair<int, int> positions, const std::vector<MeshAxis>& mesh,
                    const Placement& placement, const Shape& shape);

}  // namespace plait
