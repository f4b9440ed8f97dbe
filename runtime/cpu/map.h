// Declares the one kernel behind all elementwise work.
#pragma once

#include "plait/runtime/kernel/kernel.h"

namespace plait::internal::cpu {

// Computes `count` results from as many elements of each input. `out` may be one of `in`.
template <class T>
using BlockFunction = void (*)(const T* const* in, T* out, int64_t count);

// Applies `function` to up to three inputs of the output's shape. It deals with strides, types
// and threads, and hands `function` dense blocks of T, which is float or int64_t.
template <class T>
KernelFn Map(const Signature& signature, BlockFunction<T> function);

}  // namespace plait::internal::cpu
