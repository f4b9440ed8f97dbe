#include <atomic>
#include <cmath>
#include <thread>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/allocations.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/processes.h"

namespace plait::test {
namespace {

Tensor Number(double value) { return Array{{}, {value}}.ToTensor(); }

// Two params that swap at each run, the second gaining the id's entry of a table of ones.
Graph Swapper(const Tensor& first) {
  Graph graph({{"dp", 3}});
  const Var id = graph.Input("id", DType::kI64, {});
  const Var a =
      graph.Param("a", DType::kF32, {4}, {.placement = {{"dp", Shard{0}}}, .value = first});
  const Var b = graph.Param("b", DType::kF32, {4}, {.value = Number(10)});
  graph.Update(a, b);
  graph.Update(b, a + gather(constant(graph, Array{{2}, {1, 1}}.ToTensor()), id));
  graph.Output("a", a);
  graph.Output("b", b);
  return graph;
}

TensorMap Id(double id) { return {{"id", Array{{}, {id}}.ToTensor(DType::kI64)}}; }

TEST_CASE("updates come all at once, after a run that succeeds", "[anywhere]") {
  const Array first{{4}, {1, 2, 3, 4}};
  const Tensor users = first.ToTensor();
  const Session session = SessionOf(Swapper(users));
  Ok(session.WarmUp());
  CheckClose(Ok(session.Run(Id(0))).at("a"), first);
  CheckError(session.Run(Id(7)).status(), {"7"});
  Ok(session.WithoutUpdates().Run(Id(0)));
  const TensorMap params = Ok(session.Params());
  CheckClose(params.at("a"), {{4}, {10, 10, 10, 10}});
  CheckClose(params.at("b"), {{4}, {2, 3, 4, 5}});

  BoundRun run = Ok(session.Bind(Id(1)));
  for (int step = 0; step < 5; ++step) Ok(run.Run());
  CheckClose(Ok(session.Params()).at("a"), {{4}, {4, 5, 6, 7}});
  CheckClose(params.at("a"), {{4}, {10, 10, 10, 10}});
  CheckClose(users, first);
}

TEST_CASE("a warm run that updates allocates nothing") {
  BoundRun run = Ok(SessionOf(Swapper(Number(0))).Bind(Id(0)));
  for (int step = 0; step < 2; ++step) Ok(run.Run());
  const int64_t before = AllocationCount();
  const bool ran = run.Run().ok() && run.Run().ok();
  CHECK(AllocationCount() == before);
  CHECK(ran);
}

TEST_CASE("runs that update take turns, and readers see whole steps", "[threads]") {
  Graph graph({{"dp", 2}});
  const Var a = graph.Param("a", DType::kF32, {9999}, {{{"dp", Shard{0}}}, "", Number(0)});
  const Var b = graph.Param("b", DType::kF32, {9999}, {.value = Number(0)});
  graph.Update(a, a + constant(graph, 1));
  graph.Update(b, b - constant(graph, 1));
  graph.Output("imbalance", sum((a + b) * (a + b)));
  const Session session = SessionOf(graph, 3);
  std::atomic<int> faults = 0;
  std::vector<std::jthread> threads;
  for (const Session& mine :
       {session, session, session.WithoutUpdates(), session.WithoutUpdates()}) {
    threads.emplace_back([&faults, mine] {
      for (int step = 0; step < 100; ++step) {
        const absl::StatusOr<TensorMap> outputs = mine.Run({});
        if (!outputs.ok() || *outputs->at("imbalance").data<float>() != 0) ++faults;
      }
    });
  }
  threads.clear();
  CHECK(faults == 0);
  CheckClose(Ok(session.Params()).at("a"), {{9999}, std::vector<double>(9999, 200)}, 0);
}

TEST_CASE("a bad update or optimiser is refused with the cause") {
  const auto refusal = [](const std::string& rest) {
    const absl::StatusOr<Graph> graph = ParseGraph(R"({"plait": 1,
        "inputs": [{"name": "x", "dtype": "f32", "shape": []}],
        "params": [{"name": "weight", "dtype": "f32", "shape": [2], "value": 0}],
        "outputs": ["x"], )" + rest + "}");
    return graph.ok() ? Compile(*graph).status() : graph.status();
  };
  const auto sgd = [](const std::string& rest) {
    return R"("nodes": [{"op": "sgd", "out": ["norm"], )" + rest + "}]";
  };
  CheckError(refusal(R"("updates": {"wieght": "x"})"), {"updates", "wieght", "weight"});
  CheckError(refusal(R"("updates": {"weight": "x"})"), {"weight (param)", "f32[2]", "x is f32[]"});
  CheckError(refusal(R"("recompute": [{"from": ["weight"], "to": ["x"]}])"), {"a later one"});
  CheckError(refusal(sgd(R"("in": ["x", "x"], "lr": 1)")), {"norm (sgd)", "x is not a param"});
  CheckError(refusal(sgd(R"("in": ["x", "weight"], "lr": -1)")), {"norm (sgd)", "lr cannot be -1"});
  CheckError(refusal(sgd(R"("in": ["x", "weight", "weight"], "lr": 1)")), {"weight", "twice"});
  CheckError(refusal(sgd(R"("in": ["weight", "weight"], "lr": 1)")), {"norm (sgd)", "one scalar"});
}

struct Recipe {
  bool adam;
  DescentOptions descent;
  double momentum = 0;
};

// The loss is half the sum of (x * w + b)^2, over 5 rows of x.
Graph Regression(const Recipe& recipe, std::vector<MeshAxis> mesh) {
  Graph graph(std::move(mesh));
  const Var x = redistribute(constant(graph, Random({5, 3, 7}, 1).ToTensor()), {{"dp", Shard{0}}});
  const Var w =
      graph.Param("w", DType::kF32, {3, 7}, {{{"tp", Shard{1}}}, "", Random({3, 7}, 2).ToTensor()});
  const Var b = graph.Param("b", DType::kF32, {}, {.value = Number(0.5)});
  const Var y = x * w + b;
  const Var loss = sum(y * y) * constant(graph, 0.5);
  graph.Output("norm", recipe.adam ? adamw(loss, {w, b}, recipe.descent)
                                   : sgd(loss, {w, b}, recipe.descent, {recipe.momentum}));
  return graph;
}

// The same in f64, by the formulas that PyTorch documents. The last value is b.
std::vector<double> Trained(const Recipe& recipe, const std::vector<double>& rates) {
  const std::vector<double> x = Array::Of(Random({5, 3, 7}, 1).ToTensor()).values;
  std::vector<double> p = Array::Of(Random({3, 7}, 2).ToTensor()).values;
  p.push_back(0.5);
  std::vector<double> m(22);
  std::vector<double> v(22);
  for (int t = 1; const double rate : rates) {
    std::vector<double> g(22);
    for (size_t i = 0; i < x.size(); ++i) {
      const double y = x[i] * p[i % 21] + p[21];
      g[i % 21] += y * x[i];
      g[21] += y;
    }
    double squares = 0;
    for (const double part : g) squares += part * part;
    const double limit = recipe.descent.clip_norm;
    const double clip = limit == 0 ? 1 : std::min(1.0, limit / (std::sqrt(squares) + 1e-6));
    for (size_t i = 0; i < p.size(); ++i) {
      const double decay = i < 21 || recipe.descent.decay_vectors ? recipe.descent.weight_decay : 0;
      if (!recipe.adam) {
        p[i] -= rate * (m[i] = recipe.momentum * m[i] + clip * g[i] + decay * p[i]);
        continue;
      }
      m[i] = 0.9 * m[i] + 0.1 * clip * g[i];
      v[i] = 0.999 * v[i] + 0.001 * std::pow(clip * g[i], 2);
      p[i] -= rate * (decay * p[i] + m[i] / (1 - std::pow(0.9, t)) /
                                         (std::sqrt(v[i] / (1 - std::pow(0.999, t))) + 1e-8));
    }
    ++t;
  }
  return p;
}

TensorMap Train(const Session& session, int steps) {
  for (int step = 0; step < steps; ++step) Ok(session.Run({}));
  return Ok(session.Params());
}

void CheckTrained(const TensorMap& params, std::vector<double> want) {
  CheckClose(params.at("b"), {{}, {want.back()}}, 3e-6);
  want.pop_back();
  CheckClose(params.at("w"), {{3, 7}, want}, 3e-6);
}

Recipe FullAdamW() {
  return {true,
          {.lr = 0.06,
           .weight_decay = 0.1,
           .decay_vectors = false,
           .clip_norm = 9,
           .warmup_steps = 2,
           .total_steps = 5,
           .state_placement = {{"dp", Shard{0}}}}};
}
std::vector<double> FullAdamWRates() { return {0.03, 0.06, 0.06, 0.04, 0.02, 0}; }

TEST_CASE("optimisers follow their formulas on any mesh", "[anywhere]") {
  const std::vector<std::pair<Recipe, std::vector<double>>> recipes = {
      {{false, {.lr = 0.01}}, std::vector(6, 0.01)},
      {{false, {.lr = 0.01, .weight_decay = 0.3, .clip_norm = 20}, 0.9}, std::vector(6, 0.01)},
      {{true, {.lr = 0.1, .weight_decay = 0.2}}, std::vector(6, 0.1)},
      {FullAdamW(), FullAdamWRates()}};
  for (const auto& [recipe, rates] : recipes) {
    for (const auto& [dp, tp] : {std::pair{1, 1}, {4, 1}, {2, 3}}) {
      INFO("adam " << recipe.adam << " on " << dp << " x " << tp);
      CheckTrained(Train(SessionOf(Regression(recipe, {{"dp", dp}, {"tp", tp}})), 6),
                   Trained(recipe, rates));
    }
  }
}

TEST_CASE("state that is split over dp takes less memory and no more traffic") {
  Recipe recipe = FullAdamW();
  const PlanReport split = Ok(Explain(Regression(recipe, {{"dp", 3}, {"tp", 1}})));
  recipe.descent.state_placement = {};
  const PlanReport whole = Ok(Explain(Regression(recipe, {{"dp", 3}, {"tp", 1}})));
  // Two moments, each with room for its update, keep 7 of 21 values.
  CHECK(whole.positions[0].param_bytes - split.positions[0].param_bytes == int64_t{2} * 2 * 14 * 4);
  CHECK(split.moved_bytes <= whole.moved_bytes + 64);
  CHECK(split.moves.back().node.ends_with("w (update)"));
  CHECK(split.moves.back().from == Placement{{"dp", Shard{0}}});
}

TEST_CASE("a param of a half type does not lose small steps", "[anywhere]") {
  Graph graph;
  const Var w = graph.Param("w", DType::kBF16, {3}, {.value = Number(1)});
  graph.Output("norm", sgd(sum(w), {w}, {.lr = 0x1p-12}));
  CheckClose(Train(SessionOf(graph), 64).at("w"), {{3}, std::vector(3, 1 - 0x1p-6)}, 0);
}

TEST_CASE("training goes on from a checkpoint on another mesh, and in other processes",
          "[threads]") {
  const ScratchFolder folder;
  const Session first = SessionOf(Regression(FullAdamW(), {{"dp", 2}, {"tp", 3}}));
  Train(first, 2);
  Ok(first.Save(folder / "two.safetensors"));
  const Graph graph = Regression(FullAdamW(), {{"dp", 3}, {"tp", 1}});
  for (const absl::Status& status : InProcesses(2, [&](const Processes& processes) {
         const Session second =
             Ok(Compile(graph, {.checkpoint = folder / "two.safetensors", .processes = processes}));
         Train(second, 3);
         return second.Save(folder / "five.safetensors");
       })) {
    Ok(status);
  }
  CheckTrained(Train(Ok(Compile(graph, {.checkpoint = folder / "five.safetensors"})), 1),
               Trained(FullAdamW(), FullAdamWRates()));
}

TEST_CASE("a saved file has the stored shapes, the unused tensors and both params of one key") {
  const ScratchFolder folder;
  const Array stored = Random({2, 6}, 1);
  Ok(SaveSafetensors(folder / "old.safetensors", {{"w", stored.ToTensor()}, {"unused", Number(3)}},
                     {{"format", "pt"}, {"plait.step", "7"}}));
  Graph graph;
  graph.SetWeights(folder / "old.safetensors");
  graph.Output("y", graph.Param("teacher", DType::kF32, {2, 6}, {.key = "w"}));
  const Var student = graph.Param("student", DType::kF32, {2, 3, 2}, {.key = "w"});
  graph.Update(student, -student);
  const Session session = SessionOf(graph);
  Ok(session.Run({}));
  Ok(SaveSafetensors(folder / "old.safetensors", {{"another's", Number(0)}}));
  Ok(session.Save(folder / "all.safetensors"));
  Ok(session.Save(folder / "new.safetensors", {.weights_only = true}));

  const TensorFile all = Ok(TensorFile::Open(folder / "all.safetensors"));
  CHECK(all.names() == std::vector<std::string>{"student", "unused", "w"});
  CHECK(all.metadata() == Metadata{{"format", "pt"}, {"plait.checkpoint", "1"}});
  CheckClose(Ok(all.Read("w")), stored);
  const TensorFile weights = Ok(TensorFile::Open(folder / "new.safetensors"));
  CHECK(weights.names() == std::vector<std::string>{"plait.param.teacher", "unused", "w"});
  CheckClose(Ok(weights.Read("plait.param.teacher")), stored);
  CHECK(weights.metadata() == Metadata{{"format", "pt"}, {"plait.weights", "1"}});
  CheckClose(Ok(weights.Read("w")),
             Array::Tabulate({2, 6}, [&](const Index& i) { return -stored[i]; }));
}

TEST_CASE("recomputed spans give the same bits in less workspace", "[anywhere]") {
  const auto deep = [](bool recompute) {
    Graph graph({{"dp", 2}});
    const Var x = graph.Input("x", DType::kF32, {64, 32}, {{"dp", Shard{0}}});
    const Var w = graph.Input("w", DType::kF32, {32, 32});
    Var y = x;
    for (int block = 0; block < 6; ++block) {
      const Var start = y;
      for (int layer = 0; layer < 6; ++layer) y = sin(matmul(y, w));
      if (recompute) graph.Recompute({start}, {y});
    }
    graph.Output("dx", grad(sum(y), {x})[0]);
    return graph;
  };
  const TensorMap inputs = {{"x", Random({64, 32}, 1).ToTensor()},
                            {"w", Random({32, 32}, 2, -0.3, 0.3).ToTensor()}};
  CHECK(SameBits(RunOnce(deep(true), inputs).at("dx"), RunOnce(deep(false), inputs).at("dx")));
  // Each thread has scratch of its own, which is not small beside these tensors.
  const auto workspace = [&](bool recompute) {
    return Ok(Explain(deep(recompute), {.threads = 1})).workspace_bytes;
  };
  CHECK(3 * workspace(true) < workspace(false));
}

}  // namespace
}  // namespace plait::test
