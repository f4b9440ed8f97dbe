#pragma once

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// [..., M, K], [..., K, N] -> [..., M, N], with equal leading axes. The output has dense rows.
// Inputs are of float types, or both i64.
struct MatMulKernel {
  // On a GPU, these may follow as inputs of the output's shape, and are added before the
  // result is rounded. A bias repeats one row, and an addend is dense and of the output's type.
  bool has_bias = false;
  bool has_addend = false;

  std::string_view name() const {
    return has_bias && has_addend   ? "matmul+add+add"
           : has_bias || has_addend ? "matmul+add"
                                    : "matmul";
  }
  static bool Join(const KernelPair& pair, Instruction& joined);
  static int64_t ScratchBytes(const Signature& signature);
  static absl::StatusOr<KernelFn> ForCpu(const Signature& signature);
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// For the CPU, in f32. [..., K, N] -> [..., N, K], with N rounded up to whole panels, whose
// elements are in the order of runtime/cpu/panels.h.
struct PackKernel {
  static std::string_view name() { return "pack"; }
  static KernelFn ForCpu(const Signature& signature);
};

// MatMulKernel, with a second input that is the first N rows of a packed one.
struct PackedMatMulKernel {
  static constexpr int64_t kThin = 128;  // A side up to this long stays in the cache.

  static std::string_view name() { return "matmul"; }
  static Tiling TilingFor(const Signature& signature);
  static KernelFn ForCpu(const Signature& signature);
};

}  // namespace plait::internal
