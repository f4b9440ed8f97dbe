#pragma once

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

enum class Fold : uint8_t { kSum, kMax };

// [outer, length, inner] -> [outer, chunks, inner]. Both are dense. Each chunk reduces its part of
// `length`, in f32 if the output is a float and otherwise in i64. On a GPU, the input must
// accordingly be a float or i64.
struct ReduceKernel {
  Fold fold;
  double divisor = 1;

  std::string_view name() const { return fold == Fold::kSum ? "sum" : "max"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
