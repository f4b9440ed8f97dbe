#include "plait/comm/sharding/distribution.h"

#include <algorithm>
#include <numeric>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// Names a mesh axis that a placement shards along.
struct Cut {
  int mesh_axis;
  const Shard* shard;
};

absl::StatusOr<Split> GivenSplit(const MeshAxis& axis, const Shard& shard, int64_t length) {
  const std::string sizes = absl::StrCat("sizes ", ToString(shard.sizes));
  if (Count(shard.sizes) != axis.size) {
    return BadInput(sizes, " need one entry for each of the ", axis.size, " positions of \"",
                    axis.name, "\"");
  }
  Split split{0, {0}};
  for (const int64_t size : shard.sizes) {
    if (size < 0) return BadInput(sizes, " include a negative one");
    if (size % shard.unit != 0) {
      return BadInput(sizes, " are not multiples of the unit ", shard.unit);
    }
    split.bounds.push_back(split.length() + std::min(size, length + 1));
  }
  if (split.length() != length) {
    return BadInput(sizes, " do not add up to ", length, ", the size of axis ", shard.axis);
  }
  return split;
}

// `cuts` must be in the order of the mesh.
absl::StatusOr<Split> ResolveSplit(const Mesh& mesh, std::span<const Cut> cuts, int64_t length) {
  for (const Cut& cut : cuts) {
    if (cut.shard->unit < 1 || length % cut.shard->unit != 0) {
      return BadInput("unit ", cut.shard->unit, " does not divide ", length, ", the size of axis ",
                      cut.shard->axis);
    }
    if (!cut.shard->sizes.empty() && cuts.size() > 1) {
      return BadInput("axis ", cut.shard->axis,
                      " has given sizes, so no other mesh axis may split it");
    }
  }
  Split split = Split::Whole(length);
  for (size_t i = 0; i < cuts.size(); ++i) {
    const MeshAxis& axis = mesh.axes()[cuts[i].mesh_axis];
    if (cuts[i].shard->sizes.empty()) {
      int64_t unit = 1;  // The blocks of the later cuts must stay whole too.
      for (const Cut& later : cuts.subspan(i)) {
        unit = length == 0 ? 1 : std::lcm(unit, later.shard->unit);
      }
      split = split.Subdivide(static_cast<int>(axis.size), unit);
    } else {
      ABSL_ASSIGN_OR_RETURN(split, GivenSplit(axis, *cuts[i].shard, length));
    }
    if (axis.size > 1) split.over |= Only(cuts[i].mesh_axis);
  }
  return split;
}

Shard DescribeSplit(const Mesh& mesh, const Split& split, int axis) {
  Shard shard{axis};
  if (split == Split::Even(mesh, split.over, split.length())) return shard;
  const int64_t unit =
      std::reduce(split.bounds.begin(), split.bounds.end(), int64_t{0}, std::gcd<int64_t, int64_t>);
  Split even = Split::Even(mesh, split.over, split.length() / unit);
  for (int64_t& bound : even.bounds) bound *= unit;
  if (split == even) {
    shard.unit = unit;
  } else {
    for (int piece = 0; piece < split.pieces(); ++piece) shard.sizes.push_back(split.SizeOf(piece));
  }
  return shard;
}

// Returns the micro-batch's part of `length` indices from `begin` on, as one piece.
Split TurnOf(const MicroBatch& turn, int64_t begin, int64_t length) {
  const int64_t rows = length / turn.unit;
  const auto bound = [&](int64_t index) {
    return begin + (rows / turn.count * index + std::min(rows % turn.count, index)) * turn.unit;
  };
  return {0, {bound(turn.index), bound(turn.index + 1)}};
}

}  // namespace

Split Split::Even(const Mesh& mesh, MeshAxes over, int64_t length) {
  Split split = Whole(length);
  split.over = over;
  for (int axis = 0; axis < Count(mesh.axes()); ++axis) {
    if (over & Only(axis)) split = split.Subdivide(mesh.SizeOf(Only(axis)));
  }
  return split;
}

Split Split::Subdivide(int count, int64_t unit) const {
  Split finer{over, {bounds[0]}};
  for (int piece = 0; piece < pieces(); ++piece) {
    const int64_t blocks = SizeOf(piece) / unit;
    for (int i = 0; i < count; ++i) {
      finer.bounds.push_back(finer.length() +
                             (blocks / count + (i < blocks % count ? 1 : 0)) * unit);
    }
  }
  return finer;
}

Distribution Distribution::Replicated(const Shape& shape) {
  Distribution whole;
  whole.splits.reserve(shape.size());
  for (const int64_t length : shape) whole.splits.push_back(Split::Whole(length));
  return whole;
}

Distribution Distribution::Pinned(const Shape& shape, int device) {
  Distribution pinned = Replicated(shape);
  pinned.device = device;
  return pinned;
}

absl::StatusOr<Distribution> Distribution::Resolve(const Placement& placement, const Mesh& mesh,
                                                   const Shape& shape) {
  if (placement.device) {
    if (!placement.axes.empty()) return BadInput("a var has a device or a placement, not both");
    if (*placement.device < 0 || *placement.device >= mesh.size()) {
      return BadInput("device ", *placement.device, " is not in the mesh (valid: 0 to ",
                      mesh.size() - 1, ")");
    }
    return Pinned(shape, static_cast<int>(*placement.device));
  }
  Distribution result;
  std::vector<std::vector<Cut>> cuts(shape.size());
  for (const auto& [name, how] : placement.axes) {
    ABSL_ASSIGN_OR_RETURN(const int mesh_axis, mesh.Find(name));
    if (const auto* shard = std::get_if<Shard>(&how)) {
      ABSL_ASSIGN_OR_RETURN(const int axis, Annotate(absl::StrCat("shard on \"", name, "\""),
                                                     ResolveAxis(shard->axis, Count(shape))));
      cuts[axis].push_back({mesh_axis, shard});
    } else if (mesh.SizeOf(Only(mesh_axis)) > 1) {
      result.partial |= Only(mesh_axis);
    }
  }
  for (int axis = 0; axis < Count(shape); ++axis) {
    std::ranges::sort(cuts[axis], {}, &Cut::mesh_axis);
    ABSL_ASSIGN_OR_RETURN(result.splits.emplace_back(),
                          ResolveSplit(mesh, cuts[axis], shape[axis]));
  }
  return result;
}

Shape Distribution::shape() const {
  Shape whole;
  whole.reserve(splits.size());
  for (const Split& split : splits) whole.push_back(split.length());
  return whole;
}

MeshAxes Distribution::sharded() const {
  MeshAxes all = 0;
  for (const Split& split : splits) all |= split.over;
  return all;
}

Box Distribution::BoxAt(const Mesh& mesh, int position) const {
  Box box;
  box.begin.reserve(splits.size());
  box.shape.reserve(splits.size());
  for (const Split& split : splits) {
    const int piece = mesh.RankIn(split.over, position);
    box.begin.push_back(split.bounds[piece]);
    box.shape.push_back(split.SizeOf(piece));
  }
  if (micro_batch && micro_batch->axis) {
    const int axis = *micro_batch->axis;
    const Split rows = micro_batch->in_order
                           ? HoldersAlong(axis)
                           : TurnOf(*micro_batch, box.begin[axis], box.shape[axis]);
    const int piece = mesh.RankIn(rows.over, position);
    box.begin[axis] = rows.bounds[piece];
    box.shape[axis] = rows.SizeOf(piece);
  }
  return box;
}

Split Distribution::HoldersAlong(int axis) const {
  const Split& whole = splits[axis];
  if (!micro_batch || !micro_batch->in_order || micro_batch->axis != axis) return whole;
  Split shares =
      TurnOf(*micro_batch, 0, whole.length()).Subdivide(whole.pieces(), micro_batch->unit);
  shares.over = whole.over;
  return shares;
}

DType Distribution::StorageOf(DType dtype) const {
  return is_term() && IsHalf(dtype) ? DType::kF32 : dtype;
}

Placement Distribution::Describe(const Mesh& mesh) const {
  if (device) return Placement::Pinned(*device);
  Placement placement;
  for (int mesh_axis = 0; mesh_axis < Count(mesh.axes()); ++mesh_axis) {
    const std::string& name = mesh.axes()[mesh_axis].name;
    if (partial & Only(mesh_axis)) placement.axes[name] = Partial{};
    for (int axis = 0; axis < Count(splits); ++axis) {
      if (splits[axis].over & Only(mesh_axis)) {
        placement.axes[name] = DescribeSplit(mesh, splits[axis], axis);
      }
    }
  }
  return placement;
}

}  // namespace plait::internal
