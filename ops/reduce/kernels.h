#pragma once

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

enum class Fold : uint8_t { kSum, kMax };

// [outer, length, inner] -> [outer, chunks, inner], both dense. Each chunk folds its share of
// `length`, in f32 or i64 as the output's type asks. On a GPU, the input is then a float or i64.
struct ReduceKernel {
  Fold fold;
  double divisor = 1;

  std::string_view name() const { return fold == Fold::kSum ? "sum" : "max"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
