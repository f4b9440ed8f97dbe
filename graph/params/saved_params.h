// Decides what checkpoints and exported weights hold. docs/training.md describes both.
#pragma once

#include <string>
#include <vector>

#include "plait/graph/ir/program.h"
#include "plait/runtime/tensor/tensor_file.h"

namespace plait::internal {

// The metadata of a checkpoint, or of exported weights, has the version of its format.
inline constexpr const char* kCheckpointKey = "plait.checkpoint";
inline constexpr const char* kWeightsKey = "plait.weights";
inline constexpr const char* kSavedVersion = "1";
// A param is saved under this prefix and its name if its usual place holds another tensor.
inline constexpr const char* kDisplacedPrefix = "plait.param.";

// Returns each param's name in a checkpoint: its key, or its own name if it only shares that key.
absl::StatusOr<std::vector<std::string>> SavedNames(const Program& program);

// Returns whether `shape` is `stored` with some axes split, as [768, 3, 768] is [768, 2304].
bool SplitsAxes(const Shape& stored, const Shape& shape);

// Returns whether loading `stored` gives exactly `param`, which is dense.
bool Restores(const Tensor& stored, const Tensor& param);

// Returns the `value` of a param that has one, in its type and shape.
absl::StatusOr<Tensor> ValueOf(const Declaration& param, const Shape& shape);

// Returns tensors from which the program loads `params`, which are keyed by saved name. Those of
// the `source` file that training has not replaced are kept as they are stored.
absl::StatusOr<TensorMap> TensorsToSave(const Program& program, const TensorMap& params,
                                        const TensorFile* source, bool weights_only);

}  // namespace plait::internal
