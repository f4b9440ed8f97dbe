// Operators that change the lengths of axes: Resize and Pad.
#include <cmath>

#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {
namespace {

Value Real(Graph& graph, const DimExpr& size) { return CastTo(DType::kF32, Integer(graph, size)); }

// How one axis is resized. Its scale is `numerator / denominator`.
struct Stretch {
  int axis;
  DimExpr length;
  DimExpr numerator;
  DimExpr denominator;
};

// A scale stands for the simplest fraction that rounds to it, so 0.7 takes 10 elements to 7.
Stretch ScaledBy(const Value& x, int axis, float scale) {
  if (std::isnan(scale) || scale < 0x1p-24F || scale > 0x1p24F) {
    Refuse("a scale of ", scale, " is out of range");
  }
  int64_t parts = 1;
  const auto units = [&] { return std::llround(double{scale} * static_cast<double>(parts)); };
  while (static_cast<float>(static_cast<double>(units()) / static_cast<double>(parts)) != scale) {
    parts += parts < 4096 ? 1 : parts;
  }
  const int64_t count = units();
  const std::optional<int64_t> size = x.size(axis).number();
  const DimExpr length =
      size ? static_cast<int64_t>(std::min(static_cast<float>(*size) * scale, 0x1p60F))
           : x.size(axis) * count / parts;
  return {axis, length, count, parts};
}

std::vector<Stretch> StretchesOf(const NodeContext& n) {
  const Value& x = n[0];
  const std::optional<Shape> axes = n.Find<Shape>("axes");
  const int count = axes ? Count(*axes) : x.rank();
  if (n[n.has(3) ? 3 : 2].shape() != DimExprs{count}) {
    Refuse("it needs a ", n.has(3) ? "size" : "scale", " for each axis");
  }
  const DimExprs sizes = n.has(3) ? n[3].ToSizes() : DimExprs();
  const std::vector<float> scales =
      n.has(3) ? std::vector<float>() : Must(n[2].Evaluate().Values<float>());
  std::vector<Stretch> all;
  for (int i = 0; i < count; ++i) {
    const int axis = x.Axis(axes ? (*axes)[i] : i);
    all.push_back(n.has(3) ? Stretch{axis, sizes[i], sizes[i], x.size(axis)}
                           : ScaledBy(x, axis, scales[i]));
  }
  std::erase_if(all, [](const Stretch& one) { return one.numerator == one.denominator; });
  return all;
}

// Returns where each element of the result lies in x. The arithmetic is ONNX Runtime's, so that a
// place half way between two elements rounds alike.
Value SourcePlaces(const Value& x, const Stretch& stretch, const std::string& mapping) {
  Graph& graph = x.graph();
  const Value from = Real(graph, x.size(stretch.axis));
  const Value to = Real(graph, stretch.length);
  const Value scale = Real(graph, stretch.numerator) / Real(graph, stretch.denominator);
  const Value half = from.Scalar(0.5);
  const Value one = from.Scalar(1);
  const Value i = CastTo(DType::kF32, Value::Arange(graph, stretch.length));
  if (mapping == "asymmetric") return i / scale;
  if (mapping == "align_corners") return i * (from - one) / Maximum(to - one, one);
  Value centered = (i + half) / scale - half;
  if (mapping == "pytorch_half_pixel") return centered * Real(graph, IsLess(1, stretch.length));
  if (mapping == "half_pixel") return centered;
  return (i + half - to * half) / scale + (from - one) * half;
}

Value Inside(const Value& ids, const DimExpr& length) {
  return Clipped(ids, ids.Scalar(0), Integer(ids.graph(), length - 1));
}

Value NearestElements(const Value& x, int axis, const Value& places, const std::string& rounding) {
  const Value shifted = places + places.Scalar(rounding == "round_prefer_ceil"    ? 0.5
                                               : rounding == "round_prefer_floor" ? -0.5
                                                                                  : 0);
  const bool up = rounding == "ceil" || rounding == "round_prefer_floor";
  const Value ids = CastTo(DType::kI64, up ? -Unary(floor, -shifted) : Unary(floor, shifted));
  return Gathered(x, Inside(ids, x.size(axis)), axis);
}

// Returns the weight of an element at a distance: linear, or cubic with the coefficient a.
Value FilterWeights(const Value& d, std::optional<double> cubic) {
  const auto number = [&](double value) { return d.Scalar(value); };
  if (!cubic) return Maximum(number(1) - d, number(0));
  const Value a = number(*cubic);
  const Value far = a * (((d - number(5)) * d + number(8)) * d - number(4));
  return Where(Less(d, number(1)), ((a + number(2)) * d - a - number(3)) * d * d + number(1),
               Where(Less(d, number(2)), far, number(0)));
}

// Antialiasing widens the filter of an axis that shrinks.
Value Interpolated(const NodeContext& n, const Value& x, const Stretch& stretch,
                   const Value& places) {
  const auto& [axis, length, numerator, denominator] = stretch;
  std::optional<double> cubic;
  if (n.Word("mode", "") == "cubic") cubic = n.Float("cubic_coeff_a", -0.75);
  const bool widens = n.Flag("antialias");
  const DimExpr radius = cubic ? 2 : 1;
  const DimExpr reach =
      widens ? Larger((radius * denominator + numerator - 1) / Larger(numerator, 1), radius)
             : radius;
  const Value at = Unsqueezed(places, 1);
  const Value ids = CastTo(DType::kI64, Unary(floor, at)) + Value::Arange(n.graph, 2 * reach) -
                    Integer(n.graph, reach - 1);
  const Value inside = Inside(ids, x.size(axis));
  Value distances = Absolute(at - CastTo(DType::kF32, ids));
  if (widens) {
    distances =
        distances * Real(n.graph, Smaller(numerator, denominator)) / Real(n.graph, denominator);
  }
  Value weights = FilterWeights(distances, cubic);
  if (n.Flag("exclude_outside")) weights = Where(Equal(ids, inside), weights, weights.Scalar(0));
  if (widens || n.Flag("exclude_outside")) {
    weights = weights / Reduced(Reduction::kSum, weights, {1}, true);
  }
  const Value terms =
      Gathered(x, inside, axis) * Unsqueezed(CastTo(x.dtype(), weights), 2, x.rank() - axis - 1);
  return Reduced(Reduction::kSum, terms, {axis + 1}, false);
}

Value Resize(const NodeContext& n) {
  const std::string mapping = n.Word("coordinate_transformation_mode", "half_pixel");
  const std::string rounding = n.Word("nearest_mode", "round_prefer_floor");
  const bool nearest = n.Word("mode", "nearest") == "nearest";
  Value x = n[0];
  if (!nearest && !IsFloat(x.dtype())) Refuse("only floats are interpolated");
  for (const Stretch& stretch : StretchesOf(n)) {
    if (mapping == "align_corners" && !n.has(3)) {
      // ONNX's tests align the corner of a fractional length, but ONNX Runtime rounds that first.
      DimExprs shape = x.shape();
      shape[stretch.axis] = stretch.length * stretch.denominator / stretch.numerator;
      x = Required("with align_corners, a scale must give a whole length, so X", x, shape);
    }
    const DimExpr times = stretch.denominator == 0 ? 0 : stretch.numerator / stretch.denominator;
    const bool repeats = times.number() && times * stretch.denominator == stretch.numerator;
    if (nearest && repeats && mapping == "asymmetric" && rounding == "floor") {
      x = Repeated(x, stretch.axis, times, /*each=*/true);
      continue;
    }
    const Value places = SourcePlaces(x, stretch, mapping);
    x = nearest ? NearestElements(x, stretch.axis, places, rounding)
                : Interpolated(n, x, stretch, places);
  }
  return x;
}

// Returns the elements that `count` places of the padded axis have, from the place `first` on.
Value Border(const NodeContext& n, const Value& x, int axis, const DimExpr& first,
             const DimExpr& count) {
  const std::string mode = n.Word("mode", "constant");
  const DimExpr& length = x.size(axis);
  if (mode == "constant") {
    DimExprs shape = x.shape();
    shape[axis] = count;
    return Expanded(n.has(2) ? Reshaped(n[2], {}) : x.Scalar(0), shape);
  }
  const Value places = Value::Arange(n.graph, count) + Integer(n.graph, first);
  if (mode == "edge") return Gathered(x, Inside(places, length), axis);
  const Value period = Integer(n.graph, mode == "wrap" ? length : Larger(2 * length - 2, 1));
  const Value phase = Modulo(places, period);
  return Gathered(x, mode == "wrap" ? phase : Minimum(phase, period - phase), axis);
}

// A negative pad removes elements, before any are added.
Value Pad(const NodeContext& n) {
  Value x = n[0];
  const DimExprs pads = n[1].ToSizes();
  const Shape axes = n.has(3) ? n[3].ToIntegers() : Shape();
  const int count = n.has(3) ? Count(axes) : x.rank();
  if (Count(pads) != 2 * count) Refuse("it needs two pads for each axis");
  for (int i = 0; i < count; ++i) {
    const int axis = x.Axis(n.has(3) ? axes[i] : i);
    const DimExpr& before = pads[i];
    const DimExpr& after = pads[count + i];
    if (!before.NeverNegative() || !after.NeverNegative()) {
      x = Sliced(x, axis, Larger(0 - before, 0), Larger(x.size(axis) + Smaller(after, 0), 0));
    }
    Values parts = {x};
    if (const DimExpr added = Larger(before, 0); added != 0) {
      parts.insert(parts.begin(), Border(n, x, axis, 0 - added, added));
    }
    if (const DimExpr added = Larger(after, 0); added != 0) {
      parts.push_back(Border(n, x, axis, x.size(axis), added));
    }
    x = Joined(parts, axis);
  }
  return x;
}

}  // namespace

Rules ResizeRules() {
  return {
      {"Pad", PLAIT_RULE(Pad(n)), "mode=constant|edge|reflect|wrap",
       "data =pads constant_value =axes"},
      {"Resize", PLAIT_RULE(Resize(n)),
       "antialias axes cubic_coeff_a exclude_outside extrapolation_value "
       "coordinate_transformation_mode=align_corners|asymmetric|half_pixel|half_pixel_symmetric|"
       "pytorch_half_pixel keep_aspect_ratio_policy=stretch mode=cubic|linear|nearest "
       "nearest_mode=ceil|floor|round_prefer_ceil|round_prefer_floor",
       "X roi =scales =sizes"},
  };
}

}  // namespace plait::internal::onnx
