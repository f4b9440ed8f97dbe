// Finds the linear layer behind some logits. A slice of the logits moves to the layer's inputs. A
// reshape of their rows moves to the labels, so x keeps its split.
#include <optional>

#include "plait/ops/cross_entropy/linear.h"
#include "plait/ops/elementwise/patterns.h"
#include "plait/ops/shape/shape.h"
#include "plait/runtime/kernel/sum_order.h"

namespace plait::internal {
namespace {

using MaybeLayer = std::optional<LinearLayer>;

MaybeLayer MatchLayer(const Match& logits, int steps);

Var ShapedAs(Var x, const Shape& shape) {
  return TypeOf(x).shape == shape ? x : reshape(x, {shape.begin(), shape.end()});
}

MaybeLayer MatchProduct(const Match& y) {
  if (!IsFloat(y.dtype()) || y[1].rank() != 2 || AttributeOf<bool>(*y.op(), "transpose_a")) {
    return std::nullopt;
  }
  return LinearLayer{.x = y[0].var(),
                     .weight = y[1].var(),
                     .options = {AttributeOf<bool>(*y.op(), "transpose_b"), y.dtype()}};
}

MaybeLayer MatchBiased(const Match& y, int steps) {
  const int64_t classes = y.shape().back();
  return EitherOrder(y, Function::kAdd, [&](const Match& product, const Match& bias) -> MaybeLayer {
    const bool is_row =
        bias.rank() > 0 && bias.shape().back() == classes && ElementCount(bias.shape()) == classes;
    MaybeLayer layer =
        is_row && product.shape() == y.shape() ? MatchLayer(product, steps) : MaybeLayer();
    if (!layer || layer->bias) return std::nullopt;
    layer->bias = ShapedAs(bias.var(), {classes});
    if (y.dtype() == DType::kF32) layer->options.dtype = DType::kF32;
    return layer;
  });
}

// A language model drops its last position, and a padded vocabulary its last classes.
LinearLayer Sliced(LinearLayer layer, const Match& y) {
  if (*ResolveAxis(AttributeOf<int64_t>(*y.op(), "axis"), y.rank()) < y.rank() - 1) {
    Shape shape = y[0].shape();
    shape.back() = TypeOf(layer.x).shape.back();
    layer.x = y.With({ShapedAs(layer.x, shape)});
    return layer;
  }
  SliceOptions classes{.start = AttributeOf<Dim>(*y.op(), "start"),
                       .stop = AttributeOf<std::optional<Dim>>(*y.op(), "stop")};
  if (layer.bias) layer.bias = slice(layer.bias, classes);
  classes.axis = layer.options.class_axis();
  layer.weight = slice(layer.weight, classes);
  return layer;
}

// Looks back through at most `steps` nodes. Logits that something else reads are stored anyway.
MaybeLayer MatchLayer(const Match& logits, int steps) {
  if (steps == 0 || logits.rank() == 0 || !logits.read_once()) return std::nullopt;
  if (Is(logits, Kind::kMatMul)) return MatchProduct(logits);
  if (Is(logits, Function::kAdd)) return MatchBiased(logits, steps - 1);
  const bool casts = Is(logits, Kind::kCast);
  const bool slices = Is(logits, Kind::kSlice);
  if (!casts && !slices && !Is(logits, Kind::kReshape)) return std::nullopt;

  MaybeLayer layer = MatchLayer(logits[0], steps - 1);
  if (!layer) return std::nullopt;
  if (slices) return Sliced(*layer, logits);
  const bool harmless = casts ? logits.dtype() == DType::kF32 || logits.dtype() == layer->x.dtype()
                              : logits.shape().back() == logits[0].shape().back();
  return harmless ? layer : std::nullopt;
}

}  // namespace

Var FuseLinearCrossEntropy(const Match& logits, Var labels, CrossEntropyOptions options) {
  // With fewer classes, the memory saved is not worth a second product for the gradient. The number
  // of rows has no say, or a row's loss would depend on the rows beside it.
  constexpr int64_t kFewestClasses = 8192;
  static_assert(kFewestClasses > kClassLeaf);
  constexpr int kMostSteps = 12;
  if (logits.shape().back() < kFewestClasses) return {};
  const MaybeLayer layer = MatchLayer(logits, kMostSteps);
  if (!layer) return {};
  Shape rows = TypeOf(layer->x).shape;
  rows.pop_back();
  const Var loss = LinearCrossEntropy(*layer, ShapedAs(labels, rows), options);
  return options.reduction == LossReduction::kMean ? loss : ShapedAs(loss, TypeOf(labels).shape);
}

}  // namespace plait::internal
