#pragma once

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// x [..., length] -> indices [..., count]. Both are dense. x is f32 or i64.
struct ArgsortKernel {
  // Returns whether element i of a row comes before element j.
  template <class T>
  constexpr bool Precedes(const T* row, int64_t i, int64_t j) const {
    const T a = row[i];
    const T b = row[j];
    if (a < b || b < a) return (b < a) == descending;
    const bool a_is_nan = a != a;  // NOLINT(misc-redundant-expression)
    const bool b_is_nan = b != b;  // NOLINT(misc-redundant-expression)
    return a_is_nan == b_is_nan ? i < j : a_is_nan == descending;
  }

  static std::string_view name() { return "argsort"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;

  int64_t length;
  int64_t count;
  bool descending;
};

}  // namespace plait::internal
