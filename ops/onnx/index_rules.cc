// Operators that pick elements, or put them in place.
#include <algorithm>
#include <array>
#include <numeric>

#include "plait/ops/gather/gather.h"
#include "plait/ops/onnx/packed.h"
#include "plait/ops/onnx/projections.h"
#include "plait/ops/onnx/rules.h"
#include "plait/ops/sort/sort.h"

namespace plait::internal::onnx {
namespace {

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

Values Split(const NodeContext& n) {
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
  return AsProjections(n, parts);
}

// The leading axes of a tensor, merged into one, and places along that.
struct Places {
  Value rows;
  Value ids;
};

// The coordinates are for the leading axes of x, and broadcast together.
Places PlacesAt(const Value& x, const Values& coordinates) {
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
  return {Reshaped(x, rows), flat.value_or(x)};
}

// Each id is a coordinate along one axis, and has its own along the others.
Places ElementPlaces(const Value& x, const Value& ids, int64_t picked) {
  if (ids.rank() != x.rank()) Refuse("its indices do not suit the data's rank");
  Values coordinates;
  for (int axis = 0; axis < x.rank(); ++axis) {
    coordinates.push_back(
        axis == x.Axis(picked) ? ids : Along(x.graph(), ids.size(axis), axis, ids.rank()));
  }
  return PlacesAt(x, coordinates);
}

// The last axis of the ids has coordinates for the axes that follow the batch's.
Places TuplePlaces(const Value& x, const Value& ids, int64_t batch_dims) {
  const int64_t depth = ids.size(-1).number().value_or(0);
  Values coordinates;
  for (int axis = 0; axis < ids.Axis(batch_dims); ++axis) {
    coordinates.push_back(Along(x.graph(), ids.size(axis), axis, ids.rank() - 1));
  }
  for (int64_t k = 0; k < std::min<int64_t>(depth, kMaxRank + 1); ++k) {
    coordinates.push_back(
        Reshaped(Sliced(ids, -1, k, k + 1), {ids.shape().begin(), ids.shape().end() - 1}));
  }
  return PlacesAt(x, coordinates);
}

Value Picked(const Places& places) { return Gathered(places.rows, places.ids); }

Value Scattered(const NodeContext& n, const Places& places) {
  constexpr auto kNames = std::to_array<std::string_view>({"none", "add", "mul", "max", "min"});
  const auto reduction = static_cast<ScatterReduction>(
      std::ranges::find(kNames, n.Word("reduction", "none")) - kNames.begin());
  const Value rows = Value::Computed({places.rows, places.ids, n[2]}, [&](const auto& in) {
    return scatter(in[0], in[1], in[2], {.reduction = reduction});
  });
  return Reshaped(rows, n[0].shape());
}

Value Gather(const NodeContext& n) {
  const int64_t axis = n.Int("axis", 0);
  const Value plain = Gathered(n[0], n[1], axis);
  return n[0].Axis(axis) == 0 ? PackedRows(n).value_or(plain) : plain;
}

Values TopK(const NodeContext& n) {
  const int64_t axis = n.Int("axis", -1);
  const ArgsortOptions options{n.Flag("largest", true), n[1].ToSizes().at(0).dim()};
  const Value last = Value::Exact({Swapped(n[0], axis, -1)},
                                  [&](const auto& in) { return argsort(in[0], options); });
  const Value ids = Swapped(last, axis, -1);
  return {Picked(ElementPlaces(n[0], ids, axis)), ids};
}

// An index that is out of range gives a row with no hot element.
Value OneHot(const NodeContext& n) {
  const int axis = Must(ResolveAxis(n.Int("axis", -1), n[0].rank() + 1));
  const DimExpr depth = CastTo(DType::kI64, n[1]).ToSizes().at(0);
  const Value ids = Unsqueezed(CastTo(DType::kI64, n[0]), axis);
  const Value classes = Along(n.graph, depth, axis, ids.rank());
  const Value hot = Maximum(Equal(ids, classes), Equal(ids, classes - Integer(n.graph, depth)));
  const Value values = Required("values", n[2], {2});
  return Where(hot, Sliced(values, 0, 1, 2), Sliced(values, 0, 0, 1));
}

Value Triangle(const NodeContext& n) {
  const Value& x = n[0];
  const Value above = Value::Arange(n.graph, x.size(-1)) - Along(n.graph, x.size(-2), 0, 2);
  const Value k = n.has(1) ? Reshaped(n[1], {}) : above.Scalar(0);
  return Where(n.Flag("upper", true) ? Less(above, k) : Less(k, above), x.Scalar(0), x);
}

}  // namespace

Rules IndexRules() {
  return {
      {"Gather", PLAIT_RULE(Gather(n)), "axis"},
      {"GatherElements", PLAIT_RULE(Picked(ElementPlaces(n[0], n[1], n.Int("axis", 0)))), "axis"},
      {"GatherND", PLAIT_RULE(Picked(TuplePlaces(n[0], n[1], n.Int("batch_dims", 0)))),
       "batch_dims"},
      {"OneHot", PLAIT_RULE(OneHot(n)), "axis", "indices =depth values"},
      {"ScatterElements", PLAIT_RULE(Scattered(n, ElementPlaces(n[0], n[1], n.Int("axis", 0)))),
       "axis reduction=none|add|mul|max|min"},
      {"ScatterND", PLAIT_RULE(Scattered(n, TuplePlaces(n[0], n[1], 0))),
       "reduction=none|add|mul|max|min"},
      {"Slice", PLAIT_RULE(Slice(n)), "", "data =starts =ends =axes =steps"},
      {"Split", Split, "axis num_outputs split", "input =split"},
      {"TopK", TopK, "axis largest sorted", "X =K"},
      {"Trilu", PLAIT_RULE(Triangle(n)), "upper"},
  };
}

}  // namespace plait::internal::onnx
