#pragma once

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// The kernel has no inputs, and one dense output of shape [N].
struct ArangeKernel {
  static std::string_view name() { return "arange"; }
  static KernelFn ForCpu(const Signature& signature);
  static cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup);
};

}  // namespace plait::internal
