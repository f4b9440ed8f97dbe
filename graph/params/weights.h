// Loads params from their files, and names them for saving.
#pragma once

#include <vector>

#include "plait/graph/io/host_tensor.h"
#include "plait/graph/params/digests.h"
#include "plait/graph/target/target.h"
#include "plait/runtime/tensor/tensor_file.h"

namespace plait::internal {

// The metadata of a checkpoint, or of exported weights, has the version of its format.
inline constexpr const char* kCheckpointKey = "plait.checkpoint";
inline constexpr const char* kWeightsKey = "plait.weights";
inline constexpr const char* kSavedVersion = "1";

// Returns the pieces of each param: from the checkpoint if there is one, else from the weights
// file, its value or `options.missing_param`. A param's value takes precedence over weights that
// Plait did not save and that were named before the param was declared. With other processes, it
// fills in `digests`.
absl::StatusOr<std::vector<DevicePieces>> LoadParams(const Program& program, const Target& target,
                                                     RunContext& context,
                                                     const SessionOptions& options,
                                                     ParamDigests& digests);

// Returns each param's name in a checkpoint: its key, or its own name if it only shares that key.
absl::StatusOr<std::vector<std::string>> SavedNames(const Program& program);

// Returns `params`, which are keyed by saved name, in the shapes that the weights file has them in,
// together with that file's other tensors.
absl::StatusOr<TensorMap> WithStoredTensors(TensorMap params, const TensorFile& weights);

}  // namespace plait::internal
