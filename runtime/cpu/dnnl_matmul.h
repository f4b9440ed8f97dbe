// Runs one oneDNN matrix product on the calling thread.
#pragma once

#include <cstddef>
#include <memory>

#include <absl/status/statusor.h>

#include "plait/runtime/base/layout.h"

namespace plait::internal::cpu {

class DnnlMatmul {
 public:
  // Returns whether oneDNN takes this matrix as it is: f32, and dense by rows or by columns.
  static bool Accepts(const Layout& matrix);

  // Returns the scratch that a plan sets aside for an [m, k] by [k, n] product, without asking
  // oneDNN. If oneDNN needs more, it allocates its own.
  static int64_t ScratchBound(int64_t m, int64_t n, int64_t k);

  // Prepares c = a b, or c += a b if `accumulate` is set.
  static absl::StatusOr<DnnlMatmul> Create(const Layout& a, const Layout& b, const Layout& c,
                                           bool accumulate);

  absl::Status operator()(const std::byte* a, const std::byte* b, std::byte* c,
                          std::byte* scratch) const;

 private:
  struct Primitive;
  std::shared_ptr<const Primitive> primitive_;
};

}  // namespace plait::internal::cpu
