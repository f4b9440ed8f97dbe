// The logits have dense rows, and every other operand is dense. The labels are i64, dlogits has the
// dtype of the logits, and the rest are f32.
#pragma once

#include <string>

#include "plait/ops/cross_entropy/loss_reduction.h"
#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// This piece of the logits has the classes from `first_class` on, out of `classes`.
struct ClassPiece {
  constexpr bool Accepts(int64_t label) const { return label >= 0 && label < classes; }
  std::string ErrorMessage(int64_t label) const {
    return "label " + std::to_string(label) + " is not one of the " + std::to_string(classes) +
           " classes, nor " + std::to_string(kIgnoredLabel);
  }

  int64_t first_class;
  int64_t classes;
};

// The softmax statistics of one piece of a row.
struct RowFold {
  static constexpr int64_t kValues = 3;

  float largest;
  float sum;       // This is the sum of exp(logit - largest).
  float labelled;  // This is the label's logit, or 0 if another piece has it.
};

// logits, labels -> a RowFold for each row
struct CrossEntropyFoldKernel : ClassPiece {
  static std::string_view name() { return "cross_entropy_fold"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// each row's RowFold from every piece, labels -> losses, whole RowFolds, 1 for each row that counts
struct CrossEntropyFinishKernel {
  static std::string_view name() { return "cross_entropy_finish"; }
  static KernelFn ForCpu(const Signature& signature);
  static cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup);
};

// logits, labels, whole RowFolds, each row's upstream gradient -> dlogits, which may be the logits
struct CrossEntropyGradKernel : ClassPiece {
  static std::string_view name() { return "cross_entropy_grad"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
