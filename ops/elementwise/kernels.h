#pragma once

#include "plait/runtime/signature.h"

namespace plait::internal {

// gelu's approximation is x * sigmoid(kGeluLinear x + kGeluCubic x^3).
inline constexpr float kGeluLinear = 1.59576912F;  // 2 sqrt(2 / pi)
inline constexpr float kGeluCubic = kGeluLinear * 0.044715F;

// Inputs of the output's shape and of any strides. The last input's type decides whether the
// arithmetic is f32 or i64.
struct ElementwiseKernel {
  std::string_view function;

  std::string_view name() const { return function; }
  static Tiling TilingFor(const Signature& signature) {
    Tiling tiling = Tiling::Pointwise(signature);
    tiling.reshapes = true;
    return tiling;
  }
  absl::StatusOr<Routine> ForCpu(const Signature& signature) const;
  cuda::Routine ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
