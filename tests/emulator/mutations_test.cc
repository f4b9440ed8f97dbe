// Tests that the emulated GPUs expose a missing wait or barrier, so that passing on them counts.
#include <algorithm>
#include <filesystem>
#include <fstream>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/emulator/fixture.h"

namespace plait::test {
namespace {

// Returns whether the mutation gives a wrong result, an error or a violation under any seed.
bool IsCaught(const SessionOptions& options, const Graph& graph, unsigned seeds,
              const std::function<void(unsigned)>& mutate) {
  const TensorMap feeds = RandomFeeds(graph);
  emulator::Reset();
  const TensorMap want = RunOn(options, graph, feeds);
  for (unsigned seed = 0; seed < seeds; ++seed) {
    emulator::Reset(seed);
    controls().collect_violations = true;
    mutate(seed);
    const absl::StatusOr<TensorMap> got = Ok(Compile(graph, options)).Run(feeds);
    if (!got.ok() || !SameBits(*got, want) || !tally().violations.empty()) return true;
  }
  return false;
}

TEST_CASE_METHOD(FreshMachine, "ignoring any one event wait is caught", "[emulated]") {
  // The copy waits for its source, its reader for it, and the third value for the first's bytes.
  Graph graph({{"w", 2}});
  const Var first = -graph.Input("x", DType::kF32, {64}, Placement::Pinned(0));
  graph.Output("copied", exp(copy(first, 1)));
  graph.Output("later", softmax(softmax(softmax(first))));
  for (const auto& [options, waits] : std::vector<std::pair<SessionOptions, int>>{
           {{.devices = {"cuda:0", "cuda:1"}, .cuda = {Transport::kCopy}}, 3},
           {{.devices = {"cuda:0", "cuda:1"}, .cuda = {Transport::kNccl}}, 3},
           {{.devices = {"cuda:0"}, .cuda = {.capture = Capture::kNever}}, 3}}) {
    REQUIRE_FALSE(IsCaught(options, graph, 100, [](unsigned /*seed*/) {}));
    REQUIRE(tally().waits == waits);
    for (int wait = 1; wait <= waits; ++wait) {
      INFO("wait " << wait << " of " << waits);
      CHECK(IsCaught(options, graph, 100,
                     [&](unsigned /*seed*/) { controls().ignored_wait = wait; }));
    }
  }
}

// Returns the barriers in the CUDA sources, as the emulator names them.
std::set<std::string> BarriersInSources() {
  std::set<std::string> sites;
  for (const char* layer : {"runtime", "ops"}) {
    for (const auto& entry : std::filesystem::recursive_directory_iterator(layer)) {
      const std::filesystem::path& path = entry.path();
      std::ifstream file(path);
      int number = 0;
      for (std::string line;
           path.extension().string().starts_with(".cu") && std::getline(file, line);) {
        ++number;
        if (line.find("__sync") == std::string::npos) continue;
        sites.insert((path.parent_path().filename() / path.filename()).string() + ":" +
                     std::to_string(number));
      }
    }
  }
  return sites;
}

// Some barriers matter only when a block loops more than once, which takes this much work.
std::vector<Graph> GraphsWithBarriers() {
  std::vector<Graph> graphs(10);
  graphs[0].Output("y", softmax(graphs[0].Input("x", DType::kF32, {2, 4096})));
  graphs[1].Output("y", sum(graphs[1].Input("x", DType::kF32, {1100, 16, 128}), {{1}}));
  const Var features = graphs[2].Input("x", DType::kF32, {130, 1});
  graphs[2].Output("y",
                   clip_loss(features, features, constant(graphs[2], 1.0), {LossReduction::kNone}));
  graphs[3].Output("y", -slice(graphs[3].Input("x", DType::kF16, {563'200}), {.start = 1}));
  graphs[4].Output("y", transpose(graphs[4].Input("x", DType::kF32, {300, 16, 8}), {0, 2, 1}));
  const Var integers = graphs[5].Input("x", DType::kI64, {40, 40});
  graphs[5].Output("y", matmul(integers, integers));
  const Var table = graphs[6].Input("table", DType::kF32, {2});
  const Var rows = gather(table, graphs[6].Input("ids", DType::kI64, {500}));
  // Unwritten shared memory reads as the position -1, which must give a wrong sum, not a crash.
  const Var dy = slice(graphs[6].Input("dy", DType::kF32, {501}), {.start = 1});
  graphs[6].Output("y", grad({rows}, {table}, {dy})[0]);
  // The heads are wider than a tile. A few values are NaN, and only some queries see each.
  const Var queries = graphs[7].Input("q", DType::kF32, {1, 2, 70, 68});
  const Var keys = graphs[7].Input("k", DType::kF32, {1, 1, 40, 68});
  const Var values = log(graphs[7].Input("v", DType::kF32, {1, 1, 40, 68}) + 1.99);
  const Var mixed = attention(queries, keys, values, {.causal = Causal::kTopLeft});
  const std::vector<Var> gradients = grad({mixed}, {keys, values}, {queries});
  graphs[7].Output("y", mixed);
  graphs[7].Output("dk", gradients[0]);
  graphs[7].Output("dv", gradients[1]);
  // A block that owns keys sweeps over the queries of one head after another.
  const Var heads = graphs[8].Input("q", DType::kF32, {1, 2, 20, 4});
  const Var shared = graphs[8].Input("k", DType::kF32, {1, 1, 40, 4});
  graphs[8].Output("dk", grad({attention(heads, shared, shared)}, {shared}, {heads})[0]);
  const Quantized<Var> matrix{graphs[9].Input("values", DType::kU8, {260, 9, 8, 16, 4}),
                              graphs[9].Input("scales", DType::kF32, {260, 1, 16}),
                              graphs[9].Input("zero", DType::kU8, {})};
  graphs[9].Output("y", quantized_matmul(graphs[9].Input("x", DType::kF32, {1, 288}), matrix));
  return graphs;
}

TEST_CASE_METHOD(FreshMachine, "ignoring any one barrier is caught", "[emulated]") {
  const SessionOptions options{.devices = SomeGpus()};
  std::set<std::string> caught;
  for (const Graph& graph : GraphsWithBarriers()) {
    emulator::Reset();
    RunOn(options, graph, RandomFeeds(graph));
    for (const std::string& barrier : std::set(tally().barriers)) {
      const auto ignore = [&](unsigned seed) {
        controls().threads =
            seed == 0 ? emulator::Controls::Order::kRising : emulator::Controls::Order::kFalling;
        controls().ignored_barrier = barrier;
      };
      if (!caught.contains(barrier) && IsCaught(options, graph, 2, ignore)) caught.insert(barrier);
    }
  }
  CHECK(caught.size() > 3);
  CHECK(caught == BarriersInSources());
}

}  // namespace
}  // namespace plait::test
