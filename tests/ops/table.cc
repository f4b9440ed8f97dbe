#include "plait/tests/ops/table.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <numbers>

namespace plait::test {
namespace {

namespace ref = reference;
using ref::Fold;
using Table = std::vector<Row>;

// A row's two halves: `x` holds the inputs, as vars of the graph `g` or as arrays.
#define BUILD(...) \
  [=]([[maybe_unused]] Graph& g, [[maybe_unused]] const Vars& x) { return __VA_ARGS__; }
#define EXPECT(...) [=]([[maybe_unused]] const ref::Arrays& x) { return __VA_ARGS__; }
// The same for each element, with `v` holding one of each input.
#define EACH(...) \
  EXPECT(ref::Map(x, [](const std::vector<double>& v) -> double { return __VA_ARGS__; }))

Input Ints(Shape shape, double low = -9, double high = 9, DType dtype = DType::kI64) {
  return {std::move(shape), low, high, dtype};
}
Input Bools(Shape shape) { return Ints(std::move(shape), 0, 1.6, DType::kBool); }
Input Singles(Shape shape) { return {.shape = std::move(shape), .dtype = DType::kF32}; }

double Sigmoid(double x) { return 1 / (1 + std::exp(-x)); }
double GeluTanh(double x) {
  return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
}

Table ElementwiseRows() {
  const Input wide{{5, 37}, -6, 6};
  const std::vector<Input> pair = {{{5, 1, 19}}, {{4, 19}}};
  const std::vector<Input> integers = {Ints({5, 1, 3}, -4, 4, DType::kI32),
                                       Ints({4, 3}, -4, 4, DType::kI32)};
  return {
      {"add", pair, BUILD(x[0] + x[1]), EACH(v[0] + v[1])},
      {"add a scalar", {{{3, 2500}}, {{}}}, BUILD(x[0] + x[1]), EACH(v[0] + v[1])},
      {"add shared among threads",
       {{{70, 1001}}, {{70, 1}}},
       BUILD(x[0] + x[1]),
       EACH(v[0] + v[1])},
      {"add nothing", {{{0, 3}}, {{3}}}, BUILD(x[0] + x[1]), EACH(v[0] + v[1])},
      {"add integers", integers, BUILD(x[0] + x[1]), EACH(v[0] + v[1])},
      {"sub", pair, BUILD(x[0] - x[1]), EACH(v[0] - v[1])},
      {"sub integers", integers, BUILD(x[0] - x[1]), EACH(v[0] - v[1])},
      {"mul", pair, BUILD(x[0] * x[1]), EACH(v[0] * v[1])},
      {"mul by itself", {wide}, BUILD(x[0] * x[0]), EACH(v[0] * v[0])},
      {"mul integers", integers, BUILD(x[0] * x[1]), EACH(v[0] * v[1])},
      {"div", {{{5, 1, 19}}, {{4, 19}, 0.5, 3}}, BUILD(x[0] / x[1]), EACH(v[0] / v[1])},
      {"maximum", pair, BUILD(maximum(x[0], x[1])), EACH(std::max(v[0], v[1]))},
      {"maximum of integers", integers, BUILD(maximum(x[0], x[1])), EACH(std::max(v[0], v[1]))},
      {"minimum", pair, BUILD(minimum(x[0], x[1])), EACH(std::min(v[0], v[1]))},
      {"minimum of integers", integers, BUILD(minimum(x[0], x[1])), EACH(std::min(v[0], v[1]))},
      // Finite differences need ranges that cannot tie.
      {"clip within its bounds",
       {wide, {{37}, -9, -7}, {{5, 1}, 7, 9}},
       BUILD(clip(x[0], x[1], x[2])),
       EACH(v[0])},
      {"clip from below",
       {wide, {{37}, 7, 8}, {{}, 9, 10}},
       BUILD(clip(x[0], x[1], x[2])),
       EACH(v[1])},
      {"clip to crossed bounds",
       {wide, {{}, 9, 10}, {{5, 1}, 7, 8}},
       BUILD(clip(x[0], x[1], x[2])),
       EACH(v[2])},
      {"clip integers",
       {integers[0], integers[1], Ints({3}, 0, 4, DType::kI32)},
       BUILD(clip(x[0], x[1], x[2])),
       EACH(std::min(std::max(v[0], v[1]), v[2]))},
      {"abs", {wide}, BUILD(abs(x[0])), EACH(std::abs(v[0]))},
      {"abs of integers", {integers[0]}, BUILD(abs(x[0])), EACH(std::abs(v[0]))},
      {"equal", integers, BUILD(equal(x[0], x[1])), EACH(v[0] == v[1])},
      {"equal floats", {wide}, BUILD(equal(x[0], relu(x[0]))), EACH(v[0] >= 0)},
      {"less", pair, BUILD(less(x[0], x[1])), EACH(v[0] < v[1])},
      {"less on integers", integers, BUILD(less(x[0], x[1])), EACH(v[0] < v[1])},
      {"not", {Bools({5, 7})}, BUILD(logical_not(x[0])), EACH(v[0] == 0)},
      {"not on floats", {wide}, BUILD(logical_not(relu(x[0]))), EACH(v[0] <= 0)},
      {"where",
       {Bools({5, 4, 1}), pair[0], pair[1]},
       BUILD(where(x[0], x[1], x[2])),
       EACH(v[0] != 0 ? v[1] : v[2])},
      {"where on integers",
       {Bools({4, 1}), integers[0], integers[1]},
       BUILD(where(x[0], x[1], x[2])),
       EACH(v[0] != 0 ? v[1] : v[2])},
      {"neg", {wide}, BUILD(-x[0]), EACH(-v[0])},
      {"neg integers", {integers[0]}, BUILD(-x[0]), EACH(-v[0])},
  };
}

Table MathFunctionRows() {
  const Input wide{{5, 37}, -6, 6};
  const Input positive{{5, 37}, 0.1, 9};
  const std::vector<Input> integers = {Ints({5, 1, 3}, -4, 4, DType::kI32)};
  return {
      {"exp", {wide}, BUILD(exp(x[0])), EACH(std::exp(v[0]))},
      {"log", {positive}, BUILD(log(x[0])), EACH(std::log(v[0]))},
      {"sqrt", {positive}, BUILD(sqrt(x[0])), EACH(std::sqrt(v[0]))},
      {"rsqrt", {positive}, BUILD(rsqrt(x[0])), EACH(1 / std::sqrt(v[0]))},
      {"sin", {wide}, BUILD(sin(x[0])), EACH(std::sin(v[0]))},
      {"cos", {wide}, BUILD(cos(x[0])), EACH(std::cos(v[0]))},
      {"expm1", {wide}, BUILD(expm1(x[0])), EACH(std::expm1(v[0]))},
      {"log1p", {{{5, 37}, -0.9, 9}}, BUILD(log1p(x[0])), EACH(std::log1p(v[0]))},
      {"tanh", {wide}, BUILD(tanh(x[0])), EACH(std::tanh(v[0]))},
      {"erf", {wide}, BUILD(erf(x[0])), EACH(std::erf(v[0]))},
      {"pow",
       {{{5, 1, 19}, 0.5, 2}, {{4, 19}}},
       BUILD(pow(x[0], x[1])),
       EACH(std::pow(v[0], v[1]))},
      {"sigmoid", {wide}, BUILD(sigmoid(x[0])), EACH(Sigmoid(v[0]))},
      {"relu", {wide}, BUILD(relu(x[0])), EACH(std::max(v[0], 0.0))},
      {"relu on integers", {integers[0]}, BUILD(relu(x[0])), EACH(std::max(v[0], 0.0))},
      {"silu", {wide}, BUILD(silu(x[0])), EACH(v[0] * Sigmoid(v[0]))},
      {"gelu", {wide}, BUILD(gelu(x[0])), EACH(v[0] * std::erfc(-v[0] / std::numbers::sqrt2) / 2)},
      {"gelu approximated", {wide}, BUILD(gelu(x[0], {.approximate = true})), EACH(GeluTanh(v[0]))},
      {"cast to f32", {wide}, BUILD(cast(x[0], DType::kF32)), EACH(v[0])},
      {"cast to u8",
       {{{5, 37}, -99, 400}},
       BUILD(cast(x[0], DType::kU8)),
       EACH(std::clamp(std::trunc(v[0]), 0.0, 255.0))},
      {"cast to bool", {integers[0]}, BUILD(cast(x[0], DType::kBool)), EACH(v[0] != 0)},
  };
}

Table RoundingRows() {
  const Input wide{{5, 37}, -6, 6};
  const std::vector<Input> pair = {Singles({5, 1, 19}), {{4, 19}, 0.2, 1, DType::kF32}};
  const std::vector<Input> integers = {Ints({5, 1, 7}), Ints({4, 7}, -4, 4)};
  return {
      {"floor", {wide}, BUILD(floor(x[0])), EACH(std::floor(v[0])), EACH(0 * v[0])},
      {"round", {wide}, BUILD(round(x[0])), EACH(std::nearbyint(v[0])), EACH(0 * v[0])},
      {"div_trunc", pair, BUILD(div_trunc(x[0], x[1])), EACH(std::trunc(v[0] / v[1]))},
      {"div_trunc of integers", integers, BUILD(div_trunc(x[0], x[1])),
       EACH(v[1] == 0 ? 0 : std::trunc(v[0] / v[1]))},
      {"fmod", pair, BUILD(fmod(x[0], x[1])), EACH(std::fmod(v[0], v[1]))},
      {"fmod of integers", integers, BUILD(fmod(x[0], x[1])),
       EACH(v[1] == 0 ? v[0] : std::fmod(v[0], v[1]))},
  };
}

Table ReductionRows() {
  const Input cube{{5, 3, 7}};
  const ReduceOptions none{.axes = std::vector<int64_t>()};
  return {
      {"sum of all", {cube}, BUILD(sum(x[0])), EXPECT(ref::Reduce(Fold::kSum, x[0], {0, 1, 2}))},
      {"sum of the outer axes",
       {cube},
       BUILD(sum(x[0], {{-1, 0}, true})),
       EXPECT(ref::Reduce(Fold::kSum, x[0], {0, 2}, true))},
      {"sum of no axes", {cube}, BUILD(sum(x[0], none)), EXPECT(x[0])},
      {"sum of nothing",
       {{{3, 0, 2}}},
       BUILD(sum(x[0], {{1}})),
       EXPECT(ref::Reduce(Fold::kSum, x[0], {1}))},
      {"sum of long columns",
       {{{1030, 70}}},
       BUILD(sum(x[0], {{0}})),
       EXPECT(ref::Reduce(Fold::kSum, x[0], {0}))},
      {"sum of wide rows",
       {{{6, 1100}}},
       BUILD(sum(x[0], {{0}})),
       EXPECT(ref::Reduce(Fold::kSum, x[0], {0}))},
      {"sum of a long run into f32",
       {{{70001}, 0, 1}},
       BUILD(sum(x[0], {.dtype = DType::kF32})),
       EXPECT(ref::Reduce(Fold::kSum, x[0], {0}))},
      {"sum of a partial sum",
       {cube},
       BUILD(sum(sum(x[0], {{0}}), {{1}})),
       EXPECT(ref::Reduce(Fold::kSum, x[0], {0, 2}))},
      {"sum of bools",
       {Bools({9, 5})},
       BUILD(sum(x[0], {{0}})),
       EXPECT(ref::Reduce(Fold::kSum, x[0], {0}))},
      {"mean of the middle axis",
       {cube},
       BUILD(mean(x[0], {{1}})),
       EXPECT(ref::Reduce(Fold::kMean, x[0], {1}))},
      {"mean with axes of one",
       {{{1, 6, 1, 4}}},
       BUILD(mean(x[0], {{0, 3}})),
       EXPECT(ref::Reduce(Fold::kMean, x[0], {0, 3}))},
  };
}

Table ExtremeRows() {
  return {
      {"max of rows",
       {{{5, 37}, -9, -1}},
       BUILD(max(x[0], {{1}, true})),
       EXPECT(ref::Reduce(Fold::kMax, x[0], {1}, true))},
      {"max of the outer axes",
       {{{2, 3, 7}}},
       BUILD(max(x[0], {{0, 2}})),
       EXPECT(ref::Reduce(Fold::kMax, x[0], {0, 2}))},
      {"max of integers",
       {Ints({2, 5}, -9, -1, DType::kI32)},
       BUILD(max(x[0], {{0}})),
       EXPECT(ref::Reduce(Fold::kMax, x[0], {0}))},
      {"max of bools",
       {Bools({2, 9})},
       BUILD(max(x[0], {{0}})),
       EXPECT(ref::Reduce(Fold::kMax, x[0], {0}))},
      {"min of rows",
       {{{2, 83}, 1, 9}},
       BUILD(min(x[0], {{1}})),
       EXPECT(ref::Reduce(Fold::kMin, x[0], {1}))},
      {"min of columns",
       {{{7, 3}}},
       BUILD(min(x[0], {{0}})),
       EXPECT(ref::Reduce(Fold::kMin, x[0], {0}))},
      {"min of integers",
       {Ints({2, 5}, 1, 9, DType::kI32)},
       BUILD(min(x[0], {{0}})),
       EXPECT(ref::Reduce(Fold::kMin, x[0], {0}))},
  };
}

Row MatMulRow(const std::string& name, Input a, Input b, MatMulOptions options = {}) {
  return {"matmul " + name,
          {std::move(a), std::move(b)},
          BUILD(matmul(x[0], x[1], options)),
          EXPECT(ref::MatMul(x[0], x[1], options))};
}

Table MatMulRows() {
  return {
      MatMulRow("of matrices", {{5, 7}}, {{7, 4}}),
      MatMulRow("of a transposed", {{7, 5}}, {{7, 4}}, {.transpose_a = true}),
      MatMulRow("of b transposed", {{3, 5, 7}}, {{4, 7}}, {.transpose_b = true}),
      MatMulRow("of both transposed", {{2, 7, 5}}, {{2, 4, 7}}, {true, true}),
      MatMulRow("with broadcast batches", {{3, 1, 2, 5}}, {{4, 5, 3}}),
      MatMulRow("of a matrix and a batch", {{2, 5}}, {{4, 5, 3}}),
      MatMulRow("of a vector and a batch", {{5}}, {{4, 5, 3}}),
      MatMulRow("of a batch and a vector", {{4, 3, 5}}, {{5}}),
      MatMulRow("of vectors", {{33}}, {{33}}),
      MatMulRow("of a column and a row", {{6, 1}}, {{1, 4}}),
      MatMulRow("over nothing", {{3, 0}}, {{0, 4}}),
      MatMulRow("in tiles of rows", {{1100, 9}}, {{9, 5}}),
      MatMulRow("in tiles of columns", {{5, 9}}, {{1100, 9}}, {.transpose_b = true}),
      MatMulRow("in tiles of depth", {{5, 1100}}, {{1100, 9}}),
      MatMulRow("of integers", Ints({2, 5, 7}, -9, 9, DType::kI32),
                Ints({4, 7}, -9, 9, DType::kI32), {.transpose_b = true}),
  };
}

// The inputs are the first, and then the parts of a quantised matrix of `bands` by `tiles` tiles.
std::vector<Input> WithQuantized(Input first, int64_t bands, int64_t tiles, int64_t bits,
                                 int64_t blocks, bool one_zero_point = false) {
  const Shape table = {bands, blocks, 16};
  const auto levels = static_cast<double>(1 << bits);
  return {std::move(first),
          Ints({bands, tiles, bits, 16, 4}, 0, 256, DType::kU8),
          {table, -1 / levels, 2 / levels},
          Ints(one_zero_point ? Shape() : table, 0, levels, DType::kU8)};
}

Row QuantizedRow(const std::string& name, std::vector<Input> inputs, bool round_x = false) {
  const auto product = [](const Array& left, const ref::Arrays& x) {
    return ref::MatMul(left, ref::Dequantize(x[1], x[2], x[3]), {.transpose_b = true});
  };
  if (!round_x) {
    return {"quantized_matmul " + name, std::move(inputs),
            BUILD(quantized_matmul(x[0], {x[1], x[2], x[3]})), EXPECT(product(x[0], x))};
  }
  // The gradient passes straight through the rounding, as if that added a constant to x.
  const auto errors = std::make_shared<Array>();
  const auto sum = [](const Array& a, const Array& b, double sign) {
    return ref::Map({a, b}, [=](const std::vector<double>& v) { return v[0] + sign * v[1]; });
  };
  return {"quantized_matmul " + name, std::move(inputs),
          BUILD(quantized_matmul(x[0], {x[1], x[2], x[3]}, {.round_x = true})),
          EXPECT(product(sum(x[0], *errors = sum(ref::RoundByBlock(x[0]), x[0], -1), 1), x)),
          EXPECT(product(sum(x[0], *errors, 1), x))};
}

Table QuantizedRows() {
  return {
      {"dequantize", WithQuantized(Ints({}), 2, 2, 8, 1),
       BUILD(dequantize({x[1], x[2], x[3]}, {x[2].dtype()})),
       EXPECT(ref::Dequantize(x[1], x[2], x[3]))},
      {"dequantize some rows", WithQuantized(Ints({3, 2}, -48, 48), 3, 2, 4, 4),
       BUILD(dequantize({x[1], x[2], x[3]}, x[0], {x[2].dtype()})),
       EXPECT(ref::Gather(ref::Dequantize(x[1], x[2], x[3]), x[0], 0))},
      QuantizedRow("of a vector", WithQuantized({{64}}, 3, 2, 8, 1, true)),
      QuantizedRow("in blocks of 16", WithQuantized({{2, 9, 64}}, 1, 2, 4, 4)),
      QuantizedRow("over nothing", WithQuantized({{3, 0}}, 1, 0, 4, 0)),
      QuantizedRow("with x rounded", WithQuantized({{7, 96}}, 2, 3, 8, 1, true), true),
      QuantizedRow("of 4 bits with x rounded", WithQuantized({{2, 128}}, 3, 4, 4, 2), true),
  };
}

Row SoftmaxRow(const std::string& name, std::vector<Input> inputs, SoftmaxOptions options = {}) {
  return {"softmax " + name, std::move(inputs),
          BUILD(x.size() == 1 ? softmax(x[0], options) : softmax(x[0], x[1], options)),
          EXPECT(ref::Softmax(x, options))};
}

Row RmsNormRow(const std::string& name, Input input, Input gamma, RmsNormOptions options = {}) {
  return {"rms_norm " + name,
          {std::move(input), std::move(gamma)},
          BUILD(rms_norm(x[0], x[1], options)),
          EXPECT(ref::RmsNorm(x[0], x[1], options))};
}

Row ClipLossRow(const std::string& name, const Shape& shape, Input scale) {
  return {"clip_loss " + name,
          {{shape, -1, 1}, {shape, -1, 1}, std::move(scale)},
          BUILD(clip_loss(x[0], x[1], x[2], {LossReduction::kNone})),
          EXPECT(ref::ClipLoss(x[0], x[1], x[2]))};
}

// The sizes are B, H, G, Lq, Lk, D and E.
Row AttentionRow(const std::string& name, const std::array<int64_t, 7>& sizes,
                 AttentionOptions options = {}, const std::optional<Input>& mask = {}) {
  const auto [batch, heads, groups, queries, keys, d, e] = sizes;
  std::vector<Input> inputs = {{{batch, heads, queries, d}, -1, 1},
                               {{batch, groups, keys, d}, -1, 1},
                               {{batch, groups, keys, e}, -1, 1}};
  if (mask) inputs.push_back(*mask);
  const bool adds_mask = mask && IsFloat(mask->dtype.value_or(DType::kF32));
  return {"attention " + name, inputs,
          BUILD(x.size() == 3 ? attention(x[0], x[1], x[2], options)
                              : attention(x[0], x[1], x[2], x[3], options)),
          EXPECT(ref::Attention(x, options, adds_mask))};
}

Table AttentionRows() {
  return {
      AttentionRow("of several heads", {2, 3, 3, 5, 7, 4, 3}),
      AttentionRow("causal, in groups", {1, 4, 2, 19, 19, 5, 5}, {0.7, Causal::kSquare}),
      AttentionRow("with one key head and padding", {2, 3, 1, 4, 9, 3, 2}, {}, Bools({2, 1, 1, 9})),
      AttentionRow("with whole rows masked", {1, 2, 2, 7, 4, 3, 3}, {.causal = Causal::kTopLeft},
                   Ints({7, 1}, 0, 2, DType::kU8)),
      AttentionRow("biased, with queries that see nothing", {2, 2, 1, 7, 4, 3, 3},
                   {.causal = Causal::kBottomRight}, Input{{2, 7, 4}}),
      AttentionRow("with an f32 bias for each key", {2, 2, 2, 3, 8, 3, 3},
                   {-1.5, Causal::kBottomRight}, Singles({2, 1, 1, 8})),
      AttentionRow("of no keys", {1, 2, 1, 3, 0, 4, 4}),
      AttentionRow("of no queries", {1, 2, 1, 0, 3, 4, 4}, {}, Input{{3}}),
      AttentionRow("of no features", {1, 2, 2, 3, 4, 0, 2}),
  };
}

Table FusedRows() {
  return {
      SoftmaxRow("of a vector", {{{5}}}),
      SoftmaxRow("of one key", {{{4, 1}}}),
      SoftmaxRow("of long rows", {{{3, 1101}, -9, 9}}, {.scale = -0.7}),
      SoftmaxRow("shared among threads", {{{700, 50}}}),
      SoftmaxRow("masked", {{{3, 2, 4, 19}}, Bools({3, 1, 1, 19})}, {.scale = 0.5}),
      SoftmaxRow("with whole rows masked", {{{7, 19}}, Ints({7, 1}, 0, 2, DType::kU8)}),
      SoftmaxRow("causal", {{{2, 35, 35}}}, {.causal = Causal::kSquare}),
      SoftmaxRow("causal from the top left", {{{2, 7, 4}}}, {.causal = Causal::kTopLeft}),
      SoftmaxRow("causal from the bottom right", {{{2, 7, 4}}}, {.causal = Causal::kBottomRight}),
      SoftmaxRow("causal and masked", {{{2, 5, 21}}, Bools({21})}, {2, Causal::kBottomRight}),
      RmsNormRow("of rows", {{3, 5, 37}}, {{37}}, {.eps = 0.1}),
      RmsNormRow("of a vector", {{1101}}, Singles({1101})),
      RmsNormRow("zero-centered", {{5, 16}}, {{16}}, {.zero_centered = true}),
      RmsNormRow("of many rows", {{600, 5}}, Singles({5})),
      RmsNormRow("of no rows", {{0, 5}}, {{5}}),
      {"layer_norm",
       {{{3, 5, 37}, 1, 4}, {{37}}, Singles({37})},
       BUILD(layer_norm(x[0], x[1], x[2], {0.01})),
       EXPECT(ref::LayerNorm(x[0], x[1], x[2], 0.01))},
      ClipLossRow("of each pair", {7, 5}, {{}, 1, 3}),
      ClipLossRow("of one pair", {1, 5}, {{}, 1, 3}),
      ClipLossRow("with no features", {4, 0}, {{}, 1, 3}),
      ClipLossRow("in uneven tiles", {270, 3}, {{}, 2, 4, DType::kF32}),
      ClipLossRow("with its logits kept", {7, 65}, {{}, 0.1, 0.3}),
      {"cross_entropy of each row",
       {{{3, 4, 37}, -6, 6}, Ints({3, 4}, 0, 37)},
       BUILD(cross_entropy(x[0], x[1], {LossReduction::kNone})),
       EXPECT(ref::CrossEntropy(x[0], x[1]))},
      {"cross_entropy averaged",
       {{{5, 2}}, Ints({5}, 0, 2, DType::kU8)},
       BUILD(cross_entropy(x[0], x[1])),
       EXPECT(ref::Reduce(Fold::kMean, ref::CrossEntropy(x[0], x[1]), {0}))},
      {"cross_entropy of one row",
       {{{1101}}, Ints({}, 0, 1101)},
       BUILD(cross_entropy(x[0], x[1])),
       EXPECT(ref::CrossEntropy(x[0], x[1]))},
      {"clip_loss averaged",
       {{{9, 6}}, {{9, 6}}, Singles({})},
       BUILD(clip_loss(x[0], x[1], x[2])),
       EXPECT(ref::Reduce(Fold::kMean, ref::ClipLoss(x[0], x[1], x[2]), {0}))},
  };
}

Row ReshapeRow(const Shape& from, const Shape& to) {
  return {"reshape " + ToString(from) + " to " + ToString(to),
          {{from}},
          BUILD(reshape(x[0], {to.begin(), to.end()})),
          EXPECT(Array{to, x[0].values})};
}

Table ArrangementRows() {
  const Input cube{{5, 3, 7}};
  const std::vector<Input> parts = {{{2, 3}}, {{2, 0}}, {{2, 4}}};
  return {
      ReshapeRow({6, 4}, {4, 6}),
      ReshapeRow({5, 12}, {5, 1, 3, 4}),
      ReshapeRow({1, 3, 1, 4}, {12}),
      ReshapeRow({1}, {}),
      ReshapeRow({4, 0, 2}, {4, 3, 0}),
      {"reshape with -1",
       {cube},
       BUILD(reshape(x[0], {-1, 7})),
       EXPECT(Array{{15, 7}, x[0].values})},
      {"transpose",
       {cube},
       BUILD(transpose(x[0], {-1, 0, 1})),
       EXPECT(ref::Transpose(x[0], {2, 0, 1}))},
      {"slice", {cube}, BUILD(slice(x[0], {-1, 2, -1})), EXPECT(ref::Slice(x[0], 2, 2, 6))},
      {"slice past the end",
       {cube},
       BUILD(slice(x[0], {0, -2, 99})),
       EXPECT(ref::Slice(x[0], 0, 3, 5))},
      {"slice of nothing",
       {cube},
       BUILD(slice(x[0], {0, 4, 2})),
       EXPECT(ref::Slice(x[0], 0, 4, 4))},
      {"expand",
       {{{5, 1, 7}}},
       BUILD(expand(x[0], {2, 1, 3, 1})),
       EXPECT(ref::Map({x[0], Array{{2, 1, 3, 1}, std::vector<double>(6)}},
                       [](const std::vector<double>& v) { return v[0]; }))},
      {"concat", parts, BUILD(concat(x, -1)), EXPECT(ref::Concat(x, 1))},
      {"gather rows",
       {{{5, 7}}, Ints({3, 4}, -5, 5)},
       BUILD(gather(x[0], x[1])),
       EXPECT(ref::Gather(x[0], x[1], 0))},
      {"gather rows of a transpose",
       {{{3, 23}}, Ints({2, 2}, -23, 23)},
       BUILD(gather(transpose(x[0], {1, 0}), x[1])),
       EXPECT(ref::Gather(ref::Transpose(x[0], {1, 0}), x[1], 0))},
      {"gather from the middle",
       {cube, Ints({4}, 0, 3, DType::kU8)},
       BUILD(gather(x[0], x[1], {1})),
       EXPECT(ref::Gather(x[0], x[1], 1))},
      {"gather one integer",
       {Ints({2, 5}), Ints({}, 1, 5, DType::kI32)},
       BUILD(gather(x[0], x[1], {-1})),
       EXPECT(ref::Gather(x[0], x[1], 1))},
      {"gather nothing",
       {{{5, 7}}, Ints({0})},
       BUILD(gather(x[0], x[1])),
       EXPECT(ref::Gather(x[0], x[1], 0))},
  };
}

Array Appended(const ref::Arrays& x, int axis) {
  const auto begin = static_cast<int64_t>(x[2].values[0]);
  const int64_t end = begin + x[1].shape[axis];
  return ref::Concat(
      {ref::Slice(x[0], axis, 0, begin), x[1], ref::Slice(x[0], axis, end, x[0].shape[axis])},
      axis);
}

Array Rotated(const ref::Arrays& x) {
  return Array::Tabulate(x[0].shape, [&, half = x[0].shape.back() / 2](const Index& at) {
    Index other = at;
    other.back() = (at.back() + half) % (2 * half);
    return x[0][at] * x[1][at] + (at.back() < half ? -1 : 1) * x[0][other] * x[2][at];
  });
}

Table ConvRows() {
  const auto forwards = [](const char* name, Shape image, Shape w, const ConvOptions& options) {
    return Row{name,
               {{std::move(image)}, {std::move(w), -0.5, 0.5}},
               BUILD(conv(x[0], x[1], options)),
               EXPECT(ref::Conv(x[0], x[1], options))};
  };
  const auto backwards = [](const char* name, Shape image, Shape w, const ConvOptions& options) {
    return Row{name,
               {{std::move(image)}, {std::move(w), -0.5, 0.5}},
               BUILD(conv_transpose(x[0], x[1], options)),
               EXPECT(ref::ConvTranspose(x[0], x[1], options))};
  };
  const ConvOptions same{{1, 1}, {1, 1, 1, 1}};
  const ConvOptions strided{{2}, {1, 0}};
  return {
      forwards("conv", {2, 3, 7, 6}, {5, 3, 3, 2}, {{2, 1}, {1, 0, 2, 3}, {1, 2}}),
      forwards("conv of several leaves and tiles", {1, 45, 5, 6}, {70, 45, 3, 3}, same),
      forwards("conv by Winograd's method", {2, 49, 4, 3}, {50, 49, 3, 3}, {{1, 1}, {2, 0, 1, 1}}),
      forwards("conv of single pixels", {2, 6, 3, 4}, {4, 3, 1, 1}, {{1, 1}, {0, 0, 0, 0}, {}, 2}),
      forwards("conv with a wide halo", {2, 4, 9}, {6, 2, 5}, {{1}, {7, -1}, {3}, 2}),
      forwards("conv that skips inputs", {2, 2, 11}, {3, 2, 2}, {{4}, {0, 0}}),
      forwards("conv by channel", {2, 19, 5, 17}, {19, 1, 3, 3}, {{2, 1}, {1, 1, 1, 1}, {}, 19}),
      forwards("conv of a volume", {1, 2, 4, 3, 4}, {2, 2, 2, 2, 3},
               {{2, 1, 2}, {1, 0, 1, 0, 1, 1}}),
      forwards("conv of no channels", {2, 0, 4}, {3, 0, 2}, strided),
      forwards("conv of no images", {0, 2, 4}, {3, 2, 2}, strided),
      backwards("conv_transpose", {2, 4, 4, 3}, {4, 3, 3, 4}, {{2, 3}, {1, 2, 0, -3}, {2, 1}, 2}),
      backwards("conv_transpose with gaps", {1, 2, 2, 3, 2}, {2, 2, 1, 1, 3},
                {{2, 3, 2}, {0, 0, 1, -1, 0, 0}}),
      backwards("conv_transpose by channel", {2, 5, 6}, {5, 1, 4}, {{2}, {1, 1}, {}, 5}),
      {"conv with an epilogue",
       {Singles({2, 3, 4, 5}), Singles({4, 3, 3, 3}), Singles({4, 1, 1}), Singles({2, 4, 4, 5})},
       BUILD(relu(clip(conv(x[0], x[1], same) * x[2] + x[2], -9, 9) + x[3])),
       EXPECT(ref::Map({ref::Conv(x[0], x[1], same), x[2], x[3]},
                       [](auto& v) {
                         return std::max(std::clamp(v[0] * v[1] + v[1], -9.0, 9.0) + v[2], 0.0);
                       }))},
      {"grad of a convolution's gradient",
       {{{2, 3, 8}}, {{4, 3, 3}, -0.5, 0.5}, {{2, 4, 4}}},
       BUILD(grad({grad({conv(x[0], x[1], strided)}, {x[1]}, {x[2]})[0]}, {x[2]}, {x[1]})[0]),
       EXPECT(ref::Conv(x[0], x[1], strided))},
  };
}

Table PoolRows() {
  using ref::Pooling;
  const PoolOptions overlapping{{3, 2}, {2, 1}, {1, 0, 1, 1}, {1, 2}};
  const PoolOptions ceiling{{3}, {2}, {1, 1}, {}, true, true};
  // Finite differences need a largest element that no rounding to a half type can tie.
  const Input image = Singles({2, 18, 6, 9});
  return {
      {"max_pool",
       {image},
       BUILD(max_pool(x[0], overlapping)),
       EXPECT(ref::Pool(Pooling::kMax, x[0], overlapping, {3, 8}))},
      {"max_pool past the end",
       {{{1, 2, 6}}},
       BUILD(max_pool(x[0], ceiling)),
       EXPECT(ref::Pool(Pooling::kMax, x[0], ceiling, {4}))},
      {"argmax_pool",
       {{image.shape}},
       BUILD(argmax_pool(x[0], overlapping)),
       EXPECT(ref::Pool(Pooling::kArgMax, x[0], overlapping, {3, 8})),
       EXPECT(Array{{2, 18, 3, 8}, std::vector<double>(864)})},
      {"avg_pool",
       {{{2, 3, 6, 9}}},
       BUILD(avg_pool(x[0], overlapping)),
       EXPECT(ref::Pool(Pooling::kMean, x[0], overlapping, {3, 8}))},
      {"avg_pool that counts its padding",
       {{{2, 3, 6}}},
       BUILD(avg_pool(x[0], ceiling)),
       EXPECT(ref::Pool(Pooling::kMean, x[0], ceiling, {4}))},
  };
}

Table DecoderRows() {
  return {
      {"append",
       {{{2, 9, 5}}, {{2, 3, 5}}, Ints({}, 2, 7)},
       BUILD(append(x[0], x[1], x[2], {1})),
       EXPECT(Appended(x, 1))},
      {"append integers up to the end",
       {Ints({3, 6}), Ints({3, 2}), Ints({}, 4, 5, DType::kI32)},
       BUILD(append(x[0], x[1], x[2], {-1})),
       EXPECT(Appended(x, 1))},
      {"append nothing",
       {{{4, 3}}, {{0, 3}}, Ints({}, 4, 5)},
       BUILD(append(x[0], x[1], x[2])),
       EXPECT(x[0])},
      {"rotary",
       {{{2, 3, 5, 38}}, {{2, 1, 5, 38}}, {{5, 38}}},
       BUILD(rotary(x[0], x[1], x[2])),
       EXPECT(Rotated(x))},
  };
}

Row CumsumRow(const std::string& name, Input input, CumsumOptions options) {
  return {"cumsum " + name,
          {std::move(input)},
          BUILD(cumsum(x[0], options)),
          EXPECT(ref::Cumsum(x[0], options))};
}

Row ArgsortRow(const std::string& name, Input input, bool descending, int64_t count) {
  return {"argsort " + name,
          {std::move(input)},
          BUILD(argsort(x[0], {descending, count})),
          EXPECT(ref::Slice(ref::Argsort(x[0], descending), x[0].rank() - 1, 0, count))};
}

Row ScatterRow(const std::string& name, std::vector<Input> inputs, ScatterOptions options) {
  return {"scatter " + name, std::move(inputs), BUILD(scatter(x[0], x[1], x[2], options)),
          EXPECT(ref::Scatter(x[0], x[1], x[2], options))};
}

Table OrderRows() {
  using enum ScatterReduction;
  const std::vector<Input> repeated = {{{2, 5, 3}}, Ints({2, 4}, -5, 5), {{2, 2, 4, 3}}};
  const std::vector<Input> unequal = {Singles({5, 3}), Ints({7}, -5, 5), Singles({7, 3})};
  return {
      CumsumRow("of a middle axis", {{3, 5, 19}}, {1}),
      CumsumRow("of long columns in reverse", {{600, 2}}, {0, true}),
      CumsumRow("of many integers", Ints({70000}, -9, 9, DType::kI32), {0}),
      CumsumRow("of nothing", {{3, 0}}, {1}),
      ArgsortRow("of whole rows", {{3, 2, 37}}, false, 37),
      ArgsortRow("for the top of equal integers", Ints({3, 300}), true, 21),
      ArgsortRow("of one element", {{4, 1}}, true, 1),
      ScatterRow("replacing", repeated, {1}),
      ScatterRow("adding", repeated, {1, kAdd}),
      ScatterRow("multiplying", repeated, {1, kMul}),
      ScatterRow("the largest", unequal, {0, kMax}),
      ScatterRow("the smallest", unequal, {0, kMin}),
      ScatterRow("many integers", {Ints({9}), Ints({1100}), Ints({1100})}, {0}),
      ScatterRow("nothing", {{{4, 3}}, Ints({0}), {{0, 3}}}, {0, kAdd}),
  };
}

Table LoopRows() {
  const std::vector<Input> pair = {{{5, 7}}, {{5, 7}, -1, 1}};
  return {
      {"loop that chooses a branch", pair, BUILD(loop({x[0]}, {x[0] * x[1]}, {1})[0]),
       EACH(v[0] * v[1])},
      {"carried through two turns", pair,
       BUILD(loop({x[0]}, {carried(g, "i", {5, 7}, x[0].dtype()) * x[1]}, {2, "i"})[0]),
       EACH(v[0] * v[1] * v[1])},
  };
}

// A param of norm 5, for the optimisers. tests/graph/training_test.cc checks their updates.
Var W(Graph& graph) {
  if (const absl::StatusOr<Var> known = graph.Find("w"); known.ok()) return *known;
  return graph.Param("w", DType::kF32, {2},
                     {.placement = {{"a", Shard{0}}}, .value = *Tensor::Of<float>({2}, {3, 4})});
}

Table OtherRows() {
  const Input cube{{5, 3, 7}};
  const std::vector<Input> parts = {{{2, 3}}, {{2, 0}}, {{2, 4}}};
  return {
      {"dropout", {cube}, BUILD(dropout(x[0], {.rate = 0.5})), EXPECT(x[0])},
      {"stop_grad", {cube}, BUILD(stop_grad(x[0])), EXPECT(x[0]), EACH(0 * v[0])},
      {"constant",
       {},
       BUILD(constant(g, *Tensor::Of<int64_t>({2}, {3, -4}), DType::kF16)),
       EXPECT(Array{{2}, {3, -4}})},
      {"arange", {}, BUILD(arange(g, 4, DType::kBF16)), EXPECT(Array{{4}, {0, 1, 2, 3}})},
      {"size", {}, BUILD(size(g, "=3*4-5")), EXPECT(Array{{}, {7}})},
      {"sgd", {}, BUILD(sgd(sum(W(g) * W(g)), {W(g)}, {})), EXPECT(Array{{}, {10}})},
      {"adamw", {}, BUILD(adamw(sum(W(g) * W(g)), {W(g)}, {})), EXPECT(Array{{}, {10}})},
      {"copy", {cube}, BUILD(copy(x[0], g.mesh()[0].size - 1)), EXPECT(x[0])},
      {"redistribute",
       {cube},
       BUILD(redistribute(x[0], {{"a", Shard{2}}, {"b", Shard{2}}})),
       EXPECT(x[0])},
      {"redistribute to partial",
       {cube},
       BUILD(redistribute(x[0], {{"a", Partial{}}, {"b", Shard{1}}})),
       EXPECT(x[0])},
      {"all_gather", parts,
       BUILD(all_gather({copy(x[0], 0), copy(x[1], 0), copy(x[2], g.mesh()[0].size - 1)}, {1})[2]),
       EXPECT(ref::Concat(x, 1))},
      {"grad of a gradient",
       {{{5, 7}}},
       BUILD(grad(sum(x[0] * sin(x[0])), x)[0]),
       EACH(std::sin(v[0]) + v[0] * std::cos(v[0]))},
      {"grad of a product's gradient",
       {{{5, 7}}, {{7, 3}}, {{5, 3}}},
       BUILD(grad({matmul(x[0], x[1])}, {x[1]}, {x[2]})[0]),
       EXPECT(ref::MatMul(x[0], x[2], {.transpose_a = true}))},
  };
}

#undef BUILD
#undef EXPECT
#undef EACH

}  // namespace

std::vector<Row> OperatorTable() {
  Table all;
  for (const Table& rows :
       {ElementwiseRows(), MathFunctionRows(), ReductionRows(), ExtremeRows(), MatMulRows(),
        QuantizedRows(), AttentionRows(), FusedRows(), ConvRows(), PoolRows(), ArrangementRows(),
        DecoderRows(), RoundingRows(), OrderRows(), LoopRows(), OtherRows()}) {
    all.insert(all.end(), rows.begin(), rows.end());
  }
  return all;
}

}  // namespace plait::test
