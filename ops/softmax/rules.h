// Declares the parts of softmax's rules that attention shares.
#pragma once

#include <array>
#include <optional>
#include <string_view>

#include "plait/graph/ir/match.h"
#include "plait/ops/softmax/softmax.h"

namespace plait::internal {

inline constexpr std::array<std::string_view, 4> kCausalNames = {"false", "true", "top_left",
                                                                 "bottom_right"};

// Returns the last key that the first query sees, if any key is hidden from it for being later.
std::optional<int64_t> DiagonalOf(Causal causal, int64_t queries, int64_t keys);

absl::Status CheckCausal(const ShapeContext& in, Causal causal, const DimExprs& scores);
// `owner` is what the message calls the scores, as in "x's".
absl::Status CheckMaskShape(const ShapeContext& in, const DimExprs& mask, std::string_view owner,
                            const DimExprs& scores);

// Builds the softmax of `in`, which is x and maybe a mask, from simple operators.
Var DecomposeSoftmax(const std::vector<Var>& in, const SoftmaxOptions& options);

struct SoftmaxForm : SoftmaxOptions {
  bool clears_nan = false;  // If this is set, a row that would be NaN is 0.
};

// Describes `y` if it is a softmax. If that has a second input of floats, it is a bias.
std::optional<SoftmaxForm> FormOfSoftmax(const Match& y);

// Returns which of the two inputs of `y` holds the scores. The other is their bias or factor.
int SideOfScores(const Match& y);

struct ScaledFactors {
  Var a;
  Var b;
  double scale;
};

// PyTorch scales the queries and the keys instead of their product. This takes the scale off both,
// unless it is so much smaller than any head's that it may be what keeps the product finite.
ScaledFactors UnscaleFactors(const Match& product);

}  // namespace plait::internal
