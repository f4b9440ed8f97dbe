// Loads params from their files.
#pragma once

#include <functional>
#include <map>
#include <string_view>
#include <vector>

#include "plait/graph/io/host_tensor.h"
#include "plait/graph/params/digests.h"
#include "plait/graph/target/target.h"

namespace plait::internal {

// Returns the pieces of each param: from the checkpoint if there is one, else from the weights
// file, its value or `options.missing_param`. A param's value takes precedence over weights that
// Plait did not save and that were named before the param was declared. With other processes, it
// fills in `digests`.
//
// Files hold the params of `original`, which is the program before any quantising. A param that
// only `program` has is derived from those, and takes its value.
absl::StatusOr<std::vector<DevicePieces>> LoadParams(const Program& program,
                                                     const Program& original, const Target& target,
                                                     RunContext& context,
                                                     const SessionOptions& options,
                                                     ParamDigests& digests);

// Reads whole params to the host, each from where `LoadParams` would take it, as dense tensors of
// their declared types. The program and the options must outlive it.
struct ParamReader {
  static absl::StatusOr<ParamReader> Open(const Program& program, const SessionOptions& options);

  std::function<absl::StatusOr<Tensor>(int param)> read;
};

// Gives each param the value that `LoadParams` would, so that the program needs no weights file.
absl::Status MoveWeightsToValues(Program& program);

// Returns the index of each of the program's params, by name.
std::map<std::string_view, int> ParamIndices(const Program& program);

}  // namespace plait::internal
