// The kernels work on one block of scores: some queries against a chunk of keys. None of them
// stores the scores.
//
// q is [B, H, Lq, D], k is [B, G, Lk, D] and v is [B, G, Lk, E]. Head h reads key head h / (H / G).
// y and dy are [B, H, Lq, E]. All five have one float type. They and the outputs have dense rows,
// and otherwise any strides. Only D and E may be 0.
//
// The mask is [B, H, Lq, Lk] with any strides, or is empty. One of bool or u8 hides an entry where
// it is nonzero. One of any float type is added to the scaled score, and hides where it is -inf. A
// hidden entry has no effect in either direction, even if its query, key, value or dy is not
// finite.
//
// The folds are f32 [B, H, Lq, 2], with dense rows. They hold each row's log-sum-exp as its largest
// score, which is never below the lowest float, and the sum of exp(score - largest). Keeping the
// two apart stays exact for scores of any size. A row whose sum is 0 takes no part in any gradient.
#pragma once

#include <optional>

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

struct AttentionParameters {
  // The forward kernel takes the first four, and those of the gradients take them all.
  enum Input : uint8_t { kQueries, kKeys, kValues, kMask, kResult, kFolds, kResultGradient };

  float scale;
  // If this is set, query i sees only the keys up to i + diagonal. It may be any number.
  std::optional<int64_t> diagonal;
};

// q, k, v, mask -> y, folds. The folds are empty if nothing needs them.
//
// A row's keys may come in several chunks, with a launch for each. All but the last write, in place
// of y, the f32 sum of the values times exp(score - largest). All but the first take that sum and
// the folds as two more inputs, which may be the same memory as the outputs.
struct AttentionKernel : AttentionParameters {
  bool resumes = false;
  bool finishes = true;
  // These two apply only in the launch that finishes.
  bool empty_is_nan = false;  // A row that sees nothing is NaN instead of 0.
  bool clears_nan = false;    // A row whose sum is NaN is treated as one that sees nothing.

  static std::string_view name() { return "attention"; }
  static int64_t ScratchBytes(const Signature& signature);
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// q, k, v, mask, y, folds, dy -> dq, dk, dv. An output that nothing needs is empty. The others have
// one type, which is f32, or on a GPU may be that of q.
struct AttentionGradKernel : AttentionParameters {
  // If this is set, the kernel adds to its outputs, which are f32 and are also its last inputs.
  bool accumulates = false;

  static std::string_view name() { return "attention_grad"; }
  static int64_t ScratchBytes(const Signature& signature);
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// q, k, v, mask, y, folds, dy -> the gradient of the mask. It is dense f32 [B, H, Lq, Lk], except
// that it is summed over any axis where its size is 1.
struct AttentionBiasGradKernel : AttentionParameters {
  static std::string_view name() { return "attention_bias_grad"; }
  static int64_t ScratchBytes(const Signature& signature);
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
