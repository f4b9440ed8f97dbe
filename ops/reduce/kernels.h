#pragma once

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

enum class Fold : uint8_t { kSum, kMax };

// [outer, length, inner] -> [outer, chunks, inner]. Both are dense. Each chunk reduces its part of
// `length`, in f32 if the output is a float and otherwise in i64. On a GPU, the input must
// accordingly be a float or i64. On a CPU, there is one chunk, or one for each leaf of the sum.
struct ReduceKernel {
  Fold fold;
  double divisor = 1;
  bool of_chunks = false;  // The input is the output of a launch with several chunks.

  std::string_view name() const { return fold == Fold::kSum ? "sum" : "max"; }
  static int64_t ScratchBytes(const Signature& signature);
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
