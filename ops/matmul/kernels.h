#pragma once

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// [..., M, K], [..., K, N] -> [..., M, N], with equal leading axes. The output has dense rows.
// Inputs are of float types, or both i64.
struct MatMulKernel {
  // On a GPU, a bias and an addend may follow as inputs of the output's shape. They are added
  // before the result is rounded. A bias repeats one row. An addend is dense and has the output's
  // dtype.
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

// Packs f32 matrices for the CPU: [..., K, N] -> [..., N, K]. N is rounded up to whole panels,
// whose layout runtime/cpu/panels.h describes.
struct PackKernel {
  static std::string_view name() { return "pack"; }
  static KernelFn ForCpu(const Signature& signature);
};

// This is MatMulKernel, except that its second input is the first N rows of a packed matrix.
struct PackedMatMulKernel {
  static constexpr int64_t kThin = 128;  // A matrix with a side this short stays in the cache.

  static std::string_view name() { return "matmul"; }
  static Tiling TilingFor(const Signature& signature);
  static KernelFn ForCpu(const Signature& signature);
};

}  // namespace plait::internal
