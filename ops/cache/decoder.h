// Declares the steps that turn an exported language model into a decoder with state.
#pragma once

#include <vector>

#include "plait/graph/ir/sharding_rule.h"

namespace plait::internal {

// A decoder has these names. docs/generation.md describes them.
struct Decoder {
  static constexpr const char* kTokens = "input_ids";
  static constexpr const char* kLength = "past_length";
  static constexpr const char* kLogits = "logits";
  static constexpr const char* kSequence = "sequence";
  static constexpr const char* kWindow = "window";
  static constexpr const char* kCapacity = "capacity";
};

// An exported model has these inputs besides its tokens. The steps give it only these two dims.
struct Exported {
  static constexpr const char* kMask = "attention_mask";
  static constexpr const char* kPositions = "position_ids";
  static constexpr const char* kCachePrefix = "past_key_values";
  static constexpr const char* kPast = "past";
  // It counts the new tokens after the first, so that formulas know that there is at least one.
  static constexpr const char* kFurther = "further";
};

// Returns the rule of each node, at sizes that must leave no named axis shorter than 2.
absl::StatusOr<std::vector<AxisRule>> AxisRulesOf(const Program& program, const DimSizes& sizes);

// Makes the length of an exported model's past data instead of a dim, and its caches states.
absl::StatusOr<Program> WithFixedWindow(Program exported);

// Makes a decoder compute no more than its states and the last token's logits need.
absl::Status KeepLastToken(Program& decoder);

}  // namespace plait::internal
