// Prepares one call of cuBLASLt, with its algorithm chosen.
#pragma once

#include <optional>
#include <span>

#include <absl/status/statusor.h>

#include "plait/runtime/cuda/gemm.h"

namespace plait::internal::cuda {

// Describes the last two axes as lines of contiguous elements that do not overlap, if they are so.
struct MatrixStorage {
  static std::optional<MatrixStorage> Of(const Layout& matrices);

  bool by_columns;
  int64_t lines;
  int64_t length;
  int64_t spacing;
};

// Each operand must have a MatrixStorage, a and b one type, and a bias that of c. `batches` are
// their merged leading axes, and a call takes `matrices` along the last. The workspace starts at
// byte `workspace` of the scratch. The GPU must be the current one. The result is null if cuBLASLt
// has no algorithm for the product.
absl::StatusOr<Gemm> PrepareCublasCall(const Product& product, std::span<const Layout> batches,
                                       int64_t matrices, int64_t workspace, int64_t workspace_bytes,
                                       const Gpu& gpu);

}  // namespace plait::internal::cuda
