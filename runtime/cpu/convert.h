// Converts runs of elements from one dtype to another.
#pragma once

#include <cstddef>
#include <cstdint>

#include "plait/runtime/base/dtype.h"

namespace plait::internal::cpu {

// Steps are in bytes.
using Converter = void (*)(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
                           int64_t count);

// Returns a converter like `cast`. Floats round to the nearest even; integers truncate and
// saturate, with NaN as 0; nonzero is true. `to` must be a graph type, f64, or `from` itself.
Converter Casting(DType from, DType to);

// Returns the same for a result that was computed in f32 or i64, except that integers wrap.
Converter Storing(DType computed, DType to);

// Reads `count` elements as a dense array of T: in place if it can, or else converted in `buffer`.
template <class T>
class BlockReader {
 public:
  BlockReader(DType dtype, int64_t step)
      : convert_(Casting(dtype, DTypeOf<T>())),
        step_(step),
        in_place_(dtype == DTypeOf<T>() && step == sizeof(T)) {}

  const T* operator()(const std::byte* from, int64_t count, T* buffer) const {
    if (in_place_) return reinterpret_cast<const T*>(from);
    convert_(from, step_, reinterpret_cast<std::byte*>(buffer), sizeof(T), count);
    return buffer;
  }

 private:
  Converter convert_;
  int64_t step_;
  bool in_place_;
};

// Copies like `memcpy`, but bypasses the cache.
void StreamBytes(const std::byte* from, std::byte* to, int64_t bytes);

}  // namespace plait::internal::cpu
