#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/checks.h"
#include "plait/tests/support/instruction_sets.h"

namespace plait::test {
namespace {

template <class T>
std::vector<uint16_t> HalfBits(const std::vector<T>& values, DType half) {
  const Tensor rounded = Ok(Ok(Tensor::Of({std::ssize(values)}, values)).To(half));
  return {rounded.data<uint16_t>(), rounded.data<uint16_t>() + rounded.size()};
}

TEST_CASE("floats round to the nearest even half value") {
  ForEachInstructionSet([] {
    const float huge = std::numeric_limits<float>::infinity();
    CHECK(HalfBits<float>({2049, 2051, 65519, 65520, -huge, 0x1p-24F, 0x1p-25F, -0.0F},
                          DType::kF16) ==
          std::vector<uint16_t>{0x6800, 0x6802, 0x7BFF, 0x7C00, 0xFC00, 1, 0, 0x8000});
    CHECK(HalfBits<float>({257, 259, 257.01F, 3.4e38F, -huge}, DType::kBF16) ==
          std::vector<uint16_t>{0x4380, 0x4382, 0x4381, 0x7F80, 0xFF80});
    for (const DType half : {DType::kF16, DType::kBF16}) {
      CHECK(std::isnan(
          Ok(Ok(Ok(Tensor::Of<float>({1}, {std::nanf("")})).To(half)).Values<float>())[0]));
    }
  });
}

TEST_CASE("every f16 widens to its value, in vectors and one at a time") {
  std::vector<uint16_t> bits(1 << 16);
  std::iota(bits.begin(), bits.end(), 0);
  const Array want = Array::Tabulate({1 << 16}, [](const Index& i) {
    const auto exponent = static_cast<int>(i[0] >> 10 & 31);
    const auto fraction = static_cast<double>(i[0] & 1023);
    const double special = fraction == 0 ? std::numeric_limits<double>::infinity() : std::nan("");
    const double finite =
        exponent == 0 ? std::ldexp(fraction, -24) : std::ldexp(1024 + fraction, exponent - 25);
    return (i[0] >> 15 == 1 ? -1 : 1) * (exponent == 31 ? special : finite);
  });
  const Tensor halves = Ok(Tensor::Borrow(bits.data(), DType::kF16, {1 << 16}));
  CheckClose(halves, want, 0);
  ForEachInstructionSet([&] { CheckClose(Ok(halves.To(DType::kF32)), want, 0); });
}

TEST_CASE("an f64 is rounded to a half type once, not through f32") {
  CHECK(HalfBits<double>({2049 + 1e-9, 2051 - 1e-9, 1e300}, DType::kF16) ==
        std::vector<uint16_t>{0x6801, 0x6801, 0x7C00});
}

TEST_CASE("integers convert only if every value fits") {
  CHECK(Ok(Ok(Tensor::Of<int64_t>({2}, {0, 255})).Values<uint8_t>()) ==
        std::vector<uint8_t>{0, 255});
  CheckError(Ok(Tensor::Of<int64_t>({2}, {1, 256})).To(DType::kU8).status(), {"256", "u8"});
  CheckError(Ok(Tensor::Of<int32_t>({1}, {2})).To(DType::kBool).status(), {"2", "bool"});
  CheckError(Ok(Tensor::Of<int64_t>({1}, {(int64_t{1} << 60) + 1})).To(DType::kF32).status(),
             {"1152921504606846977"});
  CheckError(Ok(Tensor::Of<double>({1}, {1.5})).To(DType::kI32).status(), {"1.5"});
  uint64_t largest = std::numeric_limits<uint64_t>::max();
  CheckError(Ok(Tensor::Borrow(&largest, DType::kU64, {})).To(DType::kI64).status(),
             {"u64", "i64"});
}

TEST_CASE("a tensor views the caller's memory by its strides") {
  std::array<float, 6> memory = {0, 1, 2, 3, 4, 5};
  const Tensor transposed = Ok(Tensor::Borrow(memory.data(), DType::kF32, {3, 2}, {1, 3}));
  CheckClose(Ok(transposed.Slice(0, 1, 3)), {{2, 2}, {1, 4, 2, 5}}, 0);
  CheckError(transposed.Slice(0, 1, 4).status(), {"4", "3"});
  CheckError(Tensor::Borrow(memory.data(), DType::kF32, {3, 2}, {1}).status(), {"strides"});
  CheckError(Tensor::Borrow(nullptr, DType::kF32, {3}).status(), {"null"});
  CheckError(Tensor::Of<float>({2, 2}, {1, 2, 3}).status(), {"4", "3"});
}

}  // namespace
}  // namespace plait::test
