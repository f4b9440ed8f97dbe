// The types and functions that the formulas of functions.inc use when their inputs are integers.
#pragma once

#include <cstdint>

#include "plait/runtime/base/dtype.h"

namespace plait::internal {

// An i64 whose arithmetic wraps.
class Integer {
 public:
  constexpr Integer(uint64_t bits = 0) : bits_(bits) {}  // NOLINT(google-explicit-constructor)
  constexpr explicit operator int64_t() const { return static_cast<int64_t>(bits_); }

  friend constexpr Integer operator+(Integer a, Integer b) { return a.bits_ + b.bits_; }
  friend constexpr Integer operator-(Integer a, Integer b) { return a.bits_ - b.bits_; }
  friend constexpr Integer operator*(Integer a, Integer b) { return a.bits_ * b.bits_; }
  friend constexpr bool operator==(Integer a, Integer b) { return a.bits_ == b.bits_; }
  friend constexpr bool operator<(Integer a, Integer b) { return int64_t{a} < int64_t{b}; }
  friend constexpr Integer Neg(Integer x) { return -x.bits_; }
  friend constexpr bool IsNaN(Integer /*x*/) { return false; }
  friend constexpr Integer Quotient(Integer a, Integer b) {
    // The hardware would trap on 0, and on the lowest value over -1.
    if (b == 0 || b == Neg(Integer(1))) return a * b;
    return int64_t{a} / int64_t{b};
  }
  friend constexpr Integer Remainder(Integer a, Integer b) { return a - Quotient(a, b) * b; }

  // Keeps the low bits that an integer dtype has room for.
  constexpr int64_t WrappedTo(DType dtype) const {
    if (dtype == DType::kU8) return static_cast<uint8_t>(bits_);
    return dtype == DType::kI32 ? static_cast<int32_t>(bits_) : int64_t{*this};
  }

 private:
  uint64_t bits_;
};

// These are the scalar forms of Highway's mask operations, for both integers and floats.
namespace scalar {

template <class V>
constexpr V IfThenElse(bool condition, V yes, V no) {
  return condition ? yes : no;
}
constexpr bool Or(bool a, bool b) { return a || b; }
constexpr uint8_t Truth(bool condition) { return condition ? 1 : 0; }

}  // namespace scalar
}  // namespace plait::internal
