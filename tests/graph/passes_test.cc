#include <algorithm>
#include <map>

#include <catch2/catch_test_macros.hpp>

#include "plait/graph/schedule/schedule.h"
#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

std::string NodesOf(const Graph& graph) { return Ok(Explain(graph, {}, Listings::kNodes)).nodes; }

int Occurrences(const std::string& text, const std::string& word) {
  int count = 0;
  for (size_t at = text.find(word); at != std::string::npos; at = text.find(word, at + 1)) ++count;
  return count;
}

TEST_CASE("dead and repeated nodes are dropped") {
  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {3});
  exp(x);
  graph.Output("y", (sin(x).Named("s") + sin(x)).Named("t") * softmax(x, {2}).Named("p") *
                        softmax(x, {3}).Named("q"));
  const std::string nodes = NodesOf(graph);
  CHECK(Occurrences(nodes, "exp(") == 0);
  CHECK(Occurrences(nodes, "sin(") == 1);
  CHECK(Occurrences(nodes, "softmax(") == 2);
}

TEST_CASE("a partial var is summed once, however many read it") {
  Graph graph({{"w", 2}});
  const Var total =
      sum(graph.Input("x", DType::kF32, {4, 3}, {{"w", Shard{0}}}), {{0}}).Named("total");
  graph.Output("a", exp(total));
  graph.Output("b", sin(total));
  CHECK(NodesOf(graph) ==
        R"(total f32[3] {w: partial} = sum(x) axes=[0] keepdims=false
total' f32[3] = reshard(total)
a f32[3] = exp(total')
b f32[3] = sin(total')
)");
}

TEST_CASE("a tensor-parallel block costs one all-reduce in each direction") {
  Graph graph({{"tp", 2}});
  const auto weight = [&](const char* name, int64_t axis) {
    return graph.Input(name, DType::kF32, {8, 8}, {{"tp", Shard{axis}}});
  };
  const Var x = graph.Input("x", DType::kF32, {10, 8});
  const Var y = tanh(x + matmul(silu(matmul(x, weight("gate", 1))) * matmul(x, weight("up", 1)),
                                weight("down", 0)));
  graph.Output("dx", grad(sum(y), {x})[0]);
  constexpr int64_t kAllReduce = int64_t{2} * 10 * 8 * 4;
  CHECK(Ok(Explain(graph)).moved_bytes == 2 * kAllReduce);
}

TEST_CASE("a shard on an axis that is needed whole moves to another axis") {
  Graph graph({{"w", 4}});
  graph.Output("y", softmax(graph.Input("x", DType::kF32, {8, 8}, {{"w", Shard{1}}})));
  const PlanReport plan = Ok(Explain(graph));
  CHECK(plan.outputs[0].placement == Placement{{"w", Shard{0}}});
  CHECK(plan.moved_bytes == 8 * 8 * 4 * 3 / 4);
}

TEST_CASE("a slice or a max of a sharded axis moves no more than its result") {
  Graph graph({{"w", 4}});
  const Var x = graph.Input("x", DType::kF32, {1000}, {{"w", Shard{0}}});
  graph.Output("part", slice(x, {0, 100, 700}));
  CHECK(Ok(Explain(graph)).moved_bytes == 0);
  graph.Output("largest", max(x));
  CHECK(Ok(Explain(graph)).moved_bytes == int64_t{4} * 3 * 4);
}

TEST_CASE("only what was asked for is computed") {
  const auto instructions = [](size_t wanted) {
    Graph graph;
    const std::vector<Var> in = {graph.Input("x", DType::kF32, {6, 5}),
                                 graph.Input("gamma", DType::kF32, {5})};
    graph.Output("d", grad(sum(rms_norm(in[0], in[1])), in)[wanted]);
    return Ok(Explain(graph, {}, Listings::kAll)).instructions;
  };
  // The loss itself is never summed. The one sum is that of dgamma's chunks.
  CHECK(Occurrences(instructions(0), "@0 sum") == 0);
  CHECK(Occurrences(instructions(1), "@0 sum") == 1);
  CHECK(Occurrences(instructions(1), "f32[0, 5]") == 2);  // No room for dx or dbeta.
}

TEST_CASE("gradients reach inner vars, and an unused var gets zeros") {
  Graph graph({{"w", 2}});
  const Var x = graph.Input("x", DType::kF32, {3}, {{"w", Shard{0}}});
  const Var unused = graph.Input("unused", DType::kF32, {2}, Placement::Pinned(1));
  const Var inner = x * x;
  const std::vector<Var> gradients = grad(sum(inner * inner), {x, inner, unused});
  for (size_t i = 0; i < gradients.size(); ++i) graph.Output(std::to_string(i), gradients[i]);
  const TensorMap got = RunOnce(
      graph, {{"x", Array{{3}, {1, 2, 3}}.ToTensor()}, {"unused", Random({2}, 1).ToTensor()}});
  CheckClose(got.at("0"), {{3}, {4, 32, 108}});
  CheckClose(got.at("1"), {{3}, {2, 8, 18}});
  CheckClose(got.at("2"), {{2}, {0, 0}});
  CHECK(Ok(Explain(graph)).outputs[2].placement == Placement::Pinned(1));
}

// The most bytes that are between their first use and their last at one time.
int64_t LargestLiveSet(const internal::Plan& plan) {
  std::map<int, std::pair<size_t, size_t>> lives;
  for (size_t now = 0; now < plan.instructions.size(); ++now) {
    for (const auto& operands : {plan.instructions[now].inputs, plan.instructions[now].outputs}) {
      for (const auto& operand : operands) {
        lives.try_emplace(operand.buffer, now, now).first->second.second = now;
      }
    }
  }
  std::vector<int64_t> live(plan.instructions.size());
  for (const auto& [id, life] : lives) {
    for (size_t now = life.first; now <= life.second && plan.buffers[id].in_arena(); ++now) {
      live[now] += plan.buffers[id].bytes;
    }
  }
  return std::ranges::max(live);
}

TEST_CASE("MiniLM's workspace is within a tenth of its largest set of live buffers") {
  Graph graph = Ok(LoadGraph("examples/minilm/graph.json"));
  for (const bool backward : {false, true}) {
    if (backward) {
      std::vector<Var> params;
      for (const Declaration& param : graph.params()) params.push_back(Ok(graph.Find(param.name)));
      for (const Var& gradient : grad(sum(Ok(graph.Find("embedding"))), params)) {
        graph.Output("d" + std::to_string(graph.outputs().size()), gradient);
      }
    }
    const internal::Mesh mesh = Ok(internal::Mesh::Create(graph.mesh()));
    for (const auto& [batch, length] : {std::pair{1, 16}, {3, 37}, {8, 128}, {2, 512}}) {
      const auto program = Ok(Prepare(graph.program(), {{"batch", batch}, {"seq", length}}, mesh));
      const internal::Plan plan = Ok(Schedule(program, mesh, {}, 2)).plan;
      INFO(batch << " x " << length << (backward ? " with gradients" : ""));
      CHECK(100 * plan.arena_bytes[0] / LargestLiveSet(plan) < 110);
    }
  }
}

TEST_CASE("a deep chain needs no deep recursion and no growing workspace") {
  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {});
  Var y = x;
  for (int i = 0; i < 30001; ++i) y = -y;
  graph.Output("dx", grad(y, {x})[0]);
  CheckClose(RunOnce(graph, {{"x", Array{{}, {5}}.ToTensor()}}).at("dx"), {{}, {-1}});
  CHECK(Ok(Explain(graph)).workspace_bytes <= 128);
}

}  // namespace
}  // namespace plait::test
