#include "plait/ops/conv/conv.h"

#include <algorithm>
#include <utility>

#include "plait/graph/ir/operator.h"
#include "plait/ops/cast/cast.h"
#include "plait/ops/conv/emit.h"
#include "plait/ops/conv/geometry.h"
#include "plait/ops/conv/halo.h"
#include "plait/ops/conv/pool.h"

namespace plait {
namespace internal {
namespace sliding {
namespace {

// A convolution relates three tensors: an image, weights, and the features that it gives. Each of
// the three operators computes one of them from the other two, and its gradients are the other two
// operators.
enum class Computes : uint8_t { kFeatures, kImage, kWeights };

class Convolution final : public Cloneable<Convolution> {
 public:
  explicit Convolution(Computes computes, ConvOptions options = {})
      : computes_(computes), options_(std::move(options)) {}

  OperatorInfo info() const override {
    if (computes_ == Computes::kFeatures) {
      return {.name = "conv",
              .inputs = "x, w",
              .summary = "The convolution of [batch, channels, ...], as in PyTorch.",
              .kind = Kind::kConvolution,
              .half_inputs = 2};
    }
    if (computes_ == Computes::kImage) {
      return {.name = "conv_transpose",
              .inputs = "x, w",
              .summary = "The transposed convolution, which is conv's gradient.",
              .kind = Kind::kConvolution,
              .half_inputs = 2};
    }
    return {.name = "conv_weight_grad", .inputs = "x, dy, w", .unread_inputs = {2, 3}};
  }
  Attributes attributes() override {
    return {{"strides", &options_.strides},
            {"padding", &options_.padding},
            {"dilations", &options_.dilations},
            {"groups", &options_.groups},
            {"dtype", &options_.dtype}};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    if (computes_ == Computes::kWeights) return Types{in[2]};
    const DimExprs& x = in[0].shape;
    const DimExprs& w = in[1].shape;
    const int64_t groups = options_.groups;
    ABSL_RETURN_IF_ERROR(geometry().Check(in[0]));
    ABSL_RETURN_IF_ERROR(RequireSameType(in, 0, 1));
    const auto refuse = [&](const auto&... why) {
      return BadInput("x has shape ", ToString(x), " and w has ", ToString(w), ", but ", why...);
    };
    if (w.size() != x.size()) return refuse("they need the same rank");
    if (groups < 1) return BadInput("groups is ", groups, " but must be at least 1");
    if (!in.MayEqual(w[0] / groups * groups, w[0])) {
      return refuse("the first axis of w must divide into ", groups, " groups");
    }
    const bool forwards = computes_ == Computes::kFeatures;
    const DimExpr channels = forwards ? w[1] * groups : w[0];
    if (!in.MayEqual(x[1], channels)) {
      return refuse("in ", groups, groups == 1 ? " group" : " groups", " w needs ", channels,
                    " channels");
    }
    const DType dtype = options_.dtype.value_or(in[0].dtype);
    if (dtype != in[0].dtype && dtype != DType::kF32) {
      return BadInput("its dtype cannot be ", dtype, " for inputs of ", in[0].dtype);
    }
    const auto taps = std::span(w).subspan(2);
    ABSL_ASSIGN_OR_RETURN(DimExprs shape,
                          forwards ? geometry().Slide(in, x, taps) : geometry().Cover(in, x, taps));
    shape[1] = forwards ? w[0] : w[1] * groups;
    return Types{{dtype, shape}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Three<Shape> shapes = Sorted(node.in[0].shape, node.in[1].shape, node.out[0].shape);
    ABSL_ASSIGN_OR_RETURN(ShardingChoice choice, node.Follow(RuleFor(node, true)));
    if (CutsGroups(choice.inputs[0].splits[1])) {
      ABSL_ASSIGN_OR_RETURN(choice, node.Follow(RuleFor(node, false)));
    }
    FollowWindows(WindowOf(shapes), direction(), choice.inputs[0],
                  computes_ == Computes::kWeights ? choice.inputs[1] : choice.outputs[0]);
    return choice;
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Var a = node.inputs[0];
    const Var dy =
        node.grads[0].dtype() == a.dtype() ? node.grads[0] : cast(node.grads[0], a.dtype());
    const auto [image, weights, features] = Sorted(a, node.inputs[1], dy);
    const Window window =
        WindowOf({TypeOf(image).shape, TypeOf(weights).shape, TypeOf(features).shape});
    const ConvOptions exact{options_.strides, ExactPadding(window, TypeOf(a).rank() - 2),
                            options_.dilations, options_.groups};
    const auto of_weights = [&] {
      return Apply(Convolution(Computes::kWeights, exact), {image, features, weights});
    };
    if (computes_ == Computes::kImage) return Gradients{conv(image, weights, exact), of_weights()};
    return Gradients{conv_transpose(features, weights, exact),
                     computes_ == Computes::kFeatures ? of_weights() : conv(image, weights, exact)};
  }

  double MultiplyAdds(std::span<const Shape> in, const Shape& out) const override {
    const auto [image, weights, features] = Sorted(in[0], in[1], out);
    return StepsFor(features, ElementCount(weights) / std::max<int64_t>(weights[0], 1));
  }

  void Lower(Lowering& node) const override {
    const auto [image, weights, features] =
        Sorted<const Pieces*>(node.inputs[0], node.inputs[1], node.outputs[0]);
    const Shape w = weights->distribution.shape();
    const Window window =
        WindowOf({image->distribution.shape(), w, features->distribution.shape()});
    const std::vector<Region> regions =
        FetchRegions(node, 0, window, direction(),
                     (computes_ == Computes::kImage ? image : features)->distribution);
    for (int i = 0; Piece& piece : node.pieces()) LowerRegion(piece, regions[i++], w, node);
  }

 private:
  template <class T>
  struct Three {
    T image, weights, features;
  };

  // Names the first two inputs and the output.
  template <class T>
  Three<T> Sorted(const T& a, const T& b, const T& result) const {
    if (computes_ == Computes::kFeatures) return {a, b, result};
    return computes_ == Computes::kImage ? Three<T>{result, b, a} : Three<T>{a, result, b};
  }

  Geometry geometry() const { return {options_.strides, options_.padding, options_.dilations}; }
  Direction direction() const {
    return computes_ == Computes::kImage ? Direction::kBackwards : Direction::kForwards;
  }
  Window WindowOf(const Three<Shape>& shapes) const {
    return geometry().Between(shapes.image, shapes.weights, shapes.features);
  }

  // One group is a matrix product over the channels. Several are split only between groups.
  AxisRule RuleFor(const ShardingContext& node, bool split_channels) const {
    enum : uint8_t { kBatch, kIn, kOut };
    const int rank = node.in[0].rank();
    const bool grouped = options_.groups > 1;
    const int in = split_channels ? kIn : kWhole;
    const int out = grouped ? in : kOut;
    const Labels weights = OuterLabels(out, grouped ? kWhole : in, rank);
    AxisRule rule{.coupled = Consecutive(rank - 2, kFirstSpatial)};
    if (computes_ == Computes::kImage) {
      rule.inputs = {SourceLabels(kBatch, out, rank), weights};
      rule.outputs = {OuterLabels(kBatch, in, rank)};
      return rule;
    }
    rule.inputs = {SourceLabels(kBatch, in, rank), weights};
    rule.outputs = {OuterLabels(kBatch, out, rank)};
    if (computes_ == Computes::kWeights) {
      rule.inputs.insert(rule.inputs.begin() + 1, std::exchange(rule.outputs[0], weights));
      rule.running = node.in[0].shape[0] != 1 && !IsDepthwise(node.out[0].shape);
    }
    return rule;
  }

  bool IsDepthwise(const Shape& w) const {
    return options_.groups > 1 && w[0] == options_.groups && w[1] == 1;
  }

  // With few channels, the transforms cost more than they save. The choice depends on no piece, so
  // that the bits do not either.
  bool SuitsWinograd(const Window& window, const Shape& w) const {
    constexpr int64_t kFewestChannels = 48;
    const auto plain = [](const WindowAxis& a) {
      return a.taps == 3 && a.stride * a.dilation == 1;
    };
    return computes_ == Computes::kFeatures && options_.groups == 1 && w.size() == 4 &&
           std::min(w[0], w[1]) >= kFewestChannels && plain(window[1]) && plain(window[2]);
  }

  bool CutsGroups(const Split& channels) const {
    const int64_t each = channels.length() / options_.groups;
    const auto cuts = [&](int64_t bound) { return each == 0 || bound % each != 0; };
    return options_.groups > 1 && channels.over != 0 && std::ranges::any_of(channels.bounds, cuts);
  }

  // The buffer is a matrix, since the verifier needs each of a product's tiles to be a box of it.
  static Operand NewWeights(const Piece& piece, DType dtype) {
    const Shape shape = ChannelsLast(piece.output_box(0).shape);
    return piece.plan().Reshape(
        piece.Temporary(dtype, {shape[0], ElementCount(std::span(shape).subspan(1))}), shape);
  }

  void LowerRegion(Piece& piece, const Region& region, const Shape& whole_weights,
                   const Lowering& node) const {
    PlanBuilder& plan = piece.plan();
    const Pieces& result = *node.outputs[0];
    const int rank = Count(whole_weights);
    Stencil stencil{.window = region.window,
                    .x = region.image,
                    .dtype = result.distribution.StorageOf(result.dtype)};
    const int64_t outputs = whole_weights[0] / options_.groups;
    if (IsDepthwise(whole_weights)) stencil.depthwise = TapFold::kSum;
    if (SuitsWinograd(region.window, whole_weights)) {
      const Shape first = piece.output_box(0).begin;
      stencil.winograd = {first[2] % 2, first[3] % 2};
    }
    const Operand w = computes_ == Computes::kWeights ? NewWeights(piece, stencil.dtype)
                                                      : ChannelsLast(piece.input(1));
    const int64_t rows = w.shape()[0];
    stencil.w = options_.groups == 1 ? Grouped(w, 1, rows)
                : outputs == 0       ? Grouped(w, options_.groups, 0)
                                     : Grouped(w, rows / outputs, outputs);
    if (computes_ == Computes::kWeights) {
      EmitWeightGradient(plan, stencil, ChannelsLast(piece.input(1)), piece.relay());
      return piece.SetOutput(ChannelsFirst(w, rank));
    }
    piece.SetOutput(ChannelsFirst(
        computes_ == Computes::kImage ? EmitBackwards(plan, stencil) : EmitForwards(plan, stencil),
        rank));
  }

  Computes computes_;
  ConvOptions options_;
};

}  // namespace
}  // namespace sliding

void RegisterConv(Builtins& builtins) {
  builtins.operators.Add(sliding::Convolution(sliding::Computes::kFeatures));
  builtins.operators.Add(sliding::Convolution(sliding::Computes::kImage));
  sliding::RegisterPools(builtins);
}

}  // namespace internal

Var conv(Arg x, Arg w, ConvOptions options) {
  using internal::sliding::Computes;
  return Apply(internal::sliding::Convolution(Computes::kFeatures, std::move(options)), {x, w});
}

Var conv_transpose(Arg x, Arg w, ConvOptions options) {
  using internal::sliding::Computes;
  return Apply(internal::sliding::Convolution(Computes::kImage, std::move(options)), {x, w});
}

}  // namespace plait
