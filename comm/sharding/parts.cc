#include "plait/comm/sharding/parts.h"

#include "plait/comm/sharding/distribution.h"

namespace plait {

TensorParts PartsAt(std::pair<int, int> positions, const std::vector<MeshAxis>& mesh,
                    const Placement& placement, const Shape& shape) {
  const auto grid = internal::Mesh::Create(mesh);
  if (!grid.ok()) return std::nullopt;
  const auto distribution = internal::Distribution::Resolve(placement, *grid, shape);
  if (!distribution.ok()) return std::nullopt;
  std::set<internal::Box> parts;
  for (int position = positions.first; position < positions.second; ++position) {
    if (distribution->Includes(position)) parts.insert(distribution->BoxAt(*grid, position));
  }
  return parts;
}

}  // namespace plait
