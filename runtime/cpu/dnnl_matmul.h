// Runs one oneDNN matrix product on the calling thread.
#pragma once

#include <cstddef>
#include <functional>

#include <absl/status/statusor.h>

#include "plait/runtime/base/layout.h"

namespace plait::internal::cpu {

using DnnlMatmul = std::function<absl::Status(const std::byte* a, const std::byte* b, std::byte* c,
                                              std::byte* scratch)>;

// Returns whether oneDNN takes this matrix as it is: f32, and dense by rows or by columns.
bool DnnlAccepts(const Layout& matrix);

// Returns the scratch that a plan sets aside for an [m, k] by [k, n] product, without asking
// oneDNN. If oneDNN needs more, it allocates its own.
int64_t DnnlScratchBound(int64_t m, int64_t n, int64_t k);

// Prepares c = a b, or c += a b if `accumulate` is set.
absl::StatusOr<DnnlMatmul> PrepareDnnlMatmul(const Layout& a, const Layout& b, const Layout& c,
                                             bool accumulate);

}  // namespace plait::internal::cpu
