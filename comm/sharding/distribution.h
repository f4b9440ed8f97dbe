// Defines distributions: placements that are resolved for one shape on one mesh.
#pragma once

#include <optional>
#include <vector>

#include "plait/comm/sharding/mesh.h"
#include "plait/comm/sharding/placement.h"
#include "plait/runtime/base/dtype.h"
#include "plait/runtime/base/shape.h"

namespace plait::internal {

// Describes how one tensor axis is cut. The position with rank r in the group `over` holds the
// indices from `bounds[r]` up to `bounds[r + 1]`. A mesh axis of size 1 is never in `over`.
struct Split {
  MeshAxes over = 0;
  std::vector<int64_t> bounds;

  static Split Whole(int64_t length) { return {0, {0, length}}; }
  // Each mesh axis in turn cuts every piece as evenly as it can, larger pieces first.
  static Split Even(const Mesh& mesh, MeshAxes over, int64_t length);

  int pieces() const { return Count(bounds) - 1; }
  int64_t length() const { return bounds.back(); }
  int64_t SizeOf(int piece) const { return bounds[piece + 1] - bounds[piece]; }

  // Returns the split that cuts every piece into `count`, in whole blocks of `unit`.
  Split Subdivide(int count, int64_t unit = 1) const;

  bool operator==(const Split&) const = default;
};

// A run in micro-batches cuts the rows of each position's piece into `count` parts, as evenly as it
// can, and works on one part after another.
struct MicroBatch {
  // This axis has the rows. Without it, the tensor is one micro-batch's term of a sum over them.
  std::optional<int> axis;
  int64_t unit = 1;  // A row has this many entries of the axis.
  int count = 1;
  int index = 0;
  // If this is set, the whole axis is cut first, and the positions share each part. The turns and
  // the positions then meet the rows in their order.
  bool in_order = false;

  bool operator==(const MicroBatch&) const = default;
};

// A mesh axis splits at most one tensor axis, or is partial, or else replicates.
struct Distribution {
  std::vector<Split> splits;  // Indexed by tensor axis.
  MeshAxes partial = 0;
  std::optional<int> device;  // If the tensor is pinned, only this position holds it, whole.
  // If this is set, a position holds only that part of its piece. The splits and the shape are
  // still those of the whole tensor, so an operator sees a micro-batch as it sees a shard.
  std::optional<MicroBatch> micro_batch;

  static Distribution Replicated(const Shape& shape);
  static Distribution Pinned(const Shape& shape, int device);
  static absl::StatusOr<Distribution> Resolve(const Placement& placement, const Mesh& mesh,
                                              const Shape& shape);

  Shape shape() const;
  MeshAxes sharded() const;
  bool replicated() const { return !device && partial == 0 && sharded() == 0; }
  // Returns whether a piece is one term of a sum, over positions or over micro-batches.
  bool is_term() const { return partial != 0 || (micro_batch && !micro_batch->axis); }

  bool Includes(int position) const { return !device || *device == position; }
  Box BoxAt(const Mesh& mesh, int position) const;
  // Returns which rank holds each index of an axis, of those that the current micro-batch has.
  Split HoldersAlong(int axis) const;

  // Returns the type of the pieces of a var of `dtype`. The terms of a sum are never halves.
  DType StorageOf(DType dtype) const;

  // Returns this distribution as a placement. Where two mesh axes cut one tensor axis irregularly,
  // each lists the sizes of all the pieces.
  Placement Describe(const Mesh& mesh) const;

  bool operator==(const Distribution&) const = default;
};

}  // namespace plait::internal
