#include "plait/ops/conv/pool.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "plait/graph/ir/operator.h"
#include "plait/ops/cast/cast.h"
#include "plait/ops/conv/conv.h"
#include "plait/ops/conv/emit.h"
#include "plait/ops/conv/geometry.h"
#include "plait/ops/conv/halo.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/elementwise/kernels.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/source/source.h"

namespace plait {
namespace internal::sliding {
namespace {

// Returns how many of an output's taps are from `begin` up to `end`.
int64_t TapsBetween(const WindowAxis& a, int64_t output, int64_t begin, int64_t end) {
  const auto before = [&](int64_t bound) {
    return std::min(CeilDiv(std::max<int64_t>(bound - a.At(output, 0), 0), a.dilation), a.taps);
  };
  return before(end) - before(begin);
}

// Each pool is a depthwise fold of its window. An average weighs every tap with 1, and the others
// take the taps' numbers as their weights. kRoute is the gradient of a maximum.
class Pool final : public Cloneable<Pool> {
 public:
  explicit Pool(TapFold fold, PoolOptions options = {})
      : fold_(fold), options_(std::move(options)) {}

  OperatorInfo info() const override {
    if (fold_ == TapFold::kSum) return {"avg_pool", "x", "The mean of each window of an image."};
    if (fold_ == TapFold::kMax) return {"max_pool", "x", "The largest in each window of an image."};
    if (fold_ == TapFold::kRoute) {
      return {.name = "max_pool_grad", .inputs = "dy, taps, x", .unread_inputs = {2, 3}};
    }
    return {.name = "argmax_pool",
            .inputs = "x",
            .summary = "The place in its window of each element that max_pool picks, as f32.",
            .stops_gradient = true};
  }
  Attributes attributes() override {
    Attributes all = {{"kernel", &options_.kernel, Attribute::kRequired},
                      {"strides", &options_.strides},
                      {"padding", &options_.padding},
                      {"dilations", &options_.dilations},
                      {"ceil_mode", &options_.ceil_mode}};
    if (fold_ == TapFold::kSum) all.push_back({"count_include_pad", &options_.count_include_pad});
    return all;
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    constexpr int64_t kMostTaps = 1 << 24;  // An f32 can number this many.
    if (fold_ == TapFold::kRoute) return Types{in[2]};
    ABSL_RETURN_IF_ERROR(
        (Geometry{options_.strides, options_.padding, options_.dilations}).Check(in[0]));
    const DimExprs taps(options_.kernel.begin(), options_.kernel.end());
    if (Count(taps) != in[0].rank() - 2) {
      return BadInput("kernel has ", taps.size(), " entries, but x has ", in[0].rank() - 2,
                      " spatial axes");
    }
    if (ElementCount(taps).number().value_or(kMostTaps + 1) > kMostTaps) {
      return BadInput("the kernel ", ToString(taps), " has more than ", kMostTaps, " elements");
    }
    ABSL_ASSIGN_OR_RETURN(const DimExprs shape,
                          geometry().Slide(in, in[0].shape, taps, options_.ceil_mode));
    return Types{{fold_ == TapFold::kArgMax ? DType::kF32 : in[0].dtype, shape}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const int rank = node.in[0].rank();
    const Labels source = SourceLabels(0, 1, rank);
    const Labels result = OuterLabels(0, 1, rank);
    ABSL_ASSIGN_OR_RETURN(ShardingChoice choice,
                          node.Follow({.inputs = {source, source, result},
                                       .outputs = {result},
                                       .coupled = Consecutive(rank - 2, kFirstSpatial)}));
    FollowWindows(WindowOf(node.in[0].shape, node.out[0].shape), direction(), choice.inputs[0],
                  choice.outputs[0]);
    return choice;
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Var x = node.inputs[0];
    if (fold_ == TapFold::kMax) {
      return Gradients{
          Apply(Pool(TapFold::kRoute, options_), {node.grads[0], argmax_pool(x, options_), x})};
    }
    if (fold_ != TapFold::kSum) return Operator::Gradient(node);
    const Shape shape = TypeOf(x).shape;
    const Window window = WindowOf(shape, TypeOf(node.outputs[0]).shape);
    const Var share = cast(node.grads[0], DType::kF32) /
                      ConstantBeside(x, Divisors(window, Count(shape) - 2), DType::kF32, {});
    std::vector<Dim> filters = {shape[1], std::min<int64_t>(shape[1], 1)};
    filters.insert(filters.end(), options_.kernel.begin(), options_.kernel.end());
    const ConvOptions spread{geometry().strides, ExactPadding(window, Count(shape) - 2),
                             options_.dilations, std::max<int64_t>(shape[1], 1)};
    return Gradients{
        cast(conv_transpose(share, expand(ScalarLike(share, 1), filters), spread), x.dtype())};
  }

  double MultiplyAdds(std::span<const Shape> in, const Shape& out) const override {
    const Shape taps(options_.kernel.begin(), options_.kernel.end());
    return StepsFor(fold_ == TapFold::kRoute ? in[0] : out, ElementCount(taps));
  }

  void Lower(Lowering& node) const override {
    PlanBuilder& plan = node.plan;
    const Pieces& result = *node.outputs[0];
    const Window window =
        WindowOf(node.inputs[0]->distribution.shape(), result.distribution.shape());
    std::array<std::vector<Region>, 2> regions;
    for (int input = 0; input < (fold_ == TapFold::kRoute ? 2 : 1); ++input) {
      regions[input] = FetchRegions(node, input, window, direction(), result.distribution);
    }
    const Tensor weights = WeightsOf(window);
    const Tensor divisors = fold_ == TapFold::kSum ? Divisors(window, kSpatial) : Tensor();
    for (int i = 0; Piece& piece : node.pieces()) {
      const Box box = piece.output_box(0);
      const Operand w =
          plan.Constant(piece.position(), weights)
              .Broadcast({box.shape[1], 1, window[0].taps, window[1].taps, window[2].taps, 1});
      const Stencil stencil{.window = regions[0][i].window,
                            .depthwise = fold_,
                            .x = regions[0][i].image,
                            .w = w,
                            .chosen = regions[1].empty() ? Operand() : regions[1][i].image,
                            .dtype = fold_ == TapFold::kSum ? DType::kF32 : result.dtype};
      Operand y =
          fold_ == TapFold::kRoute ? EmitBackwards(plan, stencil) : EmitForwards(plan, stencil);
      if (fold_ == TapFold::kSum) y = Divided(piece, y, divisors, result.dtype);
      piece.SetOutput(ChannelsFirst(y, Count(box.shape)));
      ++i;
    }
  }

 private:
  Geometry geometry() const {
    return {options_.strides.empty() ? options_.kernel : options_.strides, options_.padding,
            options_.dilations};
  }
  Direction direction() const {
    return fold_ == TapFold::kRoute ? Direction::kBackwards : Direction::kForwards;
  }
  Window WindowOf(const Shape& first_input, const Shape& result) const {
    return fold_ == TapFold::kRoute ? geometry().Between(result, options_.kernel, first_input)
                                    : geometry().Between(first_input, options_.kernel, result);
  }

  Tensor WeightsOf(const Window& window) const {
    if (fold_ == TapFold::kSum) return *Tensor::Of<float>({}, {1});
    std::vector<float> numbers(window.taps());
    std::iota(numbers.begin(), numbers.end(), 0.0F);
    return *Tensor::Of({window[0].taps, window[1].taps, window[2].taps, 1}, std::move(numbers));
  }

  // Returns how many elements each window of the last `count` axes averages. An axis along which
  // that does not vary has a size of 1.
  Tensor Divisors(const Window& window, int count) const {
    const int given = Count(options_.kernel);
    Shape shape;
    std::vector<float> products = {1};
    for (int axis = kSpatial - count; axis < kSpatial; ++axis) {
      const WindowAxis& a = window[axis];
      const int own = axis - kSpatial + given;
      const bool padded = options_.count_include_pad && own >= 0;
      const int64_t end = a.in + (padded ? geometry().after(own, given).number().value_or(0) : 0);
      Shape counts(a.out);
      for (int64_t i = 0; i < a.out; ++i) {
        counts[i] = std::max<int64_t>(TapsBetween(a, i, padded ? a.offset : 0, end), 1);
      }
      if (std::ranges::count(counts, counts[0]) == a.out) counts.resize(1);
      shape.push_back(std::ssize(counts));
      for (const float outer : std::exchange(products, {})) {
        for (const int64_t inner : counts) products.push_back(outer * static_cast<float>(inner));
      }
    }
    return *Tensor::Of(shape, std::move(products));
  }

  static Operand Divided(const Piece& piece, const Operand& sums, const Tensor& divisors,
                         DType dtype) {
    Operand by = piece.plan().Constant(piece.position(), divisors);
    by.layout.shape.push_back(1);
    by.layout.strides.push_back(0);
    const Box box = piece.output_box(0);
    by = by.Broadcast(ChannelsLast(piece.whole_output(0)))
             .Slice({ChannelsLast(box.begin, 0), ChannelsLast(box.shape)});
    const Operand means = piece.Temporary(DType::kF32, sums.shape());
    piece.plan().Launch(ElementwiseKernel{Function::kDiv}, {sums, by}, {means});
    return piece.plan().As(dtype, means);
  }

  TapFold fold_;
  PoolOptions options_;
};

}  // namespace

void RegisterPools(Builtins& builtins) {
  for (const TapFold fold : {TapFold::kSum, TapFold::kMax, TapFold::kArgMax}) {
    builtins.operators.Add(Pool(fold));
  }
}

}  // namespace internal::sliding

Var argmax_pool(Arg x, PoolOptions options) {
  return Apply(internal::sliding::Pool(internal::sliding::TapFold::kArgMax, std::move(options)),
               {x});
}

Var max_pool(Arg x, PoolOptions options) {
  return Apply(internal::sliding::Pool(internal::sliding::TapFold::kMax, std::move(options)), {x});
}

Var avg_pool(Arg x, PoolOptions options) {
  return Apply(internal::sliding::Pool(internal::sliding::TapFold::kSum, std::move(options)), {x});
}

}  // namespace plait
