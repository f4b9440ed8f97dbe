// Operators on quantised values, spelled out. packed.cc has faster forms for stored matrices.
#include <numeric>

#include "plait/ops/onnx/packed.h"
#include "plait/ops/onnx/rules.h"
#include "plait/ops/shape/shape.h"

namespace plait::internal::onnx {
namespace {

struct IntegerType {
  DType dtype;
  bool four_bits = false;

  double count() const { return four_bits ? 16 : SizeOf(dtype) == 1 ? 256 : 65536; }
  double lowest() const { return dtype == DType::kI8 || dtype == DType::kI16 ? -count() / 2 : 0; }
  bool operator==(const IntegerType&) const = default;
};

IntegerType TypeOfIntegers(const Value& x) { return {x.dtype(), x.four_bits()}; }

// Returns integers as f32. Those that were just quantised skip their own type, so a gradient can
// reach what they were made from.
Value LevelsOf(const Value& x) {
  return x.levels() != nullptr ? *x.levels() : CastTo(DType::kF32, x);
}

// Rounds to the nearest integer, and a tie to the even one, for magnitudes up to 2^22. The gradient
// passes straight through.
Value Nearest(const Value& x) {
  const Value shifter = x.Scalar(0x1.8p23);
  return x + shifter - shifter;
}

Value Saturated(IntegerType type, const Value& steps, const Value& zero_point) {
  const Value low = steps.Scalar(type.lowest()) - zero_point;
  const Value high = steps.Scalar(type.lowest() + type.count() - 1) - zero_point;
  return Value::Quantized(type.dtype, type.four_bits,
                          Nearest(Clipped(steps, low, high)) + zero_point);
}

// Returns the scale or zero point of a tensor, an axis or blocks, so that it broadcasts with x.
Value ForEachElement(const NodeContext& n, std::string_view role, const Value& given) {
  const Value& x = n[0];
  const int64_t given_axis = n.Int("axis", 1);
  const int64_t block = n.Int("block_size", 0);
  if (given.rank() == 0 || given.shape() == DimExprs{1}) return Reshaped(given, {});
  const int axis = x.Axis(given_axis);
  if (block == 0) return Unsqueezed(Required(role, given, {x.size(axis)}), 1, x.rank() - axis - 1);
  if (block < 0) Refuse("block_size is negative");
  DimExprs shape = x.shape();
  const DimExpr count = shape[axis] = (x.size(axis) + block - 1) / block;
  const Value blocks = Unsqueezed(Required(role, given, shape), axis + 1);
  DimExprs repeated = blocks.shape();
  repeated[axis + 1] = block;
  shape[axis] = count * block;
  return Sliced(Reshaped(Expanded(blocks, repeated), shape), axis, 0, x.size(axis));
}

Value ZeroPoint(const NodeContext& n) {
  if (n.has(2)) return ForEachElement(n, "the zero point", LevelsOf(n[2]));
  return CastTo(DType::kF32, Integer(n.graph, 0));
}

IntegerType QuantizedType(const NodeContext& n) {
  IntegerType type = n.has(2) ? TypeOfIntegers(n[2]) : IntegerType{DType::kU8};
  if (const int64_t code = n.Int("output_dtype", 0); code != 0) {
    const std::optional<DType> widening = WideningOfCode(code);
    const IntegerType named{widening ? *widening : DTypeOfCode(code), widening.has_value()};
    if (n.has(2) && named != type) Refuse("output_dtype is not the type of the zero point");
    type = named;
  }
  if (IsFloat(type.dtype) || type.dtype == DType::kBool || SizeOf(type.dtype) > 2) {
    Refuse("quantising to ", type.dtype, " is not supported");
  }
  return type;
}

Value QuantizeLinear(const NodeContext& n) {
  const int64_t code = n.Int("precision", 0);
  const DType precision = code == 0 ? n[1].dtype() : DTypeOfCode(code);
  const auto operand = [&](int input) { return CastTo(precision, n[input]).Rounded(); };
  if (!IsFloat(precision)) Refuse("a division in ", precision, " is not supported");
  const Value steps = operand(0) / ForEachElement(n, "the scale", operand(1));
  return Saturated(QuantizedType(n), steps.Rounded().Wide(), ZeroPoint(n));
}

Value DequantizeLinear(const NodeContext& n) {
  if (IsFloat(n[0].dtype())) Refuse("x is ", n[0].dtype(), " but must hold integers");
  if (n.has(2) && TypeOfIntegers(n[2]) != TypeOfIntegers(n[0])) {
    Refuse("the zero point must have the type of x");
  }
  const int64_t code = n.Int("output_dtype", 0);
  const Value scale = ForEachElement(n, "the scale", n[1].Wide());
  const Value steps = n.has(2) ? LevelsOf(n[0]) - ZeroPoint(n) : LevelsOf(n[0]);
  return CastTo(code == 0 ? n[1].dtype() : DTypeOfCode(code), steps * scale);
}

Values DynamicQuantizeLinear(const NodeContext& n) {
  if (n[0].dtype() != DType::kF32) Refuse("x is ", n[0].dtype(), " but must be f32");
  const Value x = Unary(stop_grad, n[0]);
  const Value zero = x.Scalar(0);
  const Value last = x.Scalar(255);
  std::vector<int64_t> axes(x.rank());
  std::iota(axes.begin(), axes.end(), 0);
  const Value above = Maximum(Reduced(Reduction::kMax, x, axes, false), zero);
  const Value below = Maximum(-Reduced(Reduction::kMin, x, axes, false), zero);
  const Value span = above + below;
  // The formula gives zeros no scale. ONNX Runtime gives them 1.
  const Value scale = Where(Equal(span, zero), x.Scalar(1), span / last);
  const Value zero_point = Nearest(Minimum(below / scale, last));
  return {Saturated({DType::kU8}, n[0] / scale, zero_point), scale, CastTo(DType::kU8, zero_point)};
}

Value MatMulInteger(const NodeContext& n) {
  const auto centered = [&](int input) {
    if (IsFloat(n[input].dtype()) || SizeOf(n[input].dtype()) != 1) {
      Refuse("input ", input, " is ", n[input].dtype(), " but must be u8 or i8");
    }
    const auto numbers = [](const Value& x) {
      return CastTo(DType::kI32, x.levels() != nullptr ? *x.levels() : x);
    };
    if (!n.has(input + 2)) return numbers(n[input]);
    Value zero_point = numbers(n[input + 2]);
    // A vector has one zero point for each row of A, or for each column of B.
    if (input == 0 && zero_point.rank() == 1 && n[0].rank() > 1) {
      zero_point = Unsqueezed(zero_point, 1);
    }
    return Required("an operand less its zero points", numbers(n[input]) - zero_point,
                    n[input].shape());
  };
  return Multiplied(centered(0), centered(1));
}

}  // namespace

Rules QuantizeRules() {
  return {
      {"DequantizeLinear", PLAIT_RULE(DequantizeLinear(n)), "axis block_size output_dtype"},
      {"DynamicQuantizeLinear", DynamicQuantizeLinear},
      {"MatMulInteger", PLAIT_RULE(MatMulInteger(n))},
      {"QuantizeLinear", PLAIT_RULE(QuantizeLinear(n)),
       "axis block_size output_dtype precision saturate"},
      {"com.microsoft.GatherBlockQuantized", PLAIT_RULE(GatherBlockQuantized(n)),
       "bits=2|4|8 block_size gather_axis quantize_axis", "data indices scales zero_points"},
      {"com.microsoft.MatMulNBits", PLAIT_RULE(MatMulNBits(n)),
       "K N accuracy_level bits=2|4|8 block_size weight_prepacked=0",
       "A B scales zero_points !g_idx bias"},
  };
}

}  // namespace plait::internal::onnx
