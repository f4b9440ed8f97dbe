#pragma once

#include <optional>

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// [..., M, K], [..., K, N] -> [..., M, N], with equal leading axes. The output has dense rows.
// Inputs are of float types, or both i64.
struct MatMulKernel {
  // On a CPU, the second input may be the first N rows of the output of PackKernel.
  bool packed = false;
  // A bias and an addend may follow as inputs of the output's shape. They are added before the
  // result is rounded. A bias repeats one row. An addend is dense and has the output's dtype. On a
  // CPU both are f32.
  bool has_bias = false;
  bool has_addend = false;
  // These two go on with a running sum in f32, and take no bias. With `accumulates`, the addend is
  // the output itself, and is added to the first leaf. With `resumes`, the first leaf's chains
  // start from one more input.
  bool accumulates = false;
  bool resumes = false;

  std::string_view name() const {
    return has_bias && has_addend   ? "matmul+add+add"
           : has_bias || has_addend ? "matmul+add"
                                    : "matmul";
  }
  static bool Join(const KernelPair& pair, Instruction& joined);
  int64_t ScratchBytes(const Signature& signature) const;
  std::optional<Tiling> TilingFor(const Signature& signature) const;
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// Packs matrices for the CPU: [..., K, N] -> [..., N, K], in the same dtype. N is rounded up to
// whole panels, whose layout runtime/cpu/panels.h describes.
struct PackKernel {
  static std::string_view name() { return "pack"; }
  static KernelFn ForCpu(const Signature& signature);
};

}  // namespace plait::internal
