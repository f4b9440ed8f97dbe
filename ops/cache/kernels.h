#pragma once

#include <string>

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// cache, rows, length -> cache. The rows are along the first axis, and have any strides. The length
// is i64. This piece of the cache has the rows from `first_row` on, out of `capacity`. If the rows
// do not fit, the kernel fails the run and writes nothing.
struct AppendKernel {
  constexpr bool Fits(int64_t length, int64_t count) const {
    return length >= 0 && length <= capacity - count;
  }
  std::string ErrorMessage(int64_t length, int64_t count) const {
    if (length < 0) return "the length cannot be " + std::to_string(length);
    return "the cache is full: it has room for " + std::to_string(capacity) + " rows, not for " +
           std::to_string(count) + " more after " + std::to_string(length);
  }

  int64_t first_row;
  int64_t capacity;

  static std::string_view name() { return "append"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
