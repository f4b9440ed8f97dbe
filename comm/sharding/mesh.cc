#include "plait/comm/sharding/mesh.h"

#include <set>
#include <utility>

#include "plait/runtime/base/shape.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::StatusOr<Mesh> Mesh::Create(std::vector<MeshAxis> axes) {
  if (Count(axes) > kMaxAxes) return PastLimit("the mesh is past the limit of ", kMaxAxes, " axes");
  std::set<std::string_view> names;
  int64_t positions = 1;
  for (const auto& [name, size] : axes) {
    if (name.empty()) return BadInput("a mesh axis needs a name");
    if (!names.insert(name).second) return BadInput("the mesh has the axis \"", name, "\" twice");
    if (size < 1) return BadInput("mesh axis \"", name, "\" has size ", size, "; the least is 1");
    if (size > kMaxPositions / positions) {
      return PastLimit("with \"", name, "\" of size ", size, ", the mesh is past the limit of ",
                       kMaxPositions, " positions");
    }
    positions *= size;
  }
  Mesh mesh;
  mesh.axes_ = std::move(axes);
  return mesh;
}

absl::StatusOr<int> Mesh::Find(std::string_view name) const {
  std::vector<std::string_view> names;
  for (const MeshAxis& axis : axes_) {
    if (axis.name == name) return Count(names);
    names.push_back(axis.name);
  }
  return UnknownName("mesh axis", name, names);
}

int Mesh::SizeOf(MeshAxes group) const {
  int count = 1;
  for (int axis = 0; axis < Count(axes_); ++axis) {
    if (group & Only(axis)) count *= static_cast<int>(axes_[axis].size);
  }
  return count;
}

int Mesh::RankIn(MeshAxes group, int position) const {
  int rank = 0;
  int weight = 1;
  for (int axis = Count(axes_) - 1; axis >= 0; --axis) {
    const auto size = static_cast<int>(axes_[axis].size);
    if (group & Only(axis)) {
      rank += position % size * weight;
      weight *= size;
    }
    position /= size;
  }
  return rank;
}

int Mesh::Peer(MeshAxes group, int position, int rank) const {
  int stride = 1;
  for (int axis = Count(axes_) - 1; axis >= 0; --axis) {
    const auto size = static_cast<int>(axes_[axis].size);
    if (group & Only(axis)) {
      position += (rank % size - position / stride % size) * stride;
      rank /= size;
    }
    stride *= size;
  }
  return position;
}

}  // namespace plait::internal
