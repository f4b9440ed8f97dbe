#pragma once

#include <string_view>

#include "plait/ops/onnx/value.h"

namespace plait::internal::onnx {

// Spells an equation of NumPy's einsum as products of pairs, from left to right.
Value Einsum(std::string_view equation, const Values& inputs);

}  // namespace plait::internal::onnx
