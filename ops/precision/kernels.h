#pragma once

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// gradient, scaling -> gradient / scale
// Both are dense, and the result is f32 or has the gradient's type. `scaling` is the two floats of
// a `Scaling`. If that is checked, the run fails unless the gradient is finite.
struct UnscaleKernel {
  static std::string_view name() { return "unscale"; }
  KernelFn ForCpu(const Signature& signature) const;
  static cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup);
};

}  // namespace plait::internal
