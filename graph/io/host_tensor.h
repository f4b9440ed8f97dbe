// Binds a whole tensor on the host to the memory of its pieces.
#pragma once

#include <vector>

#include <absl/functional/function_ref.h>

#include "plait/graph/io/host_copies.h"
#include "plait/runtime/exec/run_context.h"

namespace plait::internal {

// Holds the memory of a tensor's pieces, by mesh position. It is null where this process has none.
using DevicePieces = std::vector<Memory>;

// Converts a tensor for an input or a param of `dtype`, as `Tensor::To` does. It returns a tensor
// that has that type unchanged, and refuses floats for integers.
absl::StatusOr<Tensor> AsDeclared(const Tensor& tensor, DType dtype);

class HostTensor {
 public:
  using Allocate = absl::FunctionRef<absl::StatusOr<Memory>(int position, int64_t bytes)>;

  // `copies` must be prepared, and outlive the result. `allocate` provides the memory of each piece
  // that is not used in place.
  static absl::StatusOr<HostTensor> Bind(const HostCopies& copies, Tensor whole,
                                         RunContext& context, Allocate allocate);

  const Tensor& whole() const { return *whole_; }
  const DevicePieces& pieces() const { return pieces_; }
  bool needs_copies() const { return frame_.executable != nullptr; }

  // Feeds the pieces or fetches the whole, in the context that it was bound in.
  absl::Status Copy(RunContext& context, const RunOptions& options = {},
                    RunStatus::Clock::time_point start = {}) const {
    if (!needs_copies()) return absl::OkStatus();
    return context.Run(frame_, {.options = options, .start = start, .collective = collective_});
  }

 private:
  std::shared_ptr<const Tensor> whole_;
  DevicePieces pieces_;
  Frame frame_;
  bool collective_ = false;
};

}  // namespace plait::internal
