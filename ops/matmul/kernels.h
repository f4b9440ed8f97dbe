#pragma once

#include "plait/runtime/signature.h"

namespace plait::internal {

// [..., M, K], [..., K, N] -> [..., M, N], with equal leading axes. The output has dense rows.
// Inputs are of float types, or both i64.
struct MatMulKernel {
  static std::string_view name() { return "matmul"; }
  static int64_t ScratchBytes(const Signature& signature);
  static absl::StatusOr<Routine> ForCpu(const Signature& signature);
  static cuda::Routine ForCuda(const Signature& signature, cuda::Setup& setup);
};

// For the CPU, in f32. [..., K, N] -> [..., N, K], with N rounded up to whole panels, whose
// elements are in the order of runtime/cpu/panels.h.
struct PackKernel {
  static std::string_view name() { return "pack"; }
  static Routine ForCpu(const Signature& signature);
};

// MatMulKernel, with a second input that is the first N rows of a packed one.
struct PackedMatMulKernel {
  static constexpr int64_t kThin = 128;  // A side up to this long stays in the cache.

  static std::string_view name() { return "matmul"; }
  static Tiling TilingFor(const Signature& signature);
  static Routine ForCpu(const Signature& signature);
};

}  // namespace plait::internal
