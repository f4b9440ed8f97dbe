// The kernels work on one block of logits: M local image rows against a chunk of N text rows.
// Image and text may have any float type and strides. Everything else is f32, and dense but for
// `dots`. That has dense rows and holds the block before it is scaled. A GPU keeps none, and for a
// block that is not kept it is empty.
#pragma once

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// Folds the block into running log-sum-exps. Each has shape [2, count], and holds the largest logit
// so far and the sum of exp(logit - largest). Keeping the two apart avoids overflow for logits of
// any size.
//
// image, text, scale, rows, columns -> rows, columns, diagonal, dots. `diagonal` is [M] for the
// block that holds the pairs' own logits, and otherwise empty.
struct ClipFoldKernel {
  enum Output : uint8_t { kRows, kColumns, kDiagonal, kDots };

  static std::string_view name() { return "clip_fold"; }
  static int64_t ScratchBytes(const Signature& signature);
  static KernelFn ForCpu(const Signature& signature);
  static cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup);
};

// rows, columns, diagonal -> each pair's loss
struct ClipFinishKernel {
  static std::string_view name() { return "clip_finish"; }
  static KernelFn ForCpu(const Signature& signature);
  static cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup);
};

// Adds the block's contribution to each of dimage [M, D], dtext [N, D] and dscale that is not
// empty. These are both its outputs and its last inputs. It recomputes a block that was not kept.
// dscale holds terms that add up to the gradient. A CPU has a term for each row, and a GPU has one
// for each warp of a launch.
struct ClipGradKernel {
  // A pair's weight is the gradient of its loss.
  enum Input : uint8_t {
    kImage,
    kText,
    kScale,
    kRows,
    kRowWeights,
    kColumns,
    kColumnWeights,
    kDots
  };

  static constexpr int64_t kGpuScaleTerms = 4096;

  bool on_diagonal;

  static std::string_view name() { return "clip_grad"; }
  static int64_t ScratchBytes(const Signature& signature);
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
