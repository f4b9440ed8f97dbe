// Refuses a training step that would make a param infinite or NaN.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// A kernel that refuses a step ends its message with this. A GPU kernel cannot choose the code of
// its status, so the session tells a refusal from bad input by these words.
inline constexpr std::string_view kStepRefused = ", so no param was changed";

// Reads a param's old and new values, and writes one byte that only keeps the launch in the plan.
// Both inputs are dense floats of one type and shape. The run fails if an element gets worse, from
// finite to infinite to NaN, so a param may keep the special values that it was given.
struct UpdateCheckKernel {
  // The check compares bits, which order floats' magnitudes with every NaN above infinity.
  struct Limits {
    uint32_t infinity;
    uint32_t largest_allowed;

    template <class Bits>
    static constexpr uint32_t Magnitude(Bits bits) {
      return bits & (static_cast<Bits>(~0U) >> 1);
    }
    template <class Bits>
    constexpr bool Allow(Bits next) const {
      return Magnitude(next) <= largest_allowed;
    }
    template <class Bits>
    constexpr bool Spoils(Bits old, Bits next) const {
      return !Allow(next) && Magnitude(old) < std::min(Magnitude(next), infinity + 1);
    }
  };

  bool allows_infinity = false;
  std::string_view subject = "its new value";

  constexpr Limits LimitsFor(DType dtype) const {
    uint32_t infinity = 0x7F800000;
    if (IsHalf(dtype)) infinity = dtype == DType::kF16 ? 0x7C00 : 0x7F80;
    return {infinity, allows_infinity ? infinity : infinity - 1};
  }
  std::string Refusal() const;

  static std::string_view name() { return "check"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
