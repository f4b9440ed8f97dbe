// Defines the mesh: an n-dimensional grid of comp nodes.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

namespace plait {

struct MeshAxis {
  std::string name;
  int64_t size = 1;

  bool operator==(const MeshAxis&) const = default;
};

namespace internal {

// This is a set of mesh axes, with a bit for each.
using MeshAxes = uint32_t;

constexpr MeshAxes Only(int axis) { return MeshAxes{1} << axis; }

// Positions are numbered in row-major order. A mesh with no axes has one position.
class Mesh {
 public:
  static constexpr int kMaxPositions = 1024;
  static constexpr int kMaxAxes = 32;

  Mesh() = default;
  static absl::StatusOr<Mesh> Create(std::vector<MeshAxis> axes);

  const std::vector<MeshAxis>& axes() const { return axes_; }
  int size() const { return SizeOf(~MeshAxes{0}); }
  absl::StatusOr<int> Find(std::string_view name) const;

  // The positions that differ only along some axes form a group, with ranks in row-major order.
  int SizeOf(MeshAxes group) const;
  int RankIn(MeshAxes group, int position) const;
  // Returns the position that has `rank` in the group that `position` belongs to.
  int Peer(MeshAxes group, int position, int rank) const;

 private:
  std::vector<MeshAxis> axes_;
};

}  // namespace internal
}  // namespace plait
