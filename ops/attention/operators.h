// Declares what the files of this family share.
#pragma once

#include "plait/ops/attention/attention.h"
#include "plait/ops/softmax/rules.h"

namespace plait::internal {

// Only fusion sets the two flags, which keep what an exported softmax does with NaN.
struct AttentionForm : AttentionOptions {
  bool empty_is_nan = false;
  bool clears_nan = false;
};

// The inputs of `attention` are the first three, and those of its gradients are all six. The mask
// follows them, if there is one.
struct AttentionInput {
  enum : uint8_t { kQueries, kKeys, kValues, kResult, kFolds, kResultGradient };

  static bool HasMask(int count) { return count == kValues + 2 || count == kResultGradient + 2; }
};

// These are the axes of every tensor, with a mask padded to four.
struct AttentionAxis {
  enum : uint8_t { kBatch, kHeads, kSequence, kLast, kRank };
};

double ScaleOf(const AttentionOptions& options, int64_t features);

// Returns whether the queries are so much smaller than the keys that they are the ones to go round
// a ring. Causal work is then nearly balanced as it is.
bool HasFewQueries(const AttentionOptions& options, const Shape& q, const Shape& k);

// The operator must be of `Kind::kAttention`.
AttentionForm FormOfAttention(const Operator& op);

// `mask` may be null.
Var ApplyAttention(const AttentionForm& form, Var q, Var k, Var v, Var mask);

// Matches the product of a softmax of scores with some values.
Var FuseAttention(const Match& y);
// Matches attention whose mask is expanded, or whose key heads are repeated for each head. The
// repeats could otherwise be stored.
Var UnrepeatInputs(const Match& y);

void EmitAttention(const AttentionForm& form, Lowering& node);
void EmitAttentionGrad(const AttentionForm& form, Lowering& node);
void EmitAttentionBiasGrad(const AttentionForm& form, Piece& piece);

}  // namespace plait::internal
