#include "plait/tests/support/random_graph.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <map>
#include <numeric>
#include <random>

#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

class Grower {
 public:
  Grower(unsigned seed, int64_t a, int64_t b, int64_t longest, bool trains = false)
      : trains_(trains), structure_(seed), layout_(seed), graph_({{"a", a}, {"b", b}}) {
    Shape first = {Size(), Size(), Size()};
    if (longest > 0) {
      const int64_t axis = Pick(3);
      first[axis] = 1 + Pick(longest);
    }
    values_.push_back(NewInput(first));
    for (int i = 0; i < 10; ++i) {
      const Value x = values_[values_.size() - 1 - Pick(std::min<int64_t>(std::ssize(values_), 3))];
      values_.push_back(Grow(x));
    }
    const Value last = values_.back();
    const Value other = values_[Pick(std::ssize(values_))];
    const std::vector<Var> wrt = inputs_;
    if (a * b > 1 && seed % 2 == 1) graph_.Recompute({values_[seed % 5].var}, {last.var});
    graph_.Output("y", last.var);
    if (trains) {
      AddOptimisers(sum(sin(last.var)) + sum(sin(other.var)));
      return;
    }
    for (const Var& gradient :
         grad({last.var, other.var}, wrt, {NewInput(last.shape).var, NewInput(other.shape).var})) {
      graph_.Output("d" + std::to_string(graph_.outputs().size()), gradient);
    }
  }

  RandomGraph Take() && { return {std::move(graph_), std::move(feeds_)}; }

 private:
  struct Value {
    Var var;
    Shape shape;
  };

  int64_t Pick(int64_t count) { return static_cast<int64_t>(structure_() % count); }
  int64_t Size() { return Pick(60) == 0 ? 0 : 1 + Pick(6); }

  Placement Place(const Shape& shape, bool may_be_partial = false) {
    Placement placement;
    for (const MeshAxis& axis : graph_.mesh()) {
      const size_t choice = layout_() % (shape.size() + 2);
      if (choice < shape.size()) placement.axes[axis.name] = Shard{static_cast<int64_t>(choice)};
      if (choice == shape.size() && may_be_partial) placement.axes[axis.name] = Partial{};
    }
    if (placement.axes.size() == 1 && layout_() % 2 == 0) {
      auto& [name, how] = *placement.axes.begin();
      if (auto* shard = std::get_if<Shard>(&how)) {
        shard->sizes = Uneven(shape[shard->axis], graph_.mesh()[name == "a" ? 0 : 1].size);
      }
    }
    return placement;
  }

  std::vector<int64_t> Uneven(int64_t length, int64_t pieces) {
    std::vector<int64_t> sizes(pieces, length);
    for (int64_t i = 0; i + 1 < pieces; ++i) {
      sizes.back() -= sizes[i] = static_cast<int64_t>(layout_() % (sizes.back() + 1));
    }
    return sizes;
  }

  Var Feed(const Array& values, DType dtype) {
    const std::string name = "x" + std::to_string(feeds_.size());
    feeds_[name] = values.ToTensor(dtype);
    return graph_.Input(name, dtype, {values.shape.begin(), values.shape.end()},
                        Place(values.shape));
  }

  Var NewParam(const std::string& name, const Shape& shape) {
    const Tensor value = Random(shape, structure_(), -1, 1).ToTensor();
    return inputs_.emplace_back(graph_.Param(name, DType::kF32, shape, {Place(shape), "", value}));
  }

  // The params are dealt to up to three nodes.
  void AddOptimisers(Var loss) {
    NewParam("unused", {Size(), Size()});
    loss = loss + sum(stop_grad(NewParam("stopped", {Size()})));
    std::map<int64_t, std::vector<Var>> groups;
    for (const Var& param : inputs_) groups[Pick(3)].push_back(param);
    for (const auto& [group, params] : groups) {
      DescentOptions descent{.lr = 0.01};
      if (Pick(2) == 0) descent.weight_decay = 0.1;
      if (Pick(2) == 0) descent.clip_norm = 1;
      if (layout_() % 2 == 0) descent.state_placement = {{"a", Shard{0}}};
      // A large eps keeps AdamW from magnifying the rounding of a gradient that is nearly zero.
      graph_.Output("norm" + std::to_string(group),
                    Pick(2) == 0 ? adamw(loss, params, descent, {.eps = 0.1})
                                 : sgd(loss, params, descent, {Pick(2) == 0 ? 0 : 0.9}));
    }
  }

  Value NewInput(const Shape& shape) {
    if (trains_) return {NewParam("p" + std::to_string(inputs_.size()), shape), shape};
    inputs_.push_back(Feed(Random(shape, structure_(), -1, 1), DType::kF32));
    return {inputs_.back(), shape};
  }

  // Something that broadcasts to `shape`: an earlier value if one fits.
  Var Partner(Shape shape) {
    const Value earlier = values_[Pick(std::ssize(values_))];
    if (earlier.shape == shape) return earlier.var;
    shape.erase(shape.begin(), shape.begin() + Pick(std::ssize(shape) + 1));
    for (int64_t& size : shape) size = Pick(3) == 0 ? 1 : size;
    return NewInput(shape).var;
  }

  // The kinks are on an input, where no rounding can move a value across one.
  Var Gamma(int64_t length) {
    return clip(abs(min(NewInput({length, 2}).var, {{1}})), constant(graph_, 0.2),
                constant(graph_, 0.8));
  }

  Value Grow(const Value& x) {
    Shape shape = x.shape;
    if (shape.empty()) {
      const Value matrix = NewInput({Size(), Size()});
      return {x.var * matrix.var, matrix.shape};
    }
    const int64_t axis = Pick(std::ssize(shape));
    const int64_t length = shape[axis];
    const int64_t choice = Pick(28);
    switch (choice) {
      case 0:
        return {x.var + Partner(shape), shape};
      case 1:
        return {x.var * Partner(shape), shape};
      case 2:
        return {dropout(tanh(x.var), {.rate = 0.25}), shape};
      case 3:
        return {softmax(x.var, {.causal = shape.size() > 1 ? Causal::kBottomRight : Causal::kNone}),
                shape};
      case 4:
        return {rms_norm(x.var, Gamma(shape.back()), {.eps = 0.5}), shape};
      case 5:
        return {redistribute(x.var, Place(shape, /*may_be_partial=*/true)), shape};
      case 6: {
        const auto device =
            static_cast<int64_t>(layout_() % (graph_.mesh()[0].size * graph_.mesh()[1].size));
        const Var replicated = redistribute(Partner(shape), {});
        return {redistribute(sin(copy(x.var, device)) * replicated, Place(shape)), shape};
      }
      case 7: {
        const int64_t depth = std::exchange(shape.back(), Size());
        return {matmul(x.var, NewInput({shape.back(), depth}).var, {.transpose_b = true}), shape};
      }
      case 8:
        shape.erase(shape.begin() + axis);
        return {sum(x.var, {{axis}}), shape};
      case 9:
        shape[axis] = 1;
        return {length == 0 ? sum(x.var, {{axis}, true}) : mean(x.var, {{axis}, true}), shape};
      case 10:
        return SwapWithLast(x, axis);
      case 11:
        shape = Refactor(ElementCount(shape));
        return {reshape(x.var, {shape.begin(), shape.end()}), shape};
      case 12:
        shape[axis] -= length / 3;
        return {slice(x.var, {axis, length / 3}), shape};
      case 13:
        shape[axis] *= 2;
        return {concat({x.var, -x.var}, axis), shape};
      case 14: {
        shape[axis] = length == 0 ? 0 : Size();
        const auto bound = static_cast<double>(length);
        return {gather(x.var, Feed(Random({shape[axis]}, structure_(), -bound, bound), DType::kI32),
                       {axis}),
                shape};
      }
      default:
        return AddLayer(choice, x, axis);
    }
  }

  Value AddLayer(int64_t choice, const Value& x, int64_t axis) {
    const Shape& shape = x.shape;
    switch (choice) {
      case 15:
        return Attend(x);
      case 16:
        return MultiplyQuantized(x);
      case 17:
        return Append(x, axis);
      case 18:
        return Rotate(x);
      case 19:
        return Convolve(x);
      case 20:
        return Pool(x);
      case 21:
        return {cumsum(x.var, {axis, Pick(2) == 0}), shape};
      case 22:
        return Scatter(x, axis);
      case 23:
        return Repeat(x);
      case 24:
        return {layer_norm(x.var, Gamma(shape.back()), NewInput({shape.back()}).var, {0.5}), shape};
      case 25:
        return Classify(x);
      case 26:
        return WithItsShape(sum(x.var * 0.2, {SomeAxes(shape), Pick(2) == 0}));
      default:
        return Contrast(x);
    }
  }

  std::vector<int64_t> SomeAxes(const Shape& shape) {
    std::vector<int64_t> axes(shape.size());
    std::iota(axes.begin(), axes.end(), 0);
    std::erase_if(axes, [&](int64_t /*axis*/) { return Pick(3) == 0; });
    return axes;
  }

  Value Classify(const Value& x) {
    if (x.shape.back() == 0) return x;
    const Shape rows(x.shape.begin(), x.shape.end() - 1);
    const auto classes = static_cast<double>(x.shape.back());
    const Var labels = Feed(Random(rows, structure_(), 0, classes - 0.01), DType::kI32);
    return WithItsShape(cross_entropy(x.var, labels, {static_cast<LossReduction>(Pick(2))}));
  }

  // The work of some operators grows as the square of an axis.
  static bool IsTooLong(int64_t length) { return length > 1500; }

  // The order comes from an input, where no rounding can change it.
  Value Scatter(const Value& rows, int64_t axis) {
    Shape shape = rows.shape;
    const int64_t count = shape[axis];
    shape[axis] += Pick(3);
    const Var order = argsort(NewInput({shape[axis]}).var, {Pick(2) == 0, count});
    const Var ids = Pick(2) == 0 ? div_trunc(order, 2) : fmod(order, 3);
    const auto reduction = static_cast<ScatterReduction>(Pick(3));
    return {scatter(NewInput(shape).var, ids, tanh(rows.var), {axis, reduction}), shape};
  }

  Value Repeat(const Value& x) {
    const std::string index = "turn" + std::to_string(values_.size());
    const Var before = carried(graph_, index, {x.shape.begin(), x.shape.end()});
    const Var next = sin(before * Partner(x.shape) + cast(size(graph_, index), DType::kF32));
    return {loop({x.var}, {next}, {Pick(4), index})[0], x.shape};
  }

  static Value SwapWithLast(const Value& x, int64_t axis) {
    Shape shape = x.shape;
    std::vector<int64_t> perm(shape.size());
    std::iota(perm.begin(), perm.end(), 0);
    std::swap(perm[axis], perm.back());
    std::swap(shape[axis], shape.back());
    return {transpose(x.var, perm), shape};
  }

  Value Contrast(const Value& x) {
    const Shape& shape = x.shape;
    if (IsTooLong(shape[0])) return x;
    const Value text = NewInput({shape[0], ElementCount(std::span(shape).subspan(1))});
    const Var image = reshape(x.var, {text.shape[0], text.shape[1]});
    return {clip_loss(image, text.var, NewInput({}).var, {LossReduction::kNone}), {shape[0]}};
  }

  Value Rotate(const Value& x) {
    Shape shape = x.shape;
    shape.back() *= 2;
    const Var halves = concat({x.var, sin(x.var)}, -1);
    const Var cosines = NewInput(shape).var;
    return {rotary(halves, cosines, NewInput({shape.back()}).var), shape};
  }

  static Value AsImage(const Value& x) {
    Shape shape = x.shape;
    shape.insert(shape.begin(), std::max<int64_t>(3 - std::ssize(shape), 0), 1);
    if (shape.size() > 5) shape = {1, 1, ElementCount(shape)};
    return {reshape(x.var, {shape.begin(), shape.end()}), shape};
  }

  static Value WithItsShape(Var var) {
    Value value{var};
    for (const Dim& dim : var.shape()) value.shape.push_back(dim.size);
    return value;
  }

  Value Convolve(const Value& given) {
    const Value x = AsImage(given);
    const bool transposed = Pick(3) == 0 && ElementCount(x.shape) > 0 && x.shape.size() < 5;
    ConvOptions options{.groups = Pick(2) == 0 ? 1 : std::gcd(x.shape[1], 1 + Pick(6))};
    Shape w = {options.groups * (1 + Pick(2)), x.shape[1] / options.groups};
    if (transposed) w = {x.shape[1], 1 + Pick(2)};
    for (const int64_t size : std::span(x.shape).subspan(2)) {
      options.strides.push_back(1 + Pick(3));
      const int64_t reach =
          (w.emplace_back(1 + Pick(3)) - 1) * options.dilations.emplace_back(1 + Pick(2));
      options.padding.emplace_back(transposed ? Pick(reach / 2 + 1)
                                              : std::max((reach + 2 - size) / 2, Pick(2)));
    }
    return WithItsShape(
        (transposed ? conv_transpose : conv)(x.var, NewInput(w).var * 0.5, options));
  }

  // The maximum is of an input, where no rounding can change which element is the largest.
  Value Pool(const Value& given) {
    Value x = AsImage(given);
    if (ElementCount(x.shape) == 0) return x;
    PoolOptions options{.ceil_mode = Pick(2) == 0, .count_include_pad = Pick(2) == 0};
    for (size_t axis = 2; axis < x.shape.size(); ++axis) {
      options.padding.emplace_back(options.kernel.emplace_back(1 + Pick(3)) / 2);
      options.strides.push_back(1 + Pick(3));
    }
    return WithItsShape(avg_pool(x.var, options) * max_pool(NewInput(x.shape).var, options));
  }

  Value Append(const Value& rows, int64_t axis) {
    Shape shape = rows.shape;
    const int64_t spare = Pick(4);
    shape[axis] += spare;
    const Var length = Feed({{}, {static_cast<double>(Pick(spare + 1))}}, DType::kI32);
    return {append(NewInput(shape).var, rows.var, length, {axis}), shape};
  }

  // The queries are x. The keys and values are x too, or new inputs with fewer heads.
  Value Attend(const Value& x) {
    Shape shape = x.shape;
    shape.insert(shape.begin(), std::max<int64_t>(4 - std::ssize(shape), 0), 1);
    shape = {ElementCount(std::span(shape).first(shape.size() - 3)), shape.end()[-3],
             shape.end()[-2], shape.back()};
    if (IsTooLong(shape[2])) return x;
    const Var q = reshape(x.var, {shape.begin(), shape.end()});
    Value k = {q, shape};
    if (Pick(3) > 0) k = NewInput({shape[0], std::gcd(shape[1], 1 + Pick(6)), Size(), shape[3]});
    const AttentionOptions options{
        .causal = std::array{Causal::kNone, Causal::kTopLeft, Causal::kBottomRight}[Pick(3)]};
    const Var v = sin(k.var);
    if (Pick(3) == 0) return {attention(q, k.var, v, options), shape};
    Shape masked = {shape[0], shape[1], shape[2], k.shape[2]};
    for (int64_t& size : masked) size = Pick(2) == 0 ? 1 : size;
    const Var mask = Pick(2) == 0 ? NewInput(masked).var
                                  : Feed(Random(masked, structure_(), 0, 1.6), DType::kU8);
    return {attention(q, k.var, v, mask, options), shape};
  }

  // The matrix is padded to tiles. x is not rounded, since a mesh could tip that either way.
  Value MultiplyQuantized(Value x) {
    const int64_t bits = Pick(2) == 0 ? 4 : 8;
    const Shape table = {1, 1 + Pick(2), 16};
    const Quantized<Var> w{
        Feed(Random({1, 1, bits, 16, 4}, structure_(), 0, 256), DType::kU8),
        NewInput(table).var / (1 << bits),
        Feed(Random(Pick(2) == 0 ? table : Shape(), structure_(), 0, 16), DType::kU8),
        {1 + Pick(6), 1 + Pick(32)}};
    x.var = matmul(x.var, NewInput({x.shape.back(), w.shape[1]}).var);
    x.shape.back() = w.shape[0];
    return {quantized_matmul(x.var, w), x.shape};
  }

  Shape Refactor(int64_t count) {
    Shape shape;
    for (int64_t factors = Pick(4); factors > 0; --factors) {
      const int64_t size = 1 + Pick(6);
      if (count % size == 0) count /= shape.emplace_back(size);
    }
    shape.insert(shape.begin() + Pick(std::ssize(shape) + 1), count);
    return shape;
  }

  bool trains_;
  std::mt19937 structure_;
  std::mt19937 layout_;
  Graph graph_;
  TensorMap feeds_;
  std::vector<Var> inputs_;
  std::vector<Value> values_;
};

}  // namespace

RandomGraph RandomGraph::On(int64_t a, int64_t b, unsigned seed, int64_t longest) {
  return Grower(seed, a, b, longest).Take();
}

RandomGraph RandomGraph::Training(int64_t a, int64_t b, unsigned seed, int64_t longest) {
  return Grower(seed, a, b, longest, /*trains=*/true).Take();
}

unsigned RandomGraphCount(double share) {
  const char* asked = std::getenv("PLAIT_RANDOM_GRAPHS");  // NOLINT(concurrency-mt-unsafe)
  return static_cast<unsigned>(std::ceil(share * (asked == nullptr ? 1000 : std::stod(asked))));
}

}  // namespace plait::test
