#pragma once

#include <cstdint>

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// The random bits of an element are a hash of its index under this key, so no kernel has a state,
// and a mask can be computed again instead of being stored.
struct DropoutKey {
  // This is one step of SplitMix64.
  static constexpr uint64_t Mix(uint64_t x) {
    x += 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    x = (x ^ x >> 27) * 0x94D049BB133111EB;
    return x ^ x >> 31;
  }

  constexpr DropoutKey(uint64_t stream, int64_t step) : bits(Mix(stream + Mix(step))) {}

  // The hash has the three rounds of Wellons's triple32. It adds `first` to the low half of the
  // index before them, and `second` after the first round.
  static constexpr uint32_t kFactor1 = 0xED5AD4BB, kFactor2 = 0xAC4C1B51, kFactor3 = 0x31848BAB;
  static constexpr int kShift1 = 17, kShift2 = 11, kShift3 = 15;

  constexpr uint32_t first() const { return static_cast<uint32_t>(bits); }
  constexpr uint32_t second(int64_t index) const {
    return static_cast<uint32_t>((bits >> 32) + (index >> 32) * 0x9E3779B9U);
  }

  constexpr uint32_t Hash(int64_t index) const {
    uint32_t x = static_cast<uint32_t>(index) + first();
    x = (x ^ x >> kShift1) * kFactor1 + second(index);
    x = (x ^ x >> kShift2) * kFactor2;
    return (x ^ x >> kShift3) * kFactor3;
  }

  uint64_t bits;
};

// x, step -> y. x and y are dense floats of one type and shape, and `step` is an i64 scalar.
struct DropoutKernel {
  uint64_t stream;
  uint32_t threshold;  // An element is dropped if its hash is below this.
  float factor;        // The others are multiplied by this.
  Layout indices;      // This view of single bytes has the elements' indices as its offsets.

  static std::string_view name() { return "dropout"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

}  // namespace plait::internal
