// Exporters often work out a shape by way of floats, as in floor(height / 2.0). The importer
// follows such floats as fractions, wherever their rounding cannot change the integer at the end.
#pragma once

#include <functional>
#include <optional>

#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {

// It has a value for a few numbers that follow from constants and shapes, and are known exactly.
std::optional<Fraction> FractionOf(const Value& x);

// Translates a node, and gives its result a fraction if its inputs have those.
Values WithFractions(const NodeContext& n,
                     const std::function<Values(const NodeContext&)>& translate);

}  // namespace plait::internal::onnx
