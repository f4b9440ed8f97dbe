// Attention across the edges of its tiles, round a ring, and as graphs spell it out.
#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

#include <catch2/catch_test_macros.hpp>

#include "plait/graph/schedule/schedule.h"
#include "plait/graph/target/target.h"
#include "plait/ops/attention/kernels.h"
#include "plait/tests/ops/reference.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/instruction_sets.h"

namespace plait::test {
namespace {

constexpr double kHiddenScore = -std::numeric_limits<double>::infinity();
constexpr double kLowestScore = std::numeric_limits<float>::lowest();

// Describes a graph with the output "y", and with "dq", "dk", "dv" and, for a bias, "dmask".
struct AttentionCase {
  // The sizes are B, H, G, Lq, Lk, D and E.
  explicit AttentionCase(const std::array<int64_t, 7>& sizes, Causal form = Causal::kNone)
      : causal(form) {
    const auto [batch, heads, groups, queries, keys, d, e] = sizes;
    inputs = {{"q", Random({batch, heads, queries, d}, 1).ToTensor()},
              {"k", Random({batch, groups, keys, d}, 2).ToTensor()},
              {"v", Random({batch, groups, keys, e}, 3).ToTensor()},
              {"dy", Random({batch, heads, queries, e}, 4).ToTensor()}};
  }

  AttentionCase Masked(const Array& mask, DType dtype) const {
    AttentionCase masked = *this;
    masked.inputs["mask"] = mask.ToTensor(dtype);
    return masked;
  }

  Graph Build(int64_t positions = 1, const std::map<std::string, Shard>& splits = {}) const {
    Graph graph({{"sp", positions}});
    std::map<std::string, Var> in;
    for (const auto& [name, x] : inputs) {
      const Placement placement =
          splits.contains(name) ? Placement{{"sp", splits.at(name)}} : Placement();
      in[name] = graph.Input(name, x.dtype(), {x.shape().begin(), x.shape().end()}, placement);
    }
    const Var y = in.contains("mask")
                      ? attention(in["q"], in["k"], in["v"], in["mask"], {.causal = causal})
                      : attention(in["q"], in["k"], in["v"], {.causal = causal});
    graph.Output("y", y);
    for (const auto& [name, x] : inputs) {
      if (name == "dy" || !IsFloat(x.dtype())) continue;
      graph.Output("d" + name, grad({y}, {in[name]}, {in["dy"]})[0]);
    }
    return graph;
  }

  TensorMap Run(int threads = 2) const { return RunOnce(Build(), inputs, threads); }

  Causal causal;
  TensorMap inputs;
};

TensorMap RunDecomposed(const Graph& graph, const TensorMap& inputs) {
  return Ok(Ok(Compile(graph, {.devices = {"cpu"}, .fuse = false})).Run(inputs));
}

void CheckAllClose(const TensorMap& got, const TensorMap& want) {
  for (const auto& [name, tensor] : want) {
    INFO(name);
    CheckClose(got.at(name), Array::Of(tensor), 3e-6);
  }
}

// Item i of the batch has `lengths[i]` keys, and the rest hold `hidden`.
Array KeyPadding(const std::vector<int64_t>& lengths, int64_t keys, double hidden = 1) {
  return Array::Tabulate({std::ssize(lengths), 1, 1, keys},
                         [&](const Index& i) { return i[3] < lengths[i[0]] ? 0 : hidden; });
}

std::vector<AttentionCase> CasesOfSeveralTiles() {
  const Array window = Array::Tabulate(
      {270, 300}, [](const Index& i) { return i[1] > i[0] || i[1] < i[0] - 20 ? 1 : 0; });
  // Whole tiles are hidden before, between and after the keys that the last query sees.
  const Array islands = Array::Tabulate({3, 900}, [](const Index& i) {
    return i[1] / 50 == 3 || (i[0] == 2 && i[1] == 600) ? 0.5 : kHiddenScore;
  });
  return {
      AttentionCase({1, 1, 1, 530, 530, 17, 33}, Causal::kSquare),
      AttentionCase({1, 2, 1, 300, 260, 8, 8}),
      AttentionCase({1, 6, 2, 101, 263, 8, 8}, Causal::kBottomRight),
      AttentionCase({1, 1, 1, 401, 129, 8, 8}, Causal::kBottomRight),
      AttentionCase({2, 3, 1, 1, 263, 40, 24}).Masked(KeyPadding({200, 7}, 263), DType::kU8),
      AttentionCase({1, 2, 1, 2, 129, 64, 83}, Causal::kBottomRight),
      AttentionCase({1, 2, 2, 3, 900, 5, 8}).Masked(islands, DType::kF16),
      AttentionCase({1, 2, 1, 70, 300, 8, 8}, Causal::kTopLeft),
      AttentionCase({3, 2, 1, 33, 270, 8, 8}).Masked(KeyPadding({270, 0, 100}, 270), DType::kBool),
      AttentionCase({1, 1, 1, 270, 300, 8, 8}).Masked(window, DType::kU8),
      AttentionCase({2, 2, 1, 40, 530, 8, 8}).Masked(Random({2, 40, 530}, 5), DType::kF32),
      AttentionCase({2, 1, 1, 270, 140, 8, 8}, Causal::kTopLeft)
          .Masked(KeyPadding({90, 140}, 140, kHiddenScore), DType::kF32)};
}

TEST_CASE("attention equals its decomposition across the edges of its tiles") {
  for (const AttentionCase& one : CasesOfSeveralTiles()) {
    INFO(ToString(one.inputs.at("q").shape()));
    const TensorMap want = RunDecomposed(one.Build(), one.inputs);
    ForEachInstructionSet([&] { CheckAllClose(one.Run(), want); });
  }
}

TEST_CASE("attention has the same bits on any number of threads") {
  for (const AttentionCase& one : CasesOfSeveralTiles()) {
    const TensorMap want = one.Run(1);
    for (const int threads : {2, 7}) {
      for (const auto& [name, got] : one.Run(threads)) CHECK(SameBits(got, want.at(name)));
    }
  }
}

TEST_CASE("a query has the same bits in a causal prompt as alone with its keys") {
  const AttentionCase prompt({1, 6, 2, 300, 300, 24, 24}, Causal::kSquare);
  const TensorMap all = prompt.Run();
  const auto rows = [](const Tensor& x, int64_t begin, int64_t end) {
    return reference::Slice(Array::Of(x), 2, begin, end).ToTensor();
  };
  for (const int64_t query : {0, 77, 128, 299}) {
    AttentionCase alone = prompt;
    alone.causal = Causal::kNone;
    for (auto& [name, x] : alone.inputs) {
      x = rows(x, name == "k" || name == "v" ? 0 : query, query + 1);
    }
    const TensorMap got = alone.Run();
    for (const char* name : {"y", "dq"}) {
      CHECK(SameBits(got.at(name), rows(all.at(name), query, query + 1)));
    }
  }
}

TEST_CASE("a ring of uneven and empty pieces gives what one device does", "[anywhere]") {
  const Shard queries{.axis = 2, .sizes = {9, 0, 13, 1}};
  const Shard keys{.axis = 2, .sizes = {0, 2, 0, 15}};
  for (const Causal causal : {Causal::kNone, Causal::kTopLeft, Causal::kBottomRight}) {
    const AttentionCase plain({2, 4, 2, 23, 17, 8, 5}, causal);
    for (const AttentionCase& one : {plain, plain.Masked(KeyPadding({0, 11}, 17), DType::kBool),
                                     plain.Masked(Random({4, 23, 17}, 5), DType::kF32)}) {
      const Graph graph = one.Build(4, {{"q", queries}, {"dy", queries}, {"k", keys}, {"v", keys}});
      CheckAllClose(RunOnce(graph, one.inputs), RunDecomposed(one.Build(), one.inputs));
    }
  }
}

TEST_CASE("a few queries go round the ring, and the keys stay", "[anywhere]") {
  const Shard keys{.axis = 2, .sizes = {0, 50, 0, 13}};
  for (const Causal causal : {Causal::kNone, Causal::kBottomRight}) {
    for (const int64_t queries : {1, 7}) {
      const AttentionCase plain({2, 4, 2, queries, 63, 8, 5}, causal);
      for (const AttentionCase& one : {plain, plain.Masked(KeyPadding({0, 55}, 63), DType::kBool),
                                       plain.Masked(Random({4, queries, 63}, 5), DType::kF32)}) {
        CheckAllClose(RunOnce(one.Build(4, {{"k", keys}, {"v", keys}}), one.inputs),
                      RunDecomposed(one.Build(), one.inputs));
      }
    }
  }
}

TEST_CASE("one causal query may be at any position, with a mask", "[anywhere]") {
  const AttentionCase one = AttentionCase({1, 1, 1, 1, 3, 2, 2}, Causal::kTopLeft)
                                .Masked(KeyPadding({2}, 3), DType::kBool);
  const Shard last{.axis = 2, .sizes = {0, 1}};
  CheckAllClose(RunOnce(one.Build(2, {{"q", last}, {"dy", last}}), one.inputs), one.Run());
}

TEST_CASE("a NaN that a query sees reaches its result and its gradients", "[anywhere]") {
  const double nan = std::nan("");
  const AttentionCase plain({1, 1, 1, 1, 2, 1, 1});
  std::vector<AttentionCase> cases = {plain};
  cases[0].inputs["q"] = Array{{1, 1, 1, 1}, {nan}}.ToTensor();
  for (const std::vector<double>& bias :
       {std::vector{nan, 0.0}, {0.5, nan}, {nan, nan}, {-kHiddenScore, 0}}) {
    cases.push_back(plain.Masked({{2}, bias}, DType::kF32));
  }
  ForEachInstructionSet([&] {
    for (const AttentionCase& one : cases) {
      for (const auto& [name, got] : one.Run()) {
        INFO(name);
        CheckClose(got, {got.shape(), std::vector(got.size(), nan)});
      }
    }
  });
}

TEST_CASE("what a mask hides has no effect, even if it is not finite", "[anywhere]") {
  const auto hides = [](int64_t query, int64_t key) { return query == 5 || key % 7 == 3; };
  const Array mask = Array::Tabulate({20, 150}, [&](const Index& i) { return hides(i[0], i[1]); });
  const AttentionCase clean = AttentionCase({1, 2, 1, 20, 150, 8, 8}).Masked(mask, DType::kBool);
  AttentionCase dirty = clean;
  for (const std::string name : {"q", "k", "v", "dy"}) {
    const Array x = Array::Of(clean.inputs.at(name));
    dirty.inputs[name] = Array::Tabulate(x.shape, [&](const Index& i) {
                           const bool of_keys = name == "k" || name == "v";
                           if (!(of_keys ? hides(0, i[2]) : hides(i[2], 0))) return x[i];
                           return i[3] % 2 == 0 ? std::nan("") : kHiddenScore;
                         }).ToTensor();
  }
  CheckAllClose(dirty.Run(), clean.Run());
}

TEST_CASE("a row whose bias is all the lowest float is uniform in both directions", "[anywhere]") {
  const TensorMap got = [] {
    AttentionCase one({1, 1, 1, 1, 4, 3, 1});
    one.inputs["v"] = Array{{1, 1, 4, 1}, {1, 2, 3, 6}}.ToTensor();
    one.inputs["dy"] = Array{{1, 1, 1, 1}, {1}}.ToTensor();
    return one.Masked(KeyPadding({0}, 4, std::numeric_limits<float>::lowest()), DType::kF32).Run();
  }();
  CheckClose(got.at("y"), {{1, 1, 1, 1}, {3}});
  CheckClose(got.at("dv"), {{1, 1, 4, 1}, {0.25, 0.25, 0.25, 0.25}});
  CheckClose(got.at("dmask"), {{1, 1, 1, 4}, {-0.5, -0.25, 0, 0.75}});
}

Graph LongAttention(int64_t positions, int64_t queries, int64_t keys, Causal causal) {
  Graph graph({{"sp", positions}});
  const auto input = [&](const char* name, int64_t length) {
    return graph.Input(name, DType::kF32, {1, 1, length, 64}, {{"sp", Shard{2}}});
  };
  const std::vector<Var> in = {input("q", queries), input("k", keys), input("v", keys)};
  const Var y = attention(in[0], in[1], in[2], {.causal = causal});
  graph.Output("y", y);
  for (const Var& gradient : grad({y}, in, {input("dy", queries)})) {
    graph.Output("d" + std::to_string(graph.outputs().size()), gradient);
  }
  return graph;
}

TEST_CASE("attention over 65,536 tokens takes little workspace, and a share of it when split") {
  constexpr int64_t kTokens = 1 << 16;
  for (const Causal causal : {Causal::kNone, Causal::kSquare}) {
    CHECK(Ok(Explain(LongAttention(1, kTokens, kTokens, causal))).workspace_bytes < 256 << 20);
    const PlanReport split = Ok(Explain(LongAttention(8, kTokens, kTokens, causal)));
    for (const PlanReport::Position& at : split.positions) CHECK(at.workspace_bytes < 64 << 20);
  }
}

TEST_CASE("one query does not move the keys of a long sequence") {
  CHECK(Ok(Explain(LongAttention(8, 1, 1 << 16, Causal::kBottomRight))).moved_bytes < 1 << 16);
}

TEST_CASE("a causal ring does not store the repeats of an expanded mask") {
  Graph graph({{"sp", 4}});
  const Var x = graph.Input("x", DType::kF32, {1, 1, 1 << 14, 8}, {{"sp", Shard{2}}});
  const Var mask = expand(graph.Input("padding", DType::kBool, {1 << 14}), {1 << 14, 1 << 14});
  graph.Output("y", attention(x, x, x, mask, {.causal = Causal::kSquare}));
  CHECK(Ok(Explain(graph)).workspace_bytes < 16 << 20);
}

TEST_CASE("keys that a whole batch shares get one gradient") {
  Graph graph;
  const Var q = graph.Input("q", DType::kF32, {256, 8, 4, 64});
  const Var k = graph.Input("k", DType::kF32, {1, 8, 4096, 64});
  graph.Output("dk", grad(sum(matmul(softmax(matmul(q, k, {.transpose_b = true})), k)), {k})[0]);
  CHECK(Ok(Explain(graph, {.threads = 2})).workspace_bytes < 32 << 20);
}

// Returns how many scores each launch of a kernel sees, in the order of the plan.
template <class Kernel>
std::vector<int64_t> VisibleScores(const Graph& graph) {
  const internal::Target target = Ok(internal::Target::For(graph.program(), {}));
  const internal::Plan plan = Ok(Schedule(Ok(Prepare(graph.program(), {}, target.mesh)),
                                          target.mesh, target.topology, target.threads))
                                  .plan;
  std::vector<int64_t> counts;
  for (const internal::Instruction& launch : plan.instructions) {
    const auto* kernel = launch.kernel.As<Kernel>();
    if (kernel == nullptr) continue;
    const int64_t keys = launch.inputs[1].shape()[2];
    int64_t& count = counts.emplace_back();
    for (int64_t i = 0; i < launch.inputs[0].shape()[2]; ++i) {
      count += std::clamp<int64_t>(i + kernel->diagonal.value_or(keys) + 1, 0, keys);
    }
  }
  return counts;
}

TEST_CASE("every position of a causal ring has the same work at every step") {
  for (const auto& [queries, keys] : {std::pair<int64_t, int64_t>{65536, 65536}, {9001, 4003}}) {
    const Graph graph = LongAttention(8, queries, keys, Causal::kBottomRight);
    for (const std::vector<int64_t>& counts :
         {VisibleScores<internal::AttentionKernel>(graph),
          VisibleScores<internal::AttentionGradKernel>(graph)}) {
      const int64_t total = std::reduce(counts.begin(), counts.end());
      REQUIRE(counts.size() == 64);
      CHECK(total == keys * (keys + 1) / 2);
      CHECK(std::ranges::max(counts) * 64 * 100 <= total * 101);
    }
  }
}

TEST_CASE("attention names the inputs that do not fit together") {
  const auto status = [](const std::vector<std::vector<Dim>>& shapes, DType last = DType::kF32,
                         Causal causal = Causal::kNone) {
    Graph graph;
    std::vector<Var> in;
    for (const std::vector<Dim>& shape : shapes) {
      const DType dtype = &shape == &shapes.back() ? last : DType::kF32;
      in.push_back(graph.Input("x" + std::to_string(in.size()), dtype, shape));
    }
    graph.Output("y", in.size() == 3 ? attention(in[0], in[1], in[2], {.causal = causal})
                                     : attention(in[0], in[1], in[2], in[3]));
    return Compile(graph).status();
  };
  const std::vector<Dim> q = {2, 6, 5, 8};
  const std::vector<Dim> k = {2, 3, 7, 8};
  CheckError(status({{6, 5, 8}, k, k}), {"attention", "[batch, heads, sequence, features]"});
  CheckError(status({q, {1, 3, 7, 8}, {1, 3, 7, 8}}), {"one batch size", "[1, 3, 7, 8]"});
  CheckError(status({q, {2, 3, 7, 9}, k}), {"as many features"});
  CheckError(status({q, k, {2, 3, 6, 8}}), {"k and v must agree"});
  CheckError(status({q, {2, 4, 7, 8}, {2, 4, 7, 8}}), {"must divide"});
  CheckError(status({q, {2, 0, 7, 8}, {2, 0, 7, 8}}), {"must divide"});
  CheckError(status({q, k, k}, DType::kF16), {"f16", "f32"});
  CheckError(status({q, k, k}, DType::kF32, Causal::kSquare), {"as many queries as keys"});
  CheckError(status({q, k, k, {5, 7}}, DType::kI64), {"mask is i64"});
  CheckError(status({q, k, k, {3, 5, 7}}), {"[3, 5, 7] does not broadcast", "[2, 6, 5, 7]"});
}

// This builds the weights from the scores, a bool mask and a bias.
using Spelling = std::function<Var(Var scores, Var mask, Var bias)>;

// The three shapes are the leading axes of the queries, of the keys and values, and of the masks.
void CheckFusesToAttention(const std::array<Shape, 3>& leading, const Spelling& weights) {
  Graph graph;
  TensorMap inputs;
  const auto input = [&](const std::string& name, Shape shape, const Shape& matrix, DType dtype) {
    shape.insert(shape.end(), matrix.begin(), matrix.end());
    const Array values = Random(shape, inputs.size());
    // The mask hides all of the third query's keys.
    const auto hides = [&](const Index& i) { return i.end()[-2] == 2 || values[i] > 1; };
    inputs[name] = (IsFloat(dtype) ? values : Array::Tabulate(shape, hides)).ToTensor(dtype);
    return graph.Input(name, dtype, {shape.begin(), shape.end()});
  };
  const std::vector<Var> in = {
      input("q", leading[0], {5, 4}, DType::kF32), input("k", leading[1], {4, 7}, DType::kF32),
      input("v", leading[1], {7, 3}, DType::kF32), input("bias", leading[2], {1, 7}, DType::kF32)};
  const Var mask = input("mask", leading[2], {5, 7}, DType::kBool);
  const Var y = matmul(weights(matmul(in[0], in[1]), mask, in[3]), in[2]);
  graph.Output("y", y);
  for (const Var& gradient : grad(sum(sin(y)), in)) {
    graph.Output("d" + std::to_string(graph.outputs().size()), gradient);
  }
  const std::string nodes = Ok(Explain(graph, {}, Listings::kNodes)).nodes;
  INFO(nodes);
  CHECK(nodes.find("attention_grad(") != std::string::npos);
  CHECK(nodes.find("softmax(") == std::string::npos);
  CheckAllClose(RunOnce(graph, inputs), RunDecomposed(graph, inputs));
}

TEST_CASE("spelled-out attention is fused however it masks its scores", "[anywhere]") {
  const std::vector<Spelling> spellings = {
      [](Var s, Var, Var) { return softmax(s, {0.3, Causal::kBottomRight}); },
      [](Var s, Var mask, Var) { return softmax(s, mask, {.scale = 0.5}); },
      [](Var s, Var, Var bias) { return softmax(bias + s / 2); },
      [](Var s, Var mask, Var bias) { return softmax(s * 0.5 + bias, mask); },
      [](Var s, Var mask, Var bias) { return softmax(where(mask, kHiddenScore, s + bias) + bias); },
      [](Var s, Var mask, Var bias) { return softmax(mean(bias, {{-1}, true}) * s, mask); },
      [](Var s, Var, Var bias) { return softmax(s / exp(mean(bias)) + bias); },
      [](Var s, Var mask, Var) { return softmax(where(mask, kLowestScore, s / 2)); },
      [](Var s, Var mask, Var) { return softmax(where(logical_not(mask), s, -3.4e38)); }};
  for (const Spelling& spelling : spellings) {
    CheckFusesToAttention({{{2, 3}, {2, 3}, {2, 1}}}, spelling);
  }
}

TEST_CASE("a bias as large as the scores may come before them", "[anywhere]") {
  CheckFusesToAttention({{{3}, {3}, {3}}}, [](Var s, Var mask, Var bias) {
    return softmax(where(mask, bias, 0) + s * 0.5);
  });
}

TEST_CASE("spelled-out attention is fused whatever its leading axes", "[anywhere]") {
  for (const std::array<Shape, 3>& leading :
       std::vector<std::array<Shape, 3>>{{{{}, {}, {}}},
                                         {{{3}, {3}, {3}}},
                                         {{{3}, {}, {}}},
                                         {{{}, {2, 3}, {3}}},
                                         {{{2, 3}, {1, 3}, {2, 1}}},
                                         {{{2, 2, 3}, {2, 2, 1}, {2, 1, 1}}},
                                         {{{2, 2, 3}, {2, 2, 3}, {2, 1}}},
                                         {{{2, 3}, {2, 2, 1}, {2, 3}}},
                                         {{{2, 2, 1}, {2, 2, 1}, {2, 1}}}}) {
    CheckFusesToAttention(leading,
                          [](Var s, Var mask, Var bias) { return softmax(s + bias, mask); });
  }
}

TEST_CASE("spelled-out attention is fused when its batch shares the keys", "[anywhere]") {
  for (const Shape& keys : {Shape{1, 3}, {3}, {}}) {
    CheckFusesToAttention({{{2, 3}, keys, {}}}, [](Var s, Var, Var) { return softmax(s); });
  }
}

TEST_CASE("a finite fill keeps its meaning beside a lower score or a NaN key", "[anywhere]") {
  const auto attend = [](double fill, double last_key, double last_is_filled) {
    Graph graph;
    const auto f32 = [&](const Array& x) { return constant(graph, x.ToTensor()); };
    const Var scores = matmul(f32({{1, 1}, {1}}), f32({{1, 2}, {0, last_key}}));
    const Var mask = cast(f32({{2}, {1, last_is_filled}}), DType::kBool);
    graph.Output("y", matmul(softmax(where(mask, fill, scores)), f32({{2, 1}, {1, 5}})));
    return RunOnce(graph).at("y");
  };
  CheckClose(attend(-1e9, -2e9, 0), {{1, 1}, {1}});
  CheckClose(attend(kLowestScore, -2e9, 0), {{1, 1}, {5}});
  for (const double fill : {-1e9, kLowestScore}) {
    CheckClose(attend(fill, std::nan(""), 1), {{1, 1}, {3}});
  }
}

TEST_CASE("a learnt scale does not make f16 queries overflow", "[anywhere]") {
  Graph graph;
  const auto f16 = [&](const Array& x) { return constant(graph, x.ToTensor(DType::kF16)); };
  const Var scores = matmul(f16({{1, 1}, {700}}), f16({{1, 2}, {0.01, 0.02}}));
  graph.Output("y", matmul(softmax(scores / f16({{1}, {0.01}})), f16({{2, 1}, {1, 5}})));
  CheckClose(RunOnce(graph).at("y"), {{1, 1}, {5}});
}

TEST_CASE("spelled-out attention of a half type is fused, and stays in that type", "[anywhere]") {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    Graph graph;
    const Var x = graph.Input("x", dtype, {2, 3, 9, 16});
    const Var scores = matmul(x * 0.5, x * 0.5, {.transpose_b = true});
    graph.Output("y", matmul(cast(softmax(cast(scores, DType::kF32)), dtype), x));
    const PlanReport report = Ok(Explain(graph, {}, Listings::kNodes));
    INFO(report.nodes);
    CHECK(report.nodes.find("attention(") != std::string::npos);
    CHECK(report.nodes.find("cast(") == std::string::npos);
    const Tensor fed = Random({2, 3, 9, 16}, 1).ToTensor(dtype);
    CheckClose(RunOnce(graph, {{"x", fed}}).at("y"),
               reference::Attention(reference::Arrays(3, Array::Of(fed))),
               dtype == DType::kF16 ? 0x1p-10 : 0x1p-7);
  }
}

TEST_CASE("chosen shards split the axis that attention runs along over sp") {
  for (const int64_t axis : {1, 2}) {
    Graph graph({{"sp", 3}});
    const Var x = graph.Input("x", DType::kF32, {2, 12, 12, 8});
    const Var heads = axis == 2 ? x : transpose(x, {0, 2, 1, 3});
    graph.Output("y", attention(heads, heads, heads));
    Ok(AutoShard(graph));
    CHECK(graph.inputs()[0].placement == Placement{{"sp", Shard{axis}}});
    // The keys and the values each reach two other positions.
    CHECK(Ok(Explain(graph)).moved_bytes == int64_t{4} * 2 * 12 * 12 * 8 * sizeof(float));
  }
}

}  // namespace
}  // namespace plait::test
