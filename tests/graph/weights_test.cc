// Which of a value, the weights and a checkpoint a param takes, and what is exported.
#include <filesystem>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "plait/tests/support/checks.h"
#include "plait/tests/support/processes.h"

namespace plait::test {
namespace {

Tensor Twice(double value) { return Array{{2}, {value, value}}.ToTensor(); }

// A graph file whose w comes from the weights and whose b has a value. A step takes 1 off each.
Graph Biased(const ScratchFolder& folder, const std::string& weights, int64_t positions) {
  Graph graph =
      Ok(LoadGraph(folder.Write("graph.json", R"({"plait": 1, "weights": ")" + weights + R"(",
      "mesh": [{"name": "dp", "size": 1}],
      "params": [{"name": "w", "dtype": "f32", "shape": [2]},
                 {"name": "b", "dtype": "f32", "shape": [2], "value": 0, "placement": {"dp": {"shard": 0}}}],
      "nodes": [{"op": "add", "in": ["w", "b"], "out": ["y"]},
                {"op": "sum", "in": ["y"], "out": ["loss"]},
                {"op": "sgd", "in": ["loss", "w", "b"], "out": ["norm"], "lr": 1}],
      "outputs": ["y"]})")));
  graph.SetMeshAxis("dp", positions);
  return graph;
}

void CheckParams(const Graph& graph, const std::map<std::string, double>& want) {
  const TensorMap params = Ok(SessionOf(graph).Params());
  for (const auto& [name, value] : want) {
    INFO(name);
    CHECK(Array::Of(params.at(name)).values.back() == value);
  }
}

TEST_CASE("the caller's weights win over a value, and a graph file's own do not") {
  const ScratchFolder folder;
  Ok(SaveSafetensors(folder / "foreign.st", {{"w", Twice(5)}, {"b", Twice(7)}}));
  Ok(SaveSafetensors(folder / "part.st", {{"w", Twice(6)}}));
  Graph graph = Biased(folder, "foreign.st", GENERATE(1, 3));
  const auto check = [&](double w, double b) {
    CheckParams(graph, {{"w", w}, {"b", b}});
    CheckParams(Ok(ParseGraph(Ok(FormatGraph(graph)))), {{"w", w}, {"b", b}});
  };
  check(5, 0);
  graph.SetWeights(folder / "foreign.st");
  check(5, 7);
  graph.SetWeights(folder / "part.st");
  check(6, 0);
}

TEST_CASE("what Plait saved wins over a value, but gives no optimiser its state") {
  const ScratchFolder folder;
  const int64_t positions = GENERATE(1, 3);
  Ok(SaveSafetensors(folder / "start.st", {{"w", Twice(5)}}));
  const Session session = SessionOf(Biased(folder, "start.st", positions));
  Ok(session.Run({}));
  Ok(session.Save(folder / "checkpoint.st"));
  Ok(session.Save(folder / "start.st", {.weights_only = true}));
  CHECK(Ok(TensorFile::Open(folder / "start.st")).names() == std::vector<std::string>{"b", "w"});
  for (const char* saved : {"checkpoint.st", "start.st"}) {
    CheckParams(Biased(folder, saved, positions), {{"w", 4}, {"b", -1}, {"optimiser.b.steps", 0}});
    Ok(SessionOf(Biased(folder, saved, 1)).Save(folder / "again.st", {.weights_only = true}));
    CHECK(Ok(TensorFile::Open(folder / "again.st")).names() == std::vector<std::string>{"b", "w"});
  }
}

TEST_CASE("trained params that share a key are exported, and come back, apart") {
  const ScratchFolder folder;
  Ok(SaveSafetensors(folder / "start.st", {{"k", Twice(5)}}));
  Graph graph;
  graph.SetWeights(folder / "start.st");
  const Var up = graph.Param("up", DType::kF32, {2}, {.key = "k"});
  const Var down = graph.Param("down", DType::kF32, {2}, {.key = "k"});
  graph.Update(down, -down);
  graph.Update(up, up + up);
  graph.Output("up", up);
  const Session session = SessionOf(graph);
  Ok(session.Run({}));
  Ok(session.Save(folder / "saved.st", {.weights_only = GENERATE(false, true)}));
  graph.SetWeights(folder / "saved.st");
  CheckParams(graph, {{"k", 10}, {"down", -5}});
}

TEST_CASE(
    "a graph of values exports them all, and refuses weights that are absent or give nothing") {
  const ScratchFolder folder;
  Graph graph;
  const Var w = graph.Param("w", DType::kF32, {2}, {.value = Twice(1)});
  const Var frozen = graph.Param("frozen", DType::kF32, {2}, {.value = Twice(3)});
  graph.Output("norm", adamw(sum(w * frozen), {w}, {}));
  Ok(SessionOf(graph).Save(folder / "all.st", {.weights_only = true}));
  CHECK(Ok(TensorFile::Open(folder / "all.st")).names() == std::vector<std::string>{"frozen", "w"});

  graph.SetWeights(folder / "other.st");
  CheckError(Compile(graph).status(), {"other.st"});
  Ok(SaveSafetensors(folder / "other.st", {{"model.w", Twice(2)}}));
  CheckError(Compile(graph).status(), {"other.st", "no tensor for any param"});
  Ok(SaveSafetensors(folder / "other.st", {{"w", Random({3}, 1).ToTensor()}}));
  CheckError(Compile(graph).status(), {"w (param)", "[3]"});
  Ok(SaveSafetensors(folder / "other.st", {{"w", Twice(2)}}, {{"plait.weights", "2"}}));
  CheckError(Compile(graph).status(), {"other.st", "version 2"});
}

TEST_CASE("saving keeps the stored tensors that were not trained, and restores every param") {
  const ScratchFolder folder;
  const Tensor precise = Array{{2}, {1.2345678, 1e5}}.ToTensor();
  const std::string path = folder / "weights.st";
  Ok(SaveSafetensors(path, {{"w", Twice(5)}, {"half", precise}, {"shadowed", Twice(7)}}));
  Graph graph({{"dp", GENERATE(1, 3)}});
  graph.SetWeights(path);
  const Var student = graph.Param("student", DType::kF32, {2}, {.key = "w"});
  graph.Param(GENERATE("teacher", "w"), DType::kF32, {2}, {.key = "w"});
  graph.Param("half", DType::kF16, {2}, {{{"dp", Shard{0}}}});
  graph.Param("shadowed", DType::kF32, {2}, {.value = Twice(0)});
  graph.Update(student, student + student);
  graph.Output("student", student);
  const Session session = SessionOf(graph);
  Ok(session.Run({}));
  const bool exports = GENERATE(false, true);
  for (int round = 0; round < 2; ++round) {
    Ok((round == 0 ? session : SessionOf(graph)).Save(path, {.weights_only = exports}));
    const TensorFile saved = Ok(TensorFile::Open(path));
    CHECK(SameBits(Ok(saved.Read("half")), precise));
    CHECK(SameBits(Ok(saved.Read("shadowed")), Twice(7)));
    if (exports) CHECK(SameBits(Ok(saved.Read("w")), Twice(10)));
    const TensorMap loaded = Ok(SessionOf(graph).Params());
    for (const auto& [name, want] : Ok(session.Params())) CHECK(SameBits(loaded.at(name), want));
  }
}

TEST_CASE("a graph that only resumes exports what the checkpoint had trained") {
  const ScratchFolder folder;
  Ok(SaveSafetensors(folder / "start.st", {{"w", Twice(5)}}));
  const Session training = SessionOf(Biased(folder, "start.st", 1));
  Ok(training.Run({}));
  Ok(training.Save(folder / "checkpoint.st"));
  for (const char* weights : {"start.st", "checkpoint.st"}) {
    Graph graph;
    graph.SetWeights(folder / weights);
    const Var w = graph.Param("w", DType::kF32, {2});
    graph.Output("y", w + graph.Param("b", DType::kF32, {2}, {.value = Twice(0)}));
    Ok(Ok(Compile(graph, {.checkpoint = folder / "checkpoint.st"}))
           .Save(folder / "export.st", {.weights_only = true}));
    CHECK(Ok(TensorFile::Open(folder / "export.st")).names() == std::vector<std::string>{"b", "w"});
    graph.SetWeights(folder / "export.st");
    CheckParams(graph, {{"w", 4}, {"b", -1}});
  }
}

TEST_CASE("weights that are touched or emptied during training cost no trained param") {
  const ScratchFolder folder;
  const std::string path = folder / "start.st";
  Ok(SaveSafetensors(path, {{"w", Twice(5)}, {"unused", Twice(9)}}));
  const Session session = SessionOf(Biased(folder, "start.st", 1));
  Ok(session.Run({}));
  std::filesystem::last_write_time(path,
                                   std::filesystem::last_write_time(path) + std::chrono::hours(1));
  Ok(session.Save(folder / "export.st", {.weights_only = true}));
  CHECK(Ok(TensorFile::Open(folder / "export.st")).Has("unused"));
  std::filesystem::resize_file(path, 0);
  Ok(session.Save(folder / "export.st", {.weights_only = true}));
  CheckParams(Biased(folder, "export.st", 1), {{"w", 4}, {"b", -1}});
}

// Trains w with AdamW, or else with SGD and momentum.
Graph Descending(bool adam, double lr) {
  Graph graph;
  const Var w = graph.Param("w", DType::kF32, {2}, {.value = Twice(1)});
  graph.Output("norm", adam ? adamw(sum(w), {w}, {.lr = lr}) : sgd(sum(w), {w}, {.lr = lr}, {0.5}));
  return graph;
}

TEST_CASE("one optimiser does not resume from the state of the other") {
  const ScratchFolder folder;
  const bool adam = GENERATE(false, true);
  Ok(SessionOf(Descending(adam, 1)).Save(folder / "checkpoint.st"));
  CheckError(Compile(Descending(!adam, 1), {.checkpoint = folder / "checkpoint.st"}).status(),
             {"optimiser.w.variance"});
}

TEST_CASE("processes whose optimisers differ all hear so", "[threads]") {
  const auto compile = [](const Processes& processes) {
    return Compile(Descending(true, 1 + processes.rank()), {.processes = processes}).status();
  };
  for (const absl::Status& status : InProcesses(2, compile)) {
    CheckError(status, {"processes differ", "lr=1.0", "lr=2.0"});
  }
}

TEST_CASE("processes whose weights or checkpoints differ all hear so", "[threads]") {
  const ScratchFolder folder;
  const auto file = [&](const std::string& name, const Array& w, const Array& b) {
    Ok(SaveSafetensors(folder / name, {{"w", w.ToTensor()}, {"b", b.ToTensor()}}));
    return folder / name;
  };
  const Array usual{{3}, {1, 2, 3}};
  const std::string same = file("same.st", usual, usual);
  const int count = GENERATE(2, 3, 4);
  const auto compile = [&](const std::string& odd_weights, const std::string& odd_checkpoint = "",
                           const std::string& checkpoint = "") {
    return InProcesses(count, [&](const Processes& processes) {
      const bool odd = processes.rank() == 1;
      Graph graph({{"tp", 3}});
      graph.SetWeights(odd ? odd_weights : same);
      const Var w = graph.Param("w", DType::kF32, {3}, {.placement = {{"tp", Shard{0}}}});
      graph.Output("y", w + graph.Param("b", DType::kF32, {3}));
      return Compile(graph,
                     {.checkpoint = odd ? odd_checkpoint : checkpoint, .processes = processes})
          .status();
    });
  };
  const auto check = [](const std::vector<absl::Status>& statuses, const std::string& cause) {
    for (const absl::Status& status : statuses) CheckError(status, {"processes differ", cause});
  };
  for (const absl::Status& status : compile(file("copy.st", usual, usual))) Ok(status);
  const std::string other_b = file("b.st", usual, {{3}, {1, 2, 4}});
  check(compile(other_b), "b (param)");
  check(compile(same, other_b, same), "b (param)");
  check(compile(same, "", same), "whether they resume");
  // This differs only in the piece that rank 1 holds, which no other process uses.
  const Array other_w = count == 2 ? Array{{3}, {1, 2, 0}} : Array{{3}, {1, 0, 3}};
  check(compile(file("w.st", other_w, usual)), "w (param)");
}

}  // namespace
}  // namespace plait::test
