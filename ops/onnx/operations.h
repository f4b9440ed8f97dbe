// Plait's operators, on the values of a model that is being imported. Each works out its result's
// elements if they follow from shapes. It then adds no node, so arithmetic on shapes leaves only
// formulas in the graph.
#pragma once

#include <string_view>

#include "plait/ops/onnx/value.h"
#include "plait/ops/softmax/softmax.h"

namespace plait::internal::onnx {

Value Integer(Graph& graph, const DimExpr& size);

Value operator+(const Value& a, const Value& b);
Value operator-(const Value& a, const Value& b);
Value operator*(const Value& a, const Value& b);
// For integers, these two are those of C. The next two round the quotient down, as Python does.
Value operator/(const Value& a, const Value& b);
Value operator%(const Value& a, const Value& b);
Value FloorQuotient(const Value& a, const Value& b);
Value Modulo(const Value& a, const Value& b);
Value operator-(const Value& x);
Value Scaled(const Value& x, double scale);
Value Absolute(const Value& x);
Value Clipped(const Value& x, const Value& low, const Value& high);
Value Maximum(const Value& a, const Value& b);
Value Minimum(const Value& a, const Value& b);
Value Less(const Value& a, const Value& b);
Value Equal(const Value& a, const Value& b);
Value Not(const Value& x);
Value Where(const Value& condition, const Value& a, const Value& b);
Value Unary(Var (*function)(Arg), const Value& x);
// Refuses a type that no such value can be cast to.
void RequireCastable(DType dtype, bool varies);
Value CastTo(DType dtype, const Value& x);

Value Reshaped(const Value& x, const DimExprs& shape);
// Returns x, or refuses it if it has another shape.
Value Required(std::string_view role, const Value& x, const DimExprs& shape);
// Merges the axes from `axis` on into one.
Value Rows(const Value& x, int axis);
Value Unsqueezed(const Value& x, int axis, int count = 1);
Value Expanded(const Value& x, const DimExprs& shape);
Value Transposed(const Value& x, const std::vector<int64_t>& perm);
Value Swapped(const Value& x, int64_t first, int64_t second);
// The bounds mean what they do in Python.
Value Sliced(const Value& x, int64_t axis, const DimExpr& start, const DimExpr& stop);
Value Joined(const Values& parts, int64_t axis);
Value Gathered(const Value& table, const Value& ids, int64_t axis = 0);
// Returns 0, 1, ... along one axis of a tensor of `rank`.
Value Along(Graph& graph, const DimExpr& count, int axis, int rank);
// Repeats each element along an axis, or else the whole axis.
Value Repeated(const Value& x, int axis, const DimExpr& times, bool each);

enum class Reduction : uint8_t { kSum, kMean, kMax, kMin };
Value Reduced(Reduction how, const Value& x, const std::vector<int64_t>& axes, bool keepdims);
Value SoftmaxWith(SoftmaxOptions options, const Value& x);
Value Multiplied(const Value& a, const Value& b, bool transpose_a = false,
                 bool transpose_b = false);

}  // namespace plait::internal::onnx
