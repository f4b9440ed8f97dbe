// Params, from their files and back.
#pragma once

#include <vector>

#include "plait/graph/session/options.h"
#include "plait/graph/session/transfer.h"
#include "plait/runtime/files/tensor_file.h"

namespace plait::internal {

// A checkpoint's metadata has the version of its format.
inline constexpr const char* kCheckpointKey = "plait.checkpoint";
inline constexpr const char* kCheckpointVersion = "1";

// The pieces of each param: from the checkpoint if there is one, else from its value, else the
// weights file, else `options.missing_param`.
absl::StatusOr<std::vector<DevicePieces>> LoadParams(const Program& program, const Mesh& mesh,
                                                     const CompNodes& comp_nodes,
                                                     const SessionOptions& options);

// For each param, what a checkpoint calls it: its key, or its name if it only shares that key.
absl::StatusOr<std::vector<std::string>> SavedNames(const Program& program);

// `params`, which are by saved name, in the shapes that the weights file has them in, and with its
// other tensors.
absl::StatusOr<TensorMap> WithStoredTensors(TensorMap params, const TensorFile& weights);

}  // namespace plait::internal
