// Graphs have no f64, but exporters use it on constants and shapes. Constants are worked out in f64
// while the model is imported. What depends on named dims becomes f32 nodes.
#pragma once

#include <functional>

#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {

// Translates a node, whose inputs may be f64.
Values WithDoubles(const NodeContext& n, Values (*translate)(const NodeContext&));

// Returns `move` of the inputs, which may be f64. It must only move their elements.
Value MovedDoubles(const Values& inputs, const std::function<Value(const Values&)>& move);

// Returns start + i * step for each i below the count.
Value RangeOfDoubles(const Value& start, const Value& step, const DimExpr& count);

}  // namespace plait::internal::onnx
