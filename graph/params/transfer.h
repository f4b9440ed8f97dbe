// Between whole tensors on the host and the pieces that a plan works on.
#pragma once

#include <vector>

#include <absl/functional/function_ref.h>

#include "plait/graph/params/host_copies.h"
#include "plait/graph/schedule/schedule.h"
#include "plait/runtime/exec/comp_nodes.h"

namespace plait::internal {

// Dense tensors, by mesh position.
using HostPieces = std::vector<Tensor>;

// This process's pieces of a fed or stored tensor, as `dtype`. Equal pieces share their memory, and
// one that is dense within `whole` is a view of it. The copies for the others are also added to
// `again`.
absl::StatusOr<HostPieces> Scatter(const Tensor& whole, DType dtype,
                                   const Distribution& distribution, const Mesh& mesh,
                                   const Topology& topology, HostCopies* again = nullptr);

// Where each position's device finds its piece.
using DevicePieces = std::vector<Memory>;

// Leaves the CPU's pieces where they are. Each GPU gets one copy of those that it needs, in memory
// that `allocate(position, bytes)` provides. With `again`, the copying is left to that.
absl::StatusOr<DevicePieces> Deliver(
    const HostPieces& pieces, const CompNodes& comp_nodes,
    absl::FunctionRef<absl::StatusOr<Memory>(int, int64_t)> allocate, HostCopies* again = nullptr);

// New memory for this process's pieces of a param. Equal pieces on one device share it.
absl::StatusOr<DevicePieces> AllocatePieces(const Port& param, const Mesh& mesh,
                                            const CompNodes& comp_nodes);

// The host memory of one output. Where it can, a position writes straight into the whole tensor.
class OutputBuffers {
 public:
  static absl::StatusOr<OutputBuffers> For(const Tensor& whole, const Port& port, const Mesh& mesh);
  static int64_t Bytes(const Port& port, const Mesh& mesh);

  const Tensor& whole() const { return whole_; }
  const HostPieces& pieces() const { return pieces_; }

  // Completes the whole tensor from the pieces at these addresses, which the CPU's are at already.
  // Partial pieces are added in the order of the mesh. All processes must run the errands.
  HostCopies Fetching(const Port& port, const Mesh& mesh, const CompNodes& comp_nodes,
                      std::span<std::byte* const> addresses) const;

 private:
  HostCopies Assembling(const Port& port, const Mesh& mesh) const;

  Tensor whole_;
  HostPieces pieces_;
};

}  // namespace plait::internal
