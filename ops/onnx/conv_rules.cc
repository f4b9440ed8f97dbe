// The layers of images and sounds: convolution, pooling, and the norms of channels.
#include <algorithm>

#include "plait/ops/conv/conv.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/onnx/rules.h"
#include "plait/ops/shape/shape.h"

namespace plait::internal::onnx {
namespace {

int SpatialRank(const Value& x, int least = 1) {
  if (x.rank() < 2 + least) {
    Refuse("its input has shape ", ToString(x.shape()), ", but needs at least ", 2 + least,
           " axes");
  }
  return x.rank() - 2;
}

// Returns a vector with an entry for each channel of x, in a shape that broadcasts to x.
Value PerChannel(std::string_view role, const Value& vector, const Value& x) {
  return Unsqueezed(Required(role, vector, {x.size(1)}), 1, x.rank() - 2);
}

// The attributes of a node that slides a window.
struct WindowAttributes {
  WindowAttributes(const NodeContext& n, DimExprs kernel)
      : count(SpatialRank(n[0])),
        taps(std::move(kernel)),
        strides(List(n, "strides", count, 1)),
        dilations(List(n, "dilations", count, 1)),
        auto_pad(n.Word("auto_pad", "NOTSET")) {
    if (Count(taps) != count) Refuse("its kernel has ", taps.size(), " axes but needs ", count);
    if (std::ranges::min(strides) < 1) Refuse("strides ", ToString(strides), " must be positive");
    for (const int64_t pad : List(n, "pads", 2 * count, 0)) {
      padding.emplace_back(auto_pad == "NOTSET" ? pad : 0);
    }
  }

  static Shape List(const NodeContext& n, std::string_view name, int length, int64_t fallback) {
    Shape list = n.Find<Shape>(name).value_or(Shape(length, fallback));
    if (Count(list) != length) Refuse(name, " has ", list.size(), " entries but needs ", length);
    return list;
  }

  bool same() const { return auto_pad.starts_with("SAME"); }

  // Returns how many inputs this many windows span.
  DimExpr Span(int axis, const DimExpr& windows) const {
    return (windows - 1) * strides[axis] + (taps[axis] - 1) * dilations[axis] + 1;
  }

  void SharePadding(int axis, const DimExpr& total) {
    const DimExpr half = Larger(total, 0) / 2;
    padding[axis] = auto_pad == "SAME_UPPER" ? half : Larger(total, 0) - half;
    padding[count + axis] = total - padding[axis];
  }

  // Applies SAME padding, which gives a window for each stride of x.
  void PadFor(const Value& x) {
    for (int axis = 0; same() && axis < count; ++axis) {
      const DimExpr& size = x.size(2 + axis);
      SharePadding(axis, Larger(Span(axis, (size + strides[axis] - 1) / strides[axis]) - size, 0));
    }
  }

  int count;
  DimExprs taps;
  Shape strides;
  Shape dilations;
  std::string auto_pad;
  DimExprs padding;
};

WindowAttributes WindowOfWeights(const NodeContext& n) {
  SpatialRank(n[1]);
  const DimExprs taps(n[1].shape().begin() + 2, n[1].shape().end());
  const std::optional<Shape> declared = n.Find<Shape>("kernel_shape");
  if (declared && NumbersOf(taps).value_or(*declared) != *declared) {
    Refuse("kernel_shape is ", ToString(*declared), " but the weights have ", ToString(taps));
  }
  return {n, taps};
}

// Half operands suit a GPU's tensor cores. The bias is added before the result is rounded.
Value Convolved(const NodeContext& n, const WindowAttributes& window, decltype(&conv) function) {
  const auto as = [&](std::optional<DType> dtype) {
    const ConvOptions options{window.strides, DimsOf(window.padding), window.dilations,
                              n.Int("group", 1), dtype};
    return Value::Built({n[0], n[1]},
                        [&](const auto& in) { return function(in[0], in[1], options); });
  };
  const Value y = IsHalf(n[0].dtype()) ? as({}).WithUnrounded(as(DType::kF32)) : as({});
  return n.has(2) ? y + PerChannel("the bias", n[2], y) : y;
}

Value Conv(const NodeContext& n) {
  WindowAttributes window = WindowOfWeights(n);
  window.PadFor(n[0]);
  return Convolved(n, window, conv);
}

Value ConvTranspose(const NodeContext& n) {
  WindowAttributes window = WindowOfWeights(n);
  const Shape extra = WindowAttributes::List(n, "output_padding", window.count, 0);
  const std::optional<Shape> wanted = n.Find<Shape>("output_shape");
  if (wanted && Count(*wanted) != window.count && Count(*wanted) != 2 + window.count) {
    Refuse("output_shape has ", wanted->size(), " entries but needs ", window.count);
  }
  for (int axis = 0; axis < window.count; ++axis) {
    const DimExpr& size = n[0].size(2 + axis);
    const DimExpr full = window.Span(axis, size) + extra[axis];
    if (wanted) {
      window.SharePadding(axis, full - wanted->end()[axis - window.count]);
    } else if (window.same()) {
      window.SharePadding(axis, full - size * window.strides[axis]);
    }
    DimExpr& after = window.padding[window.count + axis];
    after = after - extra[axis];
  }
  return Convolved(n, window, conv_transpose);
}

PoolOptions PoolOptionsOf(const NodeContext& n) {
  const std::optional<Shape> kernel = n.Find<Shape>("kernel_shape");
  if (!kernel) Refuse("it lacks the attribute kernel_shape");
  WindowAttributes window(n, {kernel->begin(), kernel->end()});
  window.PadFor(n[0]);
  return {*kernel, window.strides, DimsOf(window.padding), window.dilations, n.Flag("ceil_mode")};
}

Value AveragePool(const NodeContext& n) {
  PoolOptions options = PoolOptionsOf(n);
  options.count_include_pad = n.Flag("count_include_pad");
  return Value::Computed({n[0]}, [&](const auto& in) { return avg_pool(in[0], options); });
}

// Returns the index in the flattened x of each element that a MaxPool picks.
Value PickedIndices(const Value& x, const PoolOptions& options, bool column_major) {
  const Value taps = Value::Built({x}, [&](const auto& in) { return argmax_pool(in[0], options); });
  const int count = x.rank() - 2;
  const auto integer = [&](const DimExpr& value) { return Integer(x.graph(), value); };
  const auto steps = [&](const DimExpr& length, const DimExpr& step, int later_axes) {
    return Unsqueezed(Value::Arange(x.graph(), length) * integer(step), 1, later_axes);
  };
  const DimExpr plane = Product(x.shape(), 2, x.rank());
  Value corners = steps(x.size(0), x.size(1) * plane, count + 1) + steps(x.size(1), plane, count);
  Value within = integer(0);
  for (int axis = 0; axis < count; ++axis) {
    const DimExpr step =
        column_major ? Product(x.shape(), 2, 2 + axis) : Product(x.shape(), 3 + axis, x.rank());
    corners = corners + steps(taps.size(2 + axis), step * options.strides[axis], count - 1 - axis) -
              integer(step * DimExpr::Of(options.padding[axis]));
    within = within + steps(options.kernel[axis], step * options.dilations[axis], count - 1 - axis);
  }
  return corners + Gathered(Rows(within, 0), CastTo(DType::kI64, taps));
}

Values MaxPool(const NodeContext& n) {
  const PoolOptions options = PoolOptionsOf(n);
  const bool column_major = n.Flag("storage_order");
  const Value x = n[0].dtype() == DType::kU8 ? CastTo(DType::kF32, n[0]) : n[0];
  const Value y = Value::Exact({x}, [&](const auto& in) { return max_pool(in[0], options); });
  Values results = {CastTo(n[0].dtype(), y)};
  if (n.wants(1)) results.push_back(PickedIndices(x, options, column_major));
  return results;
}

Value OverImage(Reduction how, const Value& x) {
  Shape axes;
  for (int axis = 0; axis < SpatialRank(x, 0); ++axis) axes.push_back(2 + axis);
  return Reduced(how, x, axes, true);
}

// The statistics are not trained, so no gradient reaches them.
Value BatchNormalization(const NodeContext& n) {
  SpatialRank(n[0], 0);
  const auto wide = [&](int input, std::string_view role) {
    const Value& given = n[input];
    const Value vector =
        input < 3 ? given : Value::Built({given}, [](const auto& in) { return stop_grad(in[0]); });
    return PerChannel(role, CastTo(DType::kF32, vector), n[0]);
  };
  const Value variance = wide(4, "the variance");
  const Value factor =
      wide(1, "the scale") * Unary(rsqrt, variance + variance.Scalar(n.Float("epsilon", 1e-5F)));
  const Value shift = wide(2, "the bias") - wide(3, "the mean") * factor;
  return CastTo(n[0].dtype(), n[0].Wide() * factor + shift);
}

// Only numbers for each channel are grouped. The image is never reshaped, so it may be split along
// any axis, and stays as it is in memory.
Value NormalisedInGroups(const NodeContext& n, std::optional<int64_t> groups, const Value& scale,
                         const Value& bias) {
  const Value x = n[0].Wide();
  const auto group_mean = [&](const Value& image) {
    Value means = OverImage(Reduction::kMean, image);
    if (!groups) return means;
    const Value grouped = Reshaped(means, {x.size(0), *groups, x.size(1) / *groups});
    return Reshaped(Expanded(Reduced(Reduction::kMean, grouped, {2}, true), grouped.shape()),
                    means.shape());
  };
  const Value centered = x - group_mean(x);
  const Value variance = group_mean(centered * centered) + x.Scalar(n.Float("epsilon", 1e-5F));
  const Value factor = Unary(rsqrt, variance) * PerChannel("the scale", scale.Wide(), x);
  return CastTo(n[0].dtype(), centered * factor + PerChannel("the bias", bias.Wide(), x));
}

Value GroupNormalization(const NodeContext& n) {
  const int64_t groups = n.Int("num_groups");
  SpatialRank(n[0], 0);
  const DimExpr& channels = n[0].size(1);
  if (groups < 1 || channels.number().value_or(0) % groups != 0) {
    Refuse(channels, " channels do not divide into ", groups, " groups");
  }
  // Before opset 21, the scale and the bias have an entry for each group.
  const auto weights = [&](int input, std::string_view role) {
    if (n.opset >= 21) return n[input];
    const Value column = Unsqueezed(Required(role, n[input], {groups}), 1);
    return Rows(Expanded(column, {groups, channels / groups}), 0);
  };
  return NormalisedInGroups(n, groups, weights(1, "the scale"), weights(2, "the bias"));
}

// The window slides over the channels, so the pixels take their place.
Value LocalResponseNormalization(const NodeContext& n) {
  const int64_t size = n.Int("size");
  SpatialRank(n[0], 0);
  const Value x = n[0].Wide();
  const PoolOptions window{.kernel = {size},
                           .strides = {1},
                           .padding = {(size - 1) / 2, size / 2},
                           .count_include_pad = true};
  const Value means = Value::Built({Swapped(Rows(x * x, 2), 1, 2)},
                                   [&](const auto& in) { return avg_pool(in[0], window); });
  const Value base = Scaled(Reshaped(Swapped(means, 1, 2), x.shape()), n.Float("alpha", 1e-4F)) +
                     x.Scalar(n.Float("bias", 1));
  return CastTo(n[0].dtype(), x * Value::Built({base, x.Scalar(-n.Float("beta", 0.75))},
                                               [](const auto& in) { return pow(in[0], in[1]); }));
}

}  // namespace

#define PLAIT_WINDOW \
  "auto_pad=NOTSET|VALID|SAME_UPPER|SAME_LOWER dilations kernel_shape pads strides "

Rules ConvRules() {
  return {
      {"AveragePool", PLAIT_RULE(AveragePool(n)), PLAIT_WINDOW "ceil_mode count_include_pad"},
      {"BatchNormalization", PLAIT_RULE(BatchNormalization(n)), "epsilon momentum training_mode=0"},
      {"Conv", PLAIT_RULE(Conv(n)), PLAIT_WINDOW "group"},
      {"ConvTranspose", PLAIT_RULE(ConvTranspose(n)),
       PLAIT_WINDOW "group output_padding output_shape"},
      {"GlobalAveragePool", PLAIT_RULE(OverImage(Reduction::kMean, n[0]))},
      {"GlobalMaxPool", PLAIT_RULE(OverImage(Reduction::kMax, n[0]))},
      {"GroupNormalization", PLAIT_RULE(GroupNormalization(n)), "epsilon num_groups stash_type"},
      {"InstanceNormalization", PLAIT_RULE(NormalisedInGroups(n, std::nullopt, n[1], n[2])),
       "epsilon"},
      {"LRN", PLAIT_RULE(LocalResponseNormalization(n)), "alpha beta bias size"},
      {"MaxPool", MaxPool, PLAIT_WINDOW "ceil_mode storage_order"},
  };
}

#undef PLAIT_WINDOW

}  // namespace plait::internal::onnx
