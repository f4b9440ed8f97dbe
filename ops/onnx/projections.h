// Some models make their queries, keys and values with one matrix. No shard of that matrix has
// whole heads of all three, so it is declared as [inputs, 3, outputs].
#pragma once

#include <optional>

#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {

// The node's inputs are x, w and b. This returns x w + b in equal parts along its last axis, if w
// and b are weights that nothing else reads.
std::optional<Values> SeparateProjections(const NodeContext& n, int64_t count);

// Returns the parts of a `Split`, as separate projections if it splits the result of GPT-2's
// `Gemm`.
Values AsProjections(const NodeContext& split, Values parts);

}  // namespace plait::internal::onnx
