#pragma once

#include <optional>

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// Inputs have the output's shape and dense rows. The output is dense.
struct SoftmaxParameters {
  float scale;
  // If causal: the last key that this piece's first query sees. It may be negative.
  std::optional<int64_t> diagonal;
  bool clears_nan = false;  // Whether a row that would be NaN is 0.
  float empty_factor = 0;   // What multiplies the weights of a row if they are all 0.
};

// x, mask? -> y. A mask of floats is a bias, which is added to the scaled x, and is not for a
// causal softmax. It is f32 on a CPU, and of x's type on a GPU.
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
