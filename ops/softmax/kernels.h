#pragma once

#include <optional>

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// Inputs have the output's shape and dense rows. The output is dense.
struct SoftmaxParameters {
  float scale;
  // In a causal softmax, this is the last key that the piece's first query sees. It may be
  // negative.
  std::optional<int64_t> diagonal;
  bool clears_nan = false;  // If this is set, a row that would be NaN is 0.
  float empty_factor = 0;   // A row whose weights are all 0 is multiplied by this.
};

// x, mask? -> y. A mask of floats is a bias, which is added to the scaled x. A causal softmax takes
// no bias. The bias is f32 on a CPU, and has x's dtype on a GPU.
struct SoftmaxKernel : SoftmaxParameters {
  static std::string_view name() { return "softmax"; }
  static int64_t ScratchBytes(const Signature& signature);
  Tiling TilingFor(const Signature& signature) const;
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// y, dy -> dx
struct SoftmaxGradKernel : SoftmaxParameters {
  static std::string_view name() { return "softmax_grad"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
