// Holds one conversation's copy of a graph's states.
#pragma once

#include <memory>
#include <vector>

#include "plait/graph/session/engine.h"

namespace plait::internal {

struct StateMemory {
  // Returns this process's pieces, filled with zeros. `dims` must size the dims of their shapes.
  static absl::StatusOr<std::shared_ptr<const StateMemory>> Allocate(
      const std::shared_ptr<Engine>& engine, const DimSizes& dims);

  std::shared_ptr<Engine> engine;
  DimSizes sizes;                    // It has only the dims of the states' shapes.
  std::vector<DevicePieces> pieces;  // Indexed by state.
};

}  // namespace plait::internal
