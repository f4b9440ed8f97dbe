#pragma once

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// () -> [N], dense.
struct ArangeKernel {
  static std::string_view name() { return "arange"; }
  static Routine ForCpu(const Signature& signature);
  static cuda::Routine ForCuda(const Signature& signature, cuda::Setup& setup);
};

}  // namespace plait::internal
