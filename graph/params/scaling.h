// What a session and the kernels that unscale gradients tell each other.
#pragma once

#include <string_view>

namespace plait::internal {

// A plan whose losses are scaled has one more input, which holds these two floats.
struct Scaling {
  static constexpr std::string_view kInput = "plait.loss_scale";
  static constexpr std::string_view kOverflow = "a scaled gradient is not finite";

  float scale = 1;
  float checked = 0;  // Unless this is 0, such a gradient fails the run with `kOverflow`.

  bool operator==(const Scaling&) const = default;
};

}  // namespace plait::internal
