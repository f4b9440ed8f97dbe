#pragma once

#include <algorithm>
#include <string>

#include "plait/ops/elementwise/function.h"
#include "plait/runtime/cuda/formula.h"
#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// gelu's approximation is x * sigmoid(kGeluLinear x + kGeluCubic x^3).
inline constexpr float kGeluLinear = 1.59576912F;  // 2 sqrt(2 / pi)
inline constexpr float kGeluCubic = kGeluLinear * 0.044715F;

static_assert(static_cast<uint8_t>(Function::kAdd) == Formula::kAdd);

enum class Takes : uint8_t { kAnything, kNumbers, kFloats };

constexpr int ArityOf(std::string_view inputs) {
  return 1 + static_cast<int>(std::count(inputs.begin(), inputs.end(), ','));
}

// The inputs have the output's shape and any strides. The last input's dtype decides whether the
// arithmetic is f32 or i64.
struct ElementwiseKernel {
  Function function;

  std::string_view name() const;
  static Tiling TilingFor(const Signature& signature) {
    Tiling tiling = Tiling::Pointwise(signature);
    tiling.reshapes = true;
    return tiling;
  }
  static bool Join(const KernelPair& pair, Instruction& joined);
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// On a GPU, this kernel computes a chain of elementwise functions, casts and sums.
struct FormulaKernel {
  Formula formula;
  std::string names;

  std::string_view name() const { return names; }
  static bool Join(const KernelPair& pair, Instruction& joined) {
    return ElementwiseKernel::Join(pair, joined);
  }
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// If a launch only adds up inputs of one dtype, this returns their indices in the order of the
// additions. For any other launch it returns none.
std::vector<int> AddendsOf(const Instruction& launch);

}  // namespace plait::internal
