#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "plait/ops/elementwise/integer.h"
#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// x [outer, length, inner], and perhaps the running sums of its leaves' totals -> the running sums
// of x, or the total of each leaf. All are dense. x is f32, f64 or i64, and totals are f64 or i64.
struct CumsumKernel {
  static constexpr int64_t kLeaf = 256;

  template <class T>
  struct Operands {
    using Total = std::conditional_t<std::is_integral_v<T>, int64_t, double>;

    const T* x;
    const Total* starts;  // It is null if there is one leaf, or if the totals are asked for.
    void* result;
  };

  constexpr int64_t leaves() const { return CeilDiv(length, kLeaf); }

  // Works on up to `kWidth` neighbouring columns of one leaf. Leaves count through all of x.
  template <int kWidth, class T>
  constexpr void Scan(const Operands<T>& data, int64_t leaf, int64_t column) const {
    using Total = Operands<T>::Total;
    using Sum = std::conditional_t<std::is_integral_v<T>, Integer, double>;
    const int64_t width = std::min<int64_t>(kWidth, inner - column);
    const int64_t line = leaf / leaves();
    const int64_t first = (leaf - line * leaves()) * kLeaf;
    std::array<Sum, kWidth> sums{};
    for (int k = 0; k < width && first > 0 && data.starts != nullptr; ++k) {
      sums[k] = data.starts[(leaf - 1) * inner + column + k];
    }
    for (int64_t i = first; i < length && i < first + kLeaf; ++i) {
      const int64_t at = (line * length + (reverse ? length - 1 - i : i)) * inner + column;
      for (int k = 0; k < kWidth && k < width; ++k) {
        sums[k] = sums[k] + Sum(data.x[at + k]);
        if (!totals) static_cast<T*>(data.result)[at + k] = static_cast<T>(Stored(sums[k]));
      }
    }
    for (int k = 0; k < width && totals; ++k) {
      static_cast<Total*>(data.result)[leaf * inner + column + k] = Stored(sums[k]);
    }
  }

  constexpr int64_t Stored(Integer sum) const { return sum.WrappedTo(dtype); }
  static constexpr double Stored(double sum) { return sum; }

  // Calls `visit` with a value of x's type.
  template <class Visit>
  static auto WithInputType(const Signature& signature, const Visit& visit) {
    if (signature.inputs[0].dtype == DType::kF32) return visit(float{});
    return signature.inputs[0].dtype == DType::kF64 ? visit(double{}) : visit(int64_t{});
  }

  static std::string_view name() { return "cumsum"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;

  int64_t outer, length, inner;
  DType dtype;  // Integers wrap to this type.
  bool reverse = false;
  bool totals = false;
};

}  // namespace plait::internal
