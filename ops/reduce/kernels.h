#pragma once

#include "plait/runtime/kernel/signature.h"
#include "plait/runtime/kernel/sum_order.h"

namespace plait::internal {

enum class Fold : uint8_t { kSum, kMax, kMin };

// [outer, length, inner] -> [outer, chunks, inner]. Both are dense. Each chunk reduces its part of
// `length`, in f32 if the output is a float and otherwise in i64. On a GPU, the input must
// accordingly be a float or i64. Where the order is kept, there is one chunk, or they have
// `chunk` terms.
struct ReduceKernel {
  Fold fold;
  double divisor = 1;
  bool of_chunks = false;  // The input is the output of a launch with several chunks.

  std::string_view name() const {
    return fold == Fold::kSum ? "sum" : fold == Fold::kMax ? "max" : "min";
  }
  // The chunks of a sum are its leaves. No order can change an extreme, so its chunks are longer.
  int64_t chunk() const { return fold == Fold::kSum ? kSumLeaf : 8 * kSumLeaf; }
  static int64_t ScratchBytes(const Signature& signature);
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
  cuda::KernelFn InOrderForCuda(const Signature& signature) const;
};

// x [outer, length, inner], lanes [outer, kSumLanes, inner] -> lanes. It adds a part of
// one leaf to that leaf's running sums, which are f32. Both operands are dense.
struct SumLanesKernel {
  int64_t skipped;  // The leaf has this many earlier terms.

  static std::string_view name() { return "sum_lanes"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
