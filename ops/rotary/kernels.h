#pragma once

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// x, cos, sin -> y. All have one shape and one float type, and dense rows. y is dense.
struct RotaryKernel {
  static std::string_view name() { return "rotary"; }
  KernelFn ForCpu(const Signature& signature) const;
  static cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup);
};

}  // namespace plait::internal
