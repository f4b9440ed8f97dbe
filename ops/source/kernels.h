#pragma once

#include "plait/runtime/kernel.h"

namespace plait::internal {

// () -> [N], dense.
struct ArangeKernel {
  static std::string_view name() { return "arange"; }
  static Routine ForCpu(const Signature& signature);
};

}  // namespace plait::internal
