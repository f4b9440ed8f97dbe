#pragma once

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// x and dy have dense rows. Everything else is dense, and all but y and dx is f32. On a GPU, gamma
// and beta may also be of x's type.
struct NormParameters {
  bool centered;  // This selects layer_norm, which alone has the operands marked "?".
  double eps;
  float gamma_offset;
};

// x, gamma, beta? -> y, rstd, mean?
struct NormKernel : NormParameters {
  static constexpr int kMaxAddends = 2;

  // On a GPU, this many further inputs of x's shape are added to x first. The sum may be one more
  // output.
  int addends = 0;

  std::string_view name() const {
    const std::string_view all = centered ? "add+add+layer_norm" : "add+add+rms_norm";
    return all.substr(std::string_view("add+").size() * (kMaxAddends - addends));
  }
  bool Join(const KernelPair& pair, Instruction& joined) const;
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// x, dy, gamma, rstd, mean? -> dx, dgamma, dbeta. An empty output is not computed.
// dgamma and dbeta have shape [ceil(rows / chunk_rows), D], and hold the sum of each chunk of rows.
struct NormGradKernel : NormParameters {
  int64_t chunk_rows;
  bool resumes = false;  // There is one chunk, and its sums go on from what they hold.

  std::string_view name() const { return centered ? "layer_norm_grad" : "rms_norm_grad"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
