#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace plait {

// Whether a loss is averaged over the whole batch, or given for each item.
enum class LossReduction : uint8_t { kMean, kNone };

// A row with this label has no loss and no gradient, and is left out of the mean.
inline constexpr int64_t kIgnoredLabel = -100;

namespace internal {
inline constexpr std::array<std::string_view, 2> kLossReductions = {"mean", "none"};
}

}  // namespace plait
