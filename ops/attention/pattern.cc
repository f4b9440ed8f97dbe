// Recognises attention that a graph spells out with products and a softmax.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <optional>

#include "plait/ops/attention/operators.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/elementwise/patterns.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/source/source.h"
#include "plait/ops/statistics/statistics.h"

namespace plait::internal {
namespace {

bool IsFloatCast(const Match& x) { return Is(x, Kind::kCast) && IsFloat(x[0].dtype()); }

Var CastIfNeeded(Var x, DType dtype) { return x.dtype() == dtype ? x : cast(x, dtype); }

Var Unrepeated(Match x) {
  while (Is(x, Kind::kBroadcast)) x = x[0];
  return x.var();
}

// Returns what x is a transpose of, if that swaps just the last two of four axes.
std::optional<Match> Unswapped(const Match& x) {
  const bool swaps =
      Is(x, Kind::kTranspose) && AttributeOf<Shape>(*x.op(), "perm") == Shape{0, 1, 3, 2};
  return swaps ? std::optional(x[0]) : std::nullopt;
}

// Matches [B, G, L, D] that is expanded to [B, G, R, L, D] and reshaped to [B, G * R, L, D].
std::optional<Match> UnrepeatedHeads(const Match& x) {
  if (!Is(x, Kind::kReshape) || !Is(x[0], Kind::kBroadcast) || !Is(x[0][0], Kind::kReshape)) {
    return std::nullopt;
  }
  const Match heads = x[0][0][0];
  if (heads.rank() != AttentionAxis::kRank || ElementCount(x.shape()) == 0) return std::nullopt;
  const auto with_repeats = [&](int64_t count) {
    Shape shape = heads.shape();
    shape.insert(shape.begin() + AttentionAxis::kSequence, count);
    return shape;
  };
  const int64_t repeats = ElementCount(x.shape()) / ElementCount(heads.shape());
  Shape merged = heads.shape();
  merged[AttentionAxis::kHeads] *= repeats;
  const bool matches = x[0][0].shape() == with_repeats(1) &&
                       x[0].shape() == with_repeats(repeats) && x.shape() == merged;
  return matches ? std::optional(heads) : std::nullopt;
}

struct KeyHeads {
  Var k;
  Var v;
};

// Returns the distinct heads of keys and values that are both repeated for each head of a group.
std::optional<KeyHeads> GroupedHeads(const Match& keys, const Match& values) {
  const std::optional<Match> k = UnrepeatedHeads(keys);
  const std::optional<Match> v = UnrepeatedHeads(values);
  const auto leading = [](const Match& x) { return Shape{x.shape()[0], x.shape()[1]}; };
  if (!k || !v || leading(*k) != leading(*v) || leading(keys) != leading(values)) {
    return std::nullopt;
  }
  return KeyHeads{k->var(), v->var()};
}

// This is one thing that is done to the scores before their softmax.
struct Masking {
  Match mask;
  bool adds;  // Otherwise it hides the entries where it is nonzero, or zero if it is inverted.
  bool inverted = false;
  bool finite = false;  // It hides with the lowest number of its type, and not with -inf.
};

// This is a var that is the same for all of a query's scores, such as a learnt temperature. It can
// be applied to the query instead.
struct RowFactor {
  Var value;
  bool divides;
};

// Describes the way from a product to the input of a softmax.
struct ScorePath {
  // Takes one step towards the product, and returns whether there was one.
  bool Step() {
    const Scaled scaled = Unscale(scores);
    if (scaled.x != scores) {
      scale *= scaled.scale;
      scores = scaled.x;
      return true;
    }
    through_f16 = through_f16 || scores.dtype() == DType::kF16;
    if (IsFloatCast(scores)) return Take(0);
    if (factor) return false;
    if (Is(scores, Function::kMul) || Is(scores, Function::kDiv)) {
      const int side = Is(scores, Function::kMul) ? SideOfScores(scores) : 0;
      factor = {scores[1 - side].var(), /*divides=*/Is(scores, Function::kDiv)};
      return (scores[1 - side].rank() == 0 || scores[1 - side].shape().back() == 1) && Take(side);
    }
    // A later factor would apply to a mask too.
    if (scale != 1 || masks.size() == kMostMasks) return false;
    if (Is(scores, Function::kAdd)) {
      const int side = SideOfScores(scores);
      masks.push_back({scores[1 - side], /*adds=*/true});
      return Take(side);
    }
    if (!Is(scores, Function::kWhere)) return false;
    const int filled = NumberOf(scores[1], scores.rank()) ? 1 : 2;
    const double fill = NumberOf(scores[filled], scores.rank()).value_or(0);
    // A fill hides only if no score can be below it. The lowest f32 is within 1% of that of bf16.
    constexpr double kLowestF16 = -65504;
    constexpr double kLowestBF16 = -0x1.FEp127;
    if (!(fill <= (scores.dtype() == DType::kF16 ? kLowestF16 : kLowestBF16))) return false;
    const bool finite = through_f16 ? fill == kLowestF16 : std::isfinite(fill);
    masks.push_back({scores[0], /*adds=*/false, /*inverted=*/filled == 2, finite});
    return Take(3 - filled);
  }

  bool Take(int input) {
    if (scores[input].shape() != scores.shape()) return false;
    scores = scores[input];
    return true;
  }

  static constexpr size_t kMostMasks = 4;

  Match scores;
  double scale;
  std::vector<Masking> masks;
  std::optional<RowFactor> factor;
  bool through_f16 = false;
};

// Returns one mask that does the work of all, or null if there are none.
Var MergeMasks(const std::vector<Masking>& masks) {
  Var hidden;
  Var bias;
  for (const Masking& masking : masks) {
    Var mask = Unrepeated(masking.mask);
    if (masking.adds) {
      bias = bias ? CastIfNeeded(bias, DType::kF32) + CastIfNeeded(mask, DType::kF32) : mask;
    } else {
      mask = masking.inverted ? logical_not(mask) : CastIfNeeded(mask, DType::kBool);
      hidden = hidden ? maximum(hidden, mask) : mask;
    }
  }
  if (!hidden || !bias) return hidden ? hidden : bias;
  return where(hidden, ScalarLike(bias, -std::numeric_limits<double>::infinity()), bias);
}

// Returns an input of a product, with its last two axes swapped or not.
Var Oriented(Var x, bool swapped) {
  if (!swapped) return x;
  std::vector<int64_t> order(TypeOf(x).shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order.end()[-2], order.back());
  return transpose(x, order);
}

// Sorts the leading axes of the tensors, of which there may be any number, into a batch and heads.
class LeadingAxes {
 public:
  LeadingAxes(const Shape& result, Var k, Var v)
      : rank_(std::max<int>(Count(result), AttentionAxis::kRank)), all_(Padded(result)) {
    all_.resize(rank_ - 2);
    const auto is_shared = [&](Var x) { return Padded(TypeOf(x).shape)[rank_ - 3] == 1; };
    grouped_ = is_shared(k) && is_shared(v);
    // Grouped heads are often spelled as [B, G, H / G, L, D].
    first_head_ = rank_ - (grouped_ && rank_ > AttentionAxis::kRank ? 4 : 3);
  }

  Var OfQueries(Var q) const { return Merged(q, all_); }

  Var OfKeys(Var x) const {
    Shape leading = all_;
    if (grouped_) leading.back() = 1;
    return Merged(x, leading);
  }

  // A mask stays unrepeated along the batch, or along the heads, if it can.
  Var OfMask(Var mask) const {
    if (!mask || rank_ == AttentionAxis::kRank) return mask;
    const Shape own = Padded(TypeOf(mask).shape);
    Shape leading = all_;
    for (const auto& [begin, end] : {std::pair{0, first_head_}, {first_head_, rank_ - 2}}) {
      if (ElementCount(std::span(own).subspan(begin, end - begin)) > 1) continue;
      std::fill(leading.begin() + begin, leading.begin() + end, 1);
    }
    return Merged(mask, leading);
  }

 private:
  Shape Padded(Shape shape) const {
    shape.insert(shape.begin(), rank_ - shape.size(), 1);
    return shape;
  }

  Var Merged(Var x, const Shape& leading) const {
    const Shape own = Padded(TypeOf(x).shape);
    Shape full = leading;
    full.insert(full.end(), own.end() - 2, own.end());
    if (full != own) x = expand(x, {full.begin(), full.end()});
    if (rank_ == AttentionAxis::kRank && Count(TypeOf(x).shape) == rank_) return x;
    return reshape(
        x, {ElementCount(std::span(leading).first(first_head_)),
            ElementCount(std::span(leading).subspan(first_head_)), own.end()[-2], own.back()});
  }

  int rank_;
  Shape all_;
  bool grouped_;
  int first_head_;
};

Var ApplyAtAnyRank(const AttentionForm& form, const Shape& result, Var q, Var k, Var v, Var mask) {
  const LeadingAxes axes(result, k, v);
  const Var y =
      ApplyAttention(form, axes.OfQueries(q), axes.OfKeys(k), axes.OfKeys(v), axes.OfMask(mask));
  return result.size() == AttentionAxis::kRank ? y : reshape(y, {result.begin(), result.end()});
}

// If the whole batch shares its keys and values, its queries can be one sequence. Otherwise each
// item would get a gradient of the keys to itself.
Var ApplyToBatch(const AttentionForm& form, const Shape& result, Var q, Var k, Var v, Var mask) {
  const auto is_shared = [](Var x) {
    return TypeOf(x).shape.size() < AttentionAxis::kRank || TypeOf(x).shape[0] == 1;
  };
  if (result.size() != AttentionAxis::kRank || result[0] == 1 || !is_shared(k) || !is_shared(v) ||
      mask || form.causal != Causal::kNone) {
    return ApplyAtAnyRank(form, result, q, k, v, mask);
  }
  const Shape own = TypeOf(q).shape;
  const Shape joined = {1, result[1], result[0] * result[2], result[3]};
  q = reshape(transpose(q, {1, 0, 2, 3}), {1, own[1], joined[2], own[3]});
  const Var y = ApplyAtAnyRank(form, joined, q, k, v, mask);
  return transpose(reshape(y, {result[1], result[0], result[2], result[3]}), {1, 0, 2, 3});
}

bool IsMatrixProduct(const Match& x) {
  return Is(x, Kind::kMatMul) && x[0].rank() > 1 && x[1].rank() > 1;
}

bool Transposes(const Match& product, std::string_view attribute) {
  return AttributeOf<bool>(*product.op(), attribute);
}

// `y` is the product of the weights and the values, and `keys` is the second factor of `dots`.
std::optional<KeyHeads> GroupedHeadsOf(const Match& y, const Match& dots, Var keys) {
  std::optional<Match> k = keys.id() == dots[1].var().id() ? dots[1] : Unscale(dots[1]).x;
  if (!Transposes(dots, "transpose_b")) k = Unswapped(*k);
  const auto has_all_heads = [&](const Match& x) {
    return x.rank() == y.rank() &&
           std::equal(x.shape().begin(), x.shape().end() - 2, y.shape().begin());
  };
  if (!k || Transposes(y, "transpose_b") || !has_all_heads(dots[0]) || !has_all_heads(*k)) {
    return std::nullopt;
  }
  return GroupedHeads(*k, y[1]);
}

}  // namespace

Var FuseAttention(const Match& y) {
  if (!IsMatrixProduct(y) || Transposes(y, "transpose_a")) return {};
  const Match weights = IsFloatCast(y[0]) ? y[0][0] : y[0];
  const std::optional<SoftmaxForm> form = FormOfSoftmax(weights);
  if (!form || !IsFloat(y.dtype()) || ElementCount(weights.shape()) == 0) return {};
  if (!weights.read_once() || !y[0].read_once()) return {};  // The weights are stored anyway.

  ScorePath path{weights[0], form->scale};
  if (weights.node().inputs.size() > 1) {
    path.masks.push_back({weights[1], /*adds=*/IsFloat(weights[1].dtype())});
  }
  while (path.Step()) continue;
  const Match& dots = path.scores;
  if (!IsMatrixProduct(dots)) return {};
  // Wider heads than this are ordinary layers, for which a product's tiles are faster.
  constexpr int64_t kMostFeatures = 512;
  const int64_t features = dots[0].shape().end()[Transposes(dots, "transpose_a") ? -2 : -1];
  if (std::max(features, y.shape().back()) > kMostFeatures) return {};
  const bool fills = std::ranges::any_of(path.masks, &Masking::finite);
  if (fills && (path.masks.size() > 1 || form->causal != Causal::kNone)) return {};

  const Shape result = TypeOf(y.var()).shape;
  const ScaledFactors factors = UnscaleFactors(dots);
  const bool one_type = dots[0].dtype() == y.dtype() && y[1].dtype() == y.dtype();
  // In a half type, a factor could make the queries overflow where the scores do not.
  const DType dtype = one_type && !path.factor ? y.dtype() : DType::kF32;
  Var q = CastIfNeeded(Oriented(factors.a, Transposes(dots, "transpose_a")), dtype);
  const Var k = CastIfNeeded(Oriented(factors.b, !Transposes(dots, "transpose_b")), dtype);
  const Var v = CastIfNeeded(Oriented(y[1].var(), Transposes(y, "transpose_b")), dtype);
  if (path.factor) {
    const Var factor = CastIfNeeded(path.factor->value, dtype);
    q = path.factor->divides ? q / factor : q * factor;
  }
  const Var mask = MergeMasks(path.masks);
  const AttentionForm fused{
      {path.scale * factors.scale, form->causal}, form->empty_is_nan, form->clears_nan};
  const std::optional<KeyHeads> grouped = GroupedHeadsOf(y, dots, factors.b);
  Var attended = grouped ? ApplyAttention(fused, q, CastIfNeeded(grouped->k, dtype),
                                          CastIfNeeded(grouped->v, dtype), mask)
                         : ApplyToBatch(fused, result, q, k, v, mask);
  if (fills) {
    // A row that is all filled has equal scores, so it is the mean of the values.
    const Var row = TypeOf(mask).shape.empty() ? AsColumn(mask) : mask;
    const Var sees = max(logical_not(row), {.axes = {-1}, .keepdims = true});
    attended = where(sees, attended, mean(v, {.axes = {-2}, .keepdims = true}));
  }
  return CastIfNeeded(attended, y.dtype());
}

Var UnrepeatInputs(const Match& y) {
  if (!Is(y, Kind::kAttention)) return {};
  const std::vector<Var> given = y.inputs();
  std::vector<Var> inputs = given;
  const int last = Count(inputs) - 1;
  if (AttentionInput::HasMask(Count(inputs))) inputs[last] = Unrepeated(y[last]);
  if (const auto grouped = GroupedHeads(y[AttentionInput::kKeys], y[AttentionInput::kValues])) {
    inputs[AttentionInput::kKeys] = grouped->k;
    inputs[AttentionInput::kValues] = grouped->v;
  }
  return std::ranges::equal(inputs, given, {}, &Var::id, &Var::id) ? Var() : y.With(inputs);
}

}  // namespace plait::internal
