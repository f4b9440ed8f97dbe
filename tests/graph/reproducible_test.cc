// A reproducible run has the bits of one device. Every comparison here is exact.
#include <algorithm>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "plait/config.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/instruction_sets.h"
#include "plait/tests/support/random_graph.h"

namespace plait::test {
namespace {

absl::StatusOr<Session> CompileAnywhere(const Graph& graph, SessionOptions options) {
  options.devices = Hardware().devices;
  options.cuda = Hardware().cuda;
  return Compile(graph, Fitted(options, graph));
}

// Returns the outputs of a second run, and the params after it.
TensorMap TwoSteps(const Session& session, const TensorMap& feeds) {
  if (Ok(session.Params()).empty()) return Ok(session.Run(feeds));
  Ok(session.Run(feeds));
  TensorMap results = Ok(session.Run(feeds));
  results.merge(Ok(session.Params()));
  return results;
}

TensorMap Reproducibly(const Graph& graph, const TensorMap& feeds, SessionOptions options = {}) {
  options.reproducible = true;
  return TwoSteps(Ok(CompileAnywhere(graph, options)), feeds);
}

constexpr std::string_view kSame = "none differs";

// Returns the names of the results whose bits differ.
std::string Differences(const TensorMap& got, const TensorMap& want) {
  std::string names;
  for (const auto& [name, tensor] : want) names += SameBits(got.at(name), tensor) ? "" : name + " ";
  return names.empty() ? std::string(kSame) : names;
}

// Each seed has a mesh, threads and options of its own. A third of the graphs have sums that are
// longer than any leaf.
std::string DifferencesOnAMesh(unsigned seed, bool reproducible) {
  const bool trains = seed % 5 == 0;
  const auto make = trains ? RandomGraph::Training : RandomGraph::On;
  const int64_t longest = seed % 3 == 0 ? 1300 : 0;
  const RandomGraph single = make(1, 1, seed, longest);
  RandomGraph split = make(1 + seed / 3 % 4, 1 + seed / 12 % 3, seed, longest);
  SessionOptions options{.threads = 1, .fuse = seed % 11 != 0, .reproducible = reproducible};
  if (seed % 7 == 0) options.precision = DType::kBF16;
  const TensorMap want = TwoSteps(Ok(CompileAnywhere(single.graph, options)), single.feeds);

  options.threads = static_cast<int>(1 + seed / 2 % 4);
  options.fully_shard = trains && seed / 5 % 2 == 0;
  if (options.fully_shard) split.graph.SetMeshAxis("dp", 2);
  if (!trains && seed / 36 % 2 == 0) {
    options.micro_batch = 1 + split.feeds.at("x0").shape()[0] / (2 + seed / 72 % 4);
  }
  absl::StatusOr<Session> session = CompileAnywhere(split.graph, options);
  if (!session.ok()) {
    CheckError(session.status(), {"no node can run in micro-batches"});
    options.micro_batch = 0;
    session = CompileAnywhere(split.graph, options);
  }
  return Differences(TwoSteps(Ok(session), split.feeds), want);
}

TEST_CASE("reproducible random graphs have the bits of one device", "[anywhere]") {
  for (unsigned seed = 0; seed < RandomGraphCount(Hardware().devices.empty() ? 1 : 0.3); ++seed) {
    INFO("seed " << seed);
    CHECK(DifferencesOnAMesh(seed, /*reproducible=*/true) == kSame);
  }
}

TEST_CASE("the random graphs notice another order of sums") {
  constexpr unsigned kGraphs = 40;
  unsigned noticed = 0;
  for (unsigned seed = 0; seed < kGraphs; ++seed) {
    noticed += DifferencesOnAMesh(seed, /*reproducible=*/false) == kSame ? 0 : 1;
  }
  CHECK(noticed > kGraphs / 3);
}

TEST_CASE("reproducible random graphs have the same bits with AVX2 and AVX-512") {
  for (unsigned seed = 0; seed < RandomGraphCount(0.1); ++seed) {
    INFO("seed " << seed);
    const RandomGraph single = RandomGraph::On(1, 1, seed, 100);
    const RandomGraph split = RandomGraph::On(2, 1, seed, 100);
    const TensorMap want = Reproducibly(single.graph, single.feeds);
    ForEachInstructionSet([&] {
      if ((hwy::SupportedTargets() & ~HWY_SSE2) == 0) {
        return CheckError(Compile(split.graph, {.reproducible = true}).status(), {"AVX2"});
      }
      CHECK(Differences(Reproducibly(split.graph, split.feeds), want) == kSame);
    });
  }
}

TEST_CASE("a maximum keeps the same zero with vectors of any width") {
  Graph graph;
  graph.Output("y", max(graph.Input("x", DType::kF32, {40, 70}), {{1}}));
  Array x = Random({40, 70}, 1);
  for (double& value : x.values) value *= 0;
  const TensorMap want = RunOnce(graph, {{"x", x.ToTensor()}});
  ForEachInstructionSet(
      [&] { CHECK(Differences(RunOnce(graph, {{"x", x.ToTensor()}}), want) == kSame); });
}

TEST_CASE("attention with wide heads has the same bits for few queries as for many") {
  const auto attend = [](int64_t positions) {
    Graph graph({{"sp", positions}});
    const Var x = graph.Input("x", DType::kF32, {1, 1, 12, 400}, {{"sp", Shard{2}}});
    graph.Output("y", attention(x, x, x, {.scale = 0.01}));
    return Reproducibly(graph, {{"x", Random({1, 1, 12, 400}, 1).ToTensor()}});
  };
  CHECK(Differences(attend(4), attend(1)) == kSame);
}

TEST_CASE("split products and sums have the bits of one CPU on any devices", "[anywhere]") {
  const auto build = [](int64_t positions) {
    Graph graph({{"dp", positions}});
    const Var x = graph.Input("x", DType::kF32, {"n", 3}, {{"dp", Shard{0}}});
    const Var y = graph.Input("y", DType::kF32, {"n", 770}, {{"dp", Shard{0}}});
    graph.Output("product", matmul(x, y, {.transpose_a = true}));
    graph.Output("mean", mean(x, {{0}}));
    return graph;
  };
  const TensorMap feeds = {{"x", Random({2101, 3}, 1).ToTensor()},
                           {"y", Random({2101, 770}, 2).ToTensor()}};
  const TensorMap want = Ok(Ok(Compile(build(1))).Run(feeds));
  CHECK(Differences(Reproducibly(build(3), feeds), want) == kSame);
  CHECK(Differences(Reproducibly(build(2), feeds, {.micro_batch = 500}), want) == kSame);
}

// A language model without attention. Its products are long and wide enough for several leaves and
// tiles. On CPUs, it has enough classes for the loss to take in its last layer.
Graph TokenModel(int64_t dp, int64_t tp, DType dtype, const std::vector<int64_t>& rows = {}) {
  const int64_t classes = Hardware().devices.empty() ? 8200 : 90;
  Graph graph({{"dp", dp}, {"tp", tp}});
  std::vector<Var> params;
  const auto param = [&](const Shape& shape, const Placement& placement = {}) {
    const Tensor value = Random(shape, params.size(), -0.3, 0.3).ToTensor(dtype);
    return params.emplace_back(
        graph.Param("p" + std::to_string(params.size()), dtype, shape, {placement, "", value}));
  };
  const Var ids = graph.Input("ids", DType::kI32, {"n", 50}, {{"dp", Shard{0, 1, rows}}});
  Var x = gather(param({90, 8}, {{"tp", Shard{0}}}), ids);
  const Var up = param({8, 900}, {{"tp", Shard{1}}});
  const Var hidden = dropout(gelu(matmul(x, up) + param({900})), {.rate = 0.1});
  x = x + matmul(hidden, param({900, 8}, {{"tp", Shard{0}}}));
  const Var gamma = param({8});
  x = slice(layer_norm(x, gamma, param({8})), {1, 0, 20});
  const Var logits = matmul(x, param({8, classes}));
  const Var loss = cross_entropy(logits + param({classes}), slice(ids, {1, 1, 21}));
  graph.Output("loss", loss);
  graph.Output("norm", adamw(loss, params, {.lr = 0.01, .clip_norm = 0.1}));
  return graph;
}

TEST_CASE("training has the bits of one device across leaves, tiles and micro-batches",
          "[anywhere]") {
  const DType dtype = GENERATE(DType::kF32, DType::kBF16);
  const TensorMap feeds = {{"ids", Random({23, 50}, 1, 0, 90).ToTensor(DType::kI32)}};
  const TensorMap want = Reproducibly(TokenModel(1, 1, dtype), feeds);
  CHECK(Differences(Reproducibly(TokenModel(1, 1, dtype), feeds, {.micro_batch = 4}), want) ==
        kSame);
  CHECK(Differences(Reproducibly(TokenModel(4, 1, dtype, {1, 0, 22, 0}), feeds), want) == kSame);
  CHECK(Differences(Reproducibly(TokenModel(2, 3, dtype), feeds), want) == kSame);
  CHECK(Differences(
            Reproducibly(TokenModel(3, 2, dtype), feeds, {.micro_batch = 7, .fully_shard = true}),
            want) == kSame);
}

TEST_CASE("reproducible data parallelism moves running sums, and no activations") {
  const auto plan = [](int64_t rows, int64_t micro_batch) {
    return Ok(Explain(
        TokenModel(4, 1, DType::kF32),
        {.threads = 1, .dims = {{"n", rows}}, .micro_batch = micro_batch, .reproducible = true}));
  };
  CHECK(plan(4000, 0).moved_bytes < 2 * plan(40, 0).moved_bytes);
  CHECK(plan(640, 40).positions[3].workspace_bytes < 2 * plan(80, 40).positions[3].workspace_bytes);
}

TEST_CASE("a reproducible run refuses a mesh of CPUs and GPUs") {
  if (PLAIT_CUDA == 0) SKIP("this build has no CUDA");
  Graph graph({{"dp", 2}});
  graph.Output("y", exp(graph.Input("x", DType::kF32, {2})));
  CheckError(Explain(graph, {.devices = {"cpu", "cuda:0"}, .reproducible = true}).status(),
             {"cpu and cuda:0 round differently"});
}

}  // namespace
}  // namespace plait::test
