// On the CPU, a sum has one order. Every comparison here is of bits.
#include "plait/runtime/kernel/sum_order.h"

#include <array>
#include <cmath>
#include <functional>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/checks.h"
#include "plait/tests/support/instruction_sets.h"
#include "plait/tests/support/random_graph.h"

namespace plait::test {
namespace {

using internal::kProductLeaf;
using internal::kSumLanes;
using internal::kSumLeaf;

// SSE2 alone has no fused multiply-add.
bool FusesMultiplyAdd() { return (hwy::SupportedTargets() & ~HWY_SSE2) != 0; }

TensorMap RunOn(int threads, const Graph& graph, const TensorMap& inputs, bool fuse = true) {
  return Ok(Ok(Compile(graph, {.devices = {"cpu"}, .threads = threads, .fuse = fuse})).Run(inputs));
}

void CheckIdentical(const TensorMap& got, const TensorMap& want) {
  for (const auto& [name, tensor] : want) {
    INFO(name);
    CHECK(SameBits(got.at(name), tensor));
  }
}

float DefinedSum(const double* terms, int64_t count, int64_t step) {
  double total = 0;
  for (int64_t first = 0; first < count; first += kSumLeaf) {
    std::array<float, kSumLanes> sums{};
    for (int64_t i = first; i < std::min(first + kSumLeaf, count); ++i) {
      sums[i % kSumLanes] += static_cast<float>(terms[i * step]);
    }
    for (int64_t half = kSumLanes / 2; half > 0; half /= 2) {
      for (int64_t i = 0; i < half; ++i) sums[i] += sums[i + half];
    }
    total += sums[0];
  }
  return static_cast<float>(total);
}

Array DefinedProduct(const Array& a, const Array& b) {
  const int64_t depth = a.shape[1];
  return Array::Tabulate({a.shape[0], b.shape[1]}, [&](const Index& at) {
    const double* row = a.values.data() + at[0] * depth;
    const double* column = b.values.data() + at[1];
    const int64_t step = b.shape[1];
    float total = 0;
    for (int64_t first = 0; first < depth; first += kProductLeaf) {
      float leaf = 0;
      for (int64_t k = first, end = std::min(first + kProductLeaf, depth); k < end; ++k) {
        leaf = fmaf(static_cast<float>(row[k]), static_cast<float>(column[k * step]), leaf);
      }
      total += leaf;
    }
    return total;
  });
}

TEST_CASE("a reduction along any axis adds in the defined order") {
  for (const Shape& shape : std::vector<Shape>{{3, 1, 1},
                                               {3, 23, 1},
                                               {2, 1025, 1},
                                               {1, 70001, 1},
                                               {2, 5, 3},
                                               {1, 30011, 3},
                                               {2, 93, 65},
                                               {1, 2100, 130},
                                               {1, 37, 2100}}) {
    for (const DType dtype : {DType::kF32, DType::kBF16}) {
      INFO(shape[0] << " by " << shape[1] << " by " << shape[2]);
      const Tensor x = Random(shape, 1).ToTensor(dtype);
      const Array exact = Array::Of(x);
      const Array want = Array::Tabulate({shape[0], shape[2]}, [&](const Index& at) {
        return DefinedSum(&exact.values[at[0] * shape[1] * shape[2] + at[1]], shape[1], shape[2]);
      });
      Graph graph;
      graph.Output("y", sum(graph.Input("x", dtype, {shape.begin(), shape.end()}),
                            {.axes = {1}, .dtype = DType::kF32}));
      ForEachInstructionSet([&] {
        for (const int threads : {1, 3}) {
          CHECK(SameBits(RunOn(threads, graph, {{"x", x}}).at("y"), want.ToTensor()));
        }
      });
    }
  }
}

TEST_CASE("a sum over two axes does not notice that a kept axis between them has one element") {
  Graph graph;
  graph.Output("y", sum(graph.Input("x", DType::kF32, {37, "n", 41}), {.axes = {0, 2}}));
  const Tensor x = Random({37, 9, 41}, 1).ToTensor();
  const Tensor all = RunOn(2, graph, {{"x", x}}).at("y");
  for (int64_t i = 0; i < 9; ++i) {
    const Tensor alone = RunOn(2, graph, {{"x", Ok(x.Slice(1, i, i + 1))}}).at("y");
    CHECK(SameBits(alone, Ok(all.Slice(0, i, i + 1))));
  }
}

// Returns the matrix as an input or a weight, stored by rows, by columns, or with gaps.
Var Stored(Graph& graph, const Array& matrix, DType dtype, int layout, TensorMap* inputs) {
  const auto [rows, columns] = std::pair(matrix.shape[0], matrix.shape[1]);
  const std::array<Shape, 3> shapes = {{{rows, columns}, {columns, rows}, {rows, columns, 2}}};
  const Shape& shape = shapes[layout];
  const Tensor value =
      Array::Tabulate(shape, [&](const Index& at) {
        return matrix.values[layout == 1 ? at[1] * columns + at[0] : at[0] * columns + at[1]];
      }).ToTensor(dtype);
  const std::string name = "x" + std::to_string(graph.inputs().size() + graph.params().size());
  if (inputs != nullptr) (*inputs)[name] = value;
  const Var x = inputs == nullptr ? graph.Param(name, dtype, shape, {.value = value})
                                  : graph.Input(name, dtype, {shape.begin(), shape.end()});
  if (layout == 1) return transpose(x, {1, 0});
  return layout == 0 ? x : reshape(slice(x, {2, 1}), {rows, columns});
}

TEST_CASE("a product of any shape, layout and type adds in the defined order") {
  for (const auto& [m, k, n] : {std::array<int64_t, 3>{1, 1000, 1},
                                {1, 400, 150},
                                {130, 400, 1},
                                {70, 33, 5},
                                {13, 800, 17},
                                {5, 385, 64},
                                {301, 21, 70},
                                {20, 50, 530}}) {
    for (const DType dtype : {DType::kF32, DType::kF16}) {
      INFO(m << " by " << k << " by " << n << (dtype == DType::kF32 ? "" : " in f16"));
      const Array a = Array::Of(Random({m, k}, 1).ToTensor(dtype));
      const Array b = Array::Of(Random({k, n}, 2).ToTensor(dtype));
      const Array want = DefinedProduct(a, b);
      Graph graph;
      TensorMap inputs;
      std::vector<Var> right_sides = {Stored(graph, b, dtype, 1, /*inputs=*/nullptr)};
      for (const int layout : {0, 1, 2}) {
        right_sides.push_back(Stored(graph, b, dtype, layout, &inputs));
      }
      for (const int layout : {0, 1, 2}) {
        const Var left = Stored(graph, a, dtype, layout, &inputs);
        for (const Var& right : right_sides) {
          graph.Output("c" + std::to_string(graph.outputs().size()), matmul(left, right));
        }
      }
      const Tensor rounded = want.ToTensor(dtype);
      ForEachInstructionSet([&] {
        for (const auto& [name, got] : RunOn(3, graph, inputs)) {
          INFO(name);
          if (FusesMultiplyAdd()) CHECK(SameBits(got, rounded));
          if (!FusesMultiplyAdd()) CheckClose(got, want, dtype == DType::kF32 ? 3e-6 : 1e-3);
        }
      });
    }
  }
}

// Holds a graph whose weights are either params or inputs. Only params are prepacked.
struct Model {
  Var Weight(const Shape& shape) {
    const std::string name = "w" + std::to_string(weights.size());
    const Tensor value = Random(shape, weights.size(), -0.2, 0.2).ToTensor(dtype);
    if (!prepacks) inputs[name] = value;
    return weights.emplace_back(prepacks ? graph.Param(name, dtype, shape, {.value = value})
                                         : graph.Input(name, dtype, {shape.begin(), shape.end()}));
  }
  Var Linear(Var x, int64_t from, int64_t to) {
    const Var product = matmul(x, Weight({to, from}), {.transpose_b = true});
    return product + Weight({to});
  }
  Var Norm(Var x, int64_t width) {
    const Var gamma = Weight({width});
    return layer_norm(x, gamma, Weight({width}));
  }
  void OutputGradients(Var y) {
    for (const Var& gradient : grad(sum(sin(y)), weights)) {
      graph.Output("d" + std::to_string(graph.outputs().size()), gradient);
    }
  }
  TensorMap Run(int threads, const Tensor& x, bool fuse = true) const {
    TensorMap all = inputs;
    all["x"] = x;
    return RunOn(threads, graph, all, fuse);
  }

  DType dtype;
  bool prepacks;
  Graph graph = Graph();
  std::vector<Var> weights;
  TensorMap inputs;
};

constexpr int64_t kTokens = 67;
constexpr int64_t kFeatures = 160;

// Returns a layer like MiniLM's, with pooling. "y" and "dx" have a row for each sentence.
Model Encoder(DType dtype, bool prepacks) {
  Model m{dtype, prepacks};
  const Var x = m.graph.Input("x", dtype, {"batch", kTokens, kFeatures});
  std::array<Var, 3> heads;
  for (Var& head : heads) {
    head = transpose(reshape(m.Linear(x, kFeatures, kFeatures), {"batch", kTokens, 5, 32}),
                     {0, 2, 1, 3});
  }
  const Var scores = softmax(matmul(heads[0], heads[1], {.transpose_b = true}), {.scale = 0.2});
  const Var mixed =
      reshape(transpose(matmul(scores, heads[2]), {0, 2, 1, 3}), {"batch", kTokens, kFeatures});
  const Var middle = m.Norm(m.Linear(mixed, kFeatures, kFeatures) + x, kFeatures);
  const Var inner = gelu(m.Linear(middle, kFeatures, 401));
  const Var y = mean(m.Norm(m.Linear(inner, 401, kFeatures) + middle, kFeatures), {.axes = {1}});
  m.graph.Output("y", y);
  m.graph.Output("dx", grad({y}, {x}, {y})[0]);
  m.OutputGradients(y);
  return m;
}

TEST_CASE("an encoder's values and gradients do not depend on the threads or on prepacking") {
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const Tensor x = Random({17, kTokens, kFeatures}, 1).ToTensor(dtype);
    const Model model = Encoder(dtype, /*prepacks=*/true);
    const TensorMap want = model.Run(1, x);
    for (const int threads : {2, 3, 8}) CheckIdentical(model.Run(threads, x), want);
    CheckIdentical(Encoder(dtype, /*prepacks=*/false).Run(2, x), want);
  }
}

TEST_CASE("an encoder gives the same bits on AVX2 and AVX-512") {
  const Model model = Encoder(DType::kF32, /*prepacks=*/true);
  const Tensor x = Random({3, kTokens, kFeatures}, 1).ToTensor();
  const TensorMap want = model.Run(2, x);
  ForEachInstructionSet([&] {
    if (FusesMultiplyAdd()) CheckIdentical(model.Run(2, x), want);
  });
}

void CheckRowsAlone(const Model& model, const Tensor& x) {
  const TensorMap all = model.Run(2, x);
  const int64_t rows = x.shape()[0];
  for (const auto& [begin, end] : {std::array<int64_t, 2>{0, 1}, {rows - 1, rows}, {2, 7}}) {
    const TensorMap few = model.Run(3, Ok(x.Slice(0, begin, end)));
    for (const char* name : {"y", "dx"}) {
      INFO(name << " from row " << begin);
      CHECK(SameBits(few.at(name), Ok(all.at(name).Slice(0, begin, end))));
    }
  }
}

TEST_CASE("a sentence gives the same bits alone and in a batch") {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    CheckRowsAlone(Encoder(dtype, /*prepacks=*/dtype != DType::kF16),
                   Random({9, kTokens, kFeatures}, 1).ToTensor(dtype));
  }
}

TEST_CASE("a long row gives the same bits alone and among others") {
  constexpr int64_t kLength = 70001;
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    Model m{dtype, /*prepacks=*/false};
    const Var x = m.graph.Input("x", dtype, {"rows", kLength});
    const Var normal = softmax(rms_norm(x, m.Weight({kLength})));
    const Var y = matmul(normal, m.Weight({kLength, 3})) + sum(x, {{1}, true});
    m.graph.Output("y", y);
    m.graph.Output("dx", grad({y}, {x}, {y})[0]);
    CheckRowsAlone(m, Random({19, kLength}, 1).ToTensor(dtype));
  }
}

TEST_CASE("joining kernels changes no bit") {
  for (const DType dtype : {DType::kF32, DType::kF16}) {
    Model m{dtype, /*prepacks=*/true};
    const Var x = m.graph.Input("x", dtype, {150, 70});
    const Var inner = tanh(m.Linear(x, 70, 401));
    // The addend comes before the bias in one sum, and after it in the other.
    const Var middle = matmul(inner, m.Weight({401, 70})) + x;
    const Var biased = middle + m.Weight({70});
    const Var y = m.Linear(biased, 70, 70) + x;
    m.graph.Output("y", y);
    m.graph.Output("dx", grad({y}, {x}, {y})[0]);
    m.OutputGradients(y);
    const Tensor input = Random({150, 70}, 1).ToTensor(dtype);
    CheckIdentical(m.Run(2, input), m.Run(2, input, /*fuse=*/false));
  }
}

TEST_CASE("a step that clips an embedding's gradient does not depend on the threads") {
  const auto train = [](int threads) {
    Model m{DType::kF32, /*prepacks=*/true};
    const Var ids = constant(m.graph, Random({3000}, 1, 0, 2000).ToTensor(DType::kI64));
    const Var loss = mean(sin(m.Norm(gather(m.Weight({2000, 300}), ids), 300)));
    m.graph.Output("norm", adamw(loss, m.weights, {.lr = 0.01, .clip_norm = 1e-3}));
    const Session session = Ok(Compile(m.graph, {.devices = {"cpu"}, .threads = threads}));
    TensorMap results = Ok(session.Run({}));
    results.merge(Ok(session.Params()));
    return results;
  };
  const TensorMap want = train(1);
  for (const int threads : {2, 5}) CheckIdentical(train(threads), want);
}

TEST_CASE("random graphs do not depend on the threads") {
  for (unsigned seed = 0; seed < RandomGraphCount(0.1); ++seed) {
    INFO("seed " << seed);
    const auto [graph, feeds] = RandomGraph::On(1 + seed % 2, 1, seed);
    CheckIdentical(RunOn(5, graph, feeds), RunOn(1, graph, feeds));
  }
}

}  // namespace
}  // namespace plait::test
