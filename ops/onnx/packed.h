// Products and lookups that read a model's quantised matrices as integers, in Plait's packed form.
#pragma once

#include <optional>

#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {

// These three recognise the last node of a pattern. If it is not one, or its matrix cannot be
// packed, they return nothing, and the nodes stay spelled out.

// The node multiplies its first input by the DequantizeLinear of a stored matrix.
std::optional<Value> PackedProduct(const NodeContext& n, bool transpose_b);
// The node gathers rows of such a matrix.
std::optional<Value> PackedRows(const NodeContext& n);
// The node is the Mul that ends DynamicQuantizeLinear, MatMulInteger and Cast.
std::optional<Value> ScaledIntegerProduct(const NodeContext& n);

Value MatMulNBits(const NodeContext& n);
Value GatherBlockQuantized(const NodeContext& n);

}  // namespace plait::internal::onnx
