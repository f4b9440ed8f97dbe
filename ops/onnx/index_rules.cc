// Operators that pick elements.
#include <algorithm>
#include <numeric>

#include "plait/ops/onnx/packed.h"
#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {
namespace {

// Returns 0, 1, ... along one axis of a tensor of `rank`.
Value Along(Graph& graph, const DimExpr& count, int axis, int rank) {
  return Unsqueezed(Value::Arange(graph, count), 1, rank - axis - 1);
}

Value Stepped(const Value& x, int64_t axis, const DimExpr& start, const DimExpr& stop,
              int64_t step) {
  if (step == 1) return Sliced(x, axis, start, stop);
  if (step == 0) Refuse("a step is 0");
  Graph& graph = x.graph();
  const DimExpr& length = x.size(axis);
  const DimExpr stride = std::abs(std::clamp<int64_t>(step, -(int64_t{1} << 48), int64_t{1} << 48));
  // Going down, the range is from just after `stop` to just after `start`.
  const auto after = [&](const DimExpr& index) {
    return index.number().value_or(0) > int64_t{1} << 48
               ? index
               : index + 1 + IsLess(index, 0) * IsLess(-2, index) * (length + 1);
  };
  // Unlike Python, ONNX moves a start that is before the first element onto that element.
  const auto top = [&] {
    return start.number().value_or(-2) >= -1 ? after(start)
                                             : Larger(SliceBound(after(start), length), 1);
  };
  const Value range = step > 0 ? Sliced(x, axis, start, stop) : Sliced(x, axis, after(stop), top());
  const DimExpr& span = range.size(axis);
  const Value steps = Value::Arange(graph, (span + stride - 1) / stride) * Integer(graph, stride);
  return Gathered(range, step > 0 ? steps : Integer(graph, span - 1) - steps, axis);
}

Value Slice(const NodeContext& n) {
  const DimExprs starts = n[1].ToSizes();
  const DimExprs stops = n[2].ToSizes();
  Value x = n[0];
  for (int i = 0; i < Count(starts); ++i) {
    x = Stepped(x, n.has(3) ? n[3].ToIntegers().at(i) : i, starts[i], stops.at(i),
                n.has(4) ? n[4].ToIntegers().at(i) : 1);
  }
  return x;
}

Values Split(NodeContext& n) {
  const int64_t axis = n.Int("axis", 0);
  const int64_t count = n.Int("num_outputs", Count(n.node.outputs));
  if (count != Count(n.node.outputs)) Refuse("num_outputs is not the number of its outputs");
  DimExprs lengths(count, (n[0].size(axis) + count - 1) / count);
  if (n.has(1)) lengths = n[1].ToSizes();
  if (const std::optional<Shape> given = n.Find<Shape>("split")) {
    lengths.assign(given->begin(), given->end());
  }
  Value x = n[0];
  if (n.has(1) || n.Find<Shape>("split")) {
    DimExprs shape = x.shape();
    const DimExpr& total = shape[x.Axis(axis)] =
        std::accumulate(lengths.begin(), lengths.end(), DimExpr());
    if (total.number() && x.size(axis).number() && total != x.size(axis)) {
      Refuse("its parts have ", total.dim().size, " elements, but the axis has ",
             x.size(axis).dim().size);
    }
    x = Reshaped(x, shape);  // This checks the total once named dims have their sizes.
  }
  Values parts;
  DimExpr begin = 0;
  for (const DimExpr& length : lengths) {
    parts.push_back(Sliced(x, axis, begin, begin + length));
    begin = begin + length;
  }
  return parts;
}

// Returns x at the coordinates, which are for its leading axes and broadcast together.
Value Picked(const Value& x, const Values& coordinates) {
  if (coordinates.empty() || Count(coordinates) > x.rank()) {
    Refuse("its indices do not suit the data's rank");
  }
  std::optional<Value> flat;
  for (int axis = 0; const Value& coordinate : coordinates) {
    // The lookup counts negative ones from the end, and refuses those out of range.
    const Value place = Gathered(Value::Arange(x.graph(), x.size(axis)), coordinate);
    flat = flat ? *flat * Integer(x.graph(), x.size(axis)) + place : place;
    ++axis;
  }
  DimExprs rows(x.shape().begin() + Count(coordinates) - 1, x.shape().end());
  rows[0] = Product(x.shape(), 0, Count(coordinates));
  return Gathered(Reshaped(x, rows), flat.value_or(x));
}

Value Gather(NodeContext& n) {
  const int64_t axis = n.Int("axis", 0);
  const Value plain = Gathered(n[0], n[1], axis);
  return n[0].Axis(axis) == 0 ? PackedRows(n).value_or(plain) : plain;
}

Value GatherElements(NodeContext& n) {
  const Value& ids = n[1];
  const int picked = n[0].Axis(n.Int("axis", 0));
  Values coordinates;
  for (int axis = 0; axis < n[0].rank(); ++axis) {
    coordinates.push_back(axis == picked ? ids : Along(n.graph, ids.size(axis), axis, ids.rank()));
  }
  return Picked(n[0], coordinates);
}

Value GatherNd(NodeContext& n) {
  const Value& ids = n[1];
  const int rank = ids.rank() - 1;
  const int64_t depth = ids.size(-1).number().value_or(0);
  const int batch = ids.Axis(n.Int("batch_dims", 0));
  Values coordinates;
  for (int axis = 0; axis < batch; ++axis) {
    coordinates.push_back(Along(n.graph, ids.size(axis), axis, rank));
  }
  for (int64_t k = 0; k < std::min<int64_t>(depth, kMaxRank + 1); ++k) {
    coordinates.push_back(
        Reshaped(Sliced(ids, -1, k, k + 1), {ids.shape().begin(), ids.shape().end() - 1}));
  }
  return Picked(n[0], coordinates);
}

Value Triangle(NodeContext& n) {
  const Value& x = n[0];
  const Value above = Value::Arange(n.graph, x.size(-1)) - Along(n.graph, x.size(-2), 0, 2);
  const Value k = n.has(1) ? Reshaped(n[1], {}) : above.Scalar(0);
  return Where(n.Flag("upper", true) ? Less(above, k) : Less(k, above), x.Scalar(0), x);
}

// Interpolates along one axis, from two neighbours or, with a cubic's coefficient, from four.
Value Interpolated(const Value& x, int axis, const DimExpr& length, const std::string& mapping,
                   std::optional<double> cubic) {
  Graph& graph = x.graph();
  const auto real = [&](const DimExpr& size) { return CastTo(DType::kF32, Integer(graph, size)); };
  const Value from = real(x.size(axis));
  const Value to = real(length);
  const auto number = [&](double value) { return from.Scalar(value); };
  Value at = CastTo(DType::kF32, Along(graph, length, 0, 2));
  if (mapping == "align_corners") {
    at = at * (from - number(1)) / Maximum(to - number(1), number(1));
  } else {
    at = ((at + number(0.5)) * from / to - number(0.5)) *
         real(mapping == "half_pixel" ? 1 : IsLess(1, length));
  }
  // Adding 1 first makes the cast round down.
  const Value ids = CastTo(DType::kI64, at + number(1)) + Value::Arange(graph, cubic ? 4 : 2) -
                    Integer(graph, cubic ? 2 : 1);
  const Value offset = at - CastTo(DType::kF32, ids);
  const Value d = Absolute(offset);
  Value weights = number(1) - d;
  if (cubic) {
    const Value a = number(*cubic);
    weights = Where(Less(d, number(1)), ((a + number(2)) * d - a - number(3)) * d * d + number(1),
                    a * (((d - number(5)) * d + number(8)) * d - number(4)));
  }
  const Value inside = Minimum(Maximum(ids, ids.Scalar(0)), Integer(graph, x.size(axis) - 1));
  const Value terms =
      Gathered(x, inside, axis) * Unsqueezed(CastTo(x.dtype(), weights), 2, x.rank() - axis - 1);
  return Reduced(Reduction::kSum, terms, {axis + 1}, false);
}

// This covers the way in which vision transformers resize their position embeddings.
Value Resize(NodeContext& n) {
  if (!n.has(3) || !IsFloat(n[0].dtype()) || !n.Find<std::string>("mode") || n.Flag("antialias") ||
      n.Flag("exclude_outside")) {
    Refuse("only plain linear and cubic resizing of floats, to given sizes, is supported");
  }
  const std::string mapping = n.Word("coordinate_transformation_mode",
                                     {"half_pixel", "pytorch_half_pixel", "align_corners"});
  std::optional<double> cubic = n.Float("cubic_coeff_a", -0.75);
  if (n.Word("mode", {"linear", "cubic"}) == "linear") cubic.reset();
  n.Word("keep_aspect_ratio_policy", {"stretch"});
  n.Ignore("nearest_mode");
  n.Ignore("extrapolation_value");
  const std::optional<Shape> axes = n.Find<Shape>("axes");
  Value x = n[0];
  const DimExprs lengths = n[3].ToSizes();
  if (Count(lengths) != (axes ? Count(*axes) : x.rank())) Refuse("it needs a size for each axis");
  for (int i = 0; const DimExpr& length : lengths) {
    const int axis = x.Axis(axes ? axes->at(i) : i);
    if (length != x.size(axis)) x = Interpolated(x, axis, length, mapping, cubic);
    ++i;
  }
  return x;
}

}  // namespace

Rules IndexRules() {
  return {
      {"Gather", PLAIT_RULE(Gather(n))},     {"GatherElements", PLAIT_RULE(GatherElements(n))},
      {"GatherND", PLAIT_RULE(GatherNd(n))}, {"Resize", PLAIT_RULE(Resize(n))},
      {"Slice", PLAIT_RULE(Slice(n))},       {"Split", Split},
      {"Trilu", PLAIT_RULE(Triangle(n))},
  };
}

}  // namespace plait::internal::onnx
