// Plans feeds and fetches, which copy between a whole tensor on the host and its mesh pieces.
//
// They are ordinary, verified plans. They are kept apart from the graph's own plan because a bound
// run may feed once and repeat, may fetch only on request, and replays as one CUDA graph only if no
// copy to or from the host interrupts it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "plait/comm/sharding/distribution.h"
#include "plait/runtime/exec/executable.h"

namespace plait::internal {

struct HostCopies {
  struct Request {
    std::string label;
    Layout whole;  // Its offset is 0. Only in a feed may its type differ from `dtype`.
    DType dtype;
    const Distribution& distribution;
    const Mesh& mesh;
    const Topology& topology;
    int threads;
    bool allow_in_place = true;
  };

  // Describes a local position's piece. Positions that have the same slot share their memory.
  struct Piece {
    int slot = kNone;
    int64_t bytes = 0;
    // A dense piece on the CPU needs no copy, and is used this many bytes into the whole tensor.
    std::optional<int64_t> offset;
  };

  // A feed reads only the pieces of this process, and involves no other.
  static absl::StatusOr<HostCopies> Feed(const Request& request);
  // A fetch gives the whole tensor to every process. It adds partial pieces in the order of the
  // mesh.
  static absl::StatusOr<HostCopies> Fetch(const Request& request);

  // Turns `plan` into `executable`.
  absl::Status Prepare(const CompNodes& comp_nodes);

  std::vector<Piece> pieces;  // Indexed by mesh position.
  int whole_slot = kNone;
  bool collective = false;
  // Both are null if there is nothing to copy.
  std::unique_ptr<Plan> plan;
  std::unique_ptr<const Executable> executable;
};

}  // namespace plait::internal
