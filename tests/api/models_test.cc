// Models as parts of a graph, patterns of params, and exports against a checkpoint.
#include <catch2/catch_test_macros.hpp>

#include "plait/plait.h"
#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

constexpr DType kFloat = DType::kF32;

Tensor Filled(Shape shape, std::vector<float> values) {
  return Ok(Tensor::Of(std::move(shape), std::move(values)));
}

std::vector<float> ValuesOf(const Tensor& tensor) { return Ok(tensor.Values<float>()); }

std::vector<std::string> NamesOf(const std::vector<Var>& vars) {
  std::vector<std::string> names(vars.size());
  std::ranges::transform(vars, names.begin(), &Var::name);
  return names;
}

// y is x w, flattened by a formula of the model's own dim.
constexpr const char* kLinear = R"({"plait": 1, "weights": "linear.safetensors",
  "dims": {"rows": {"max": 3}},
  "inputs": [{"name": "x", "dtype": "f32", "shape": ["rows", 2]}],
  "params": [{"name": "w", "dtype": "f32", "shape": [2, 3], "key": "fc"}],
  "nodes": [{"op": "matmul", "in": ["x", "w"], "out": ["product"]},
            {"op": "reshape", "in": ["product"], "out": ["y"], "shape": ["=3*rows"]}],
  "outputs": ["y", "product"]})";

std::string WriteLinear(const ScratchFolder& folder) {
  Ok(SaveSafetensors(folder / "linear.safetensors", {{"fc", Filled({2, 3}, {1, 2, 3, 4, 5, 6})}}));
  return folder.Write("linear.json", kLinear);
}

TEST_CASE("a model that is used twice has one set of weights, and sizes of its own each time") {
  const ScratchFolder folder;
  WriteLinear(folder);
  const std::string path = folder.Write("twice.json", R"({"plait": 1,
    "inputs": [{"name": "a", "dtype": "f32", "shape": ["n", 2]},
               {"name": "b", "dtype": "f32", "shape": ["rows", 2]}],
    "nodes": [{"op": "model", "file": "linear.json", "name": "m", "in": ["a"], "out": ["p"]},
              {"op": "model", "file": "./linear.json", "name": "m", "in": ["b"], "out": ["q"]},
              {"op": "concat", "in": ["p", "q"], "out": ["both"], "axis": 0},
              {"op": "sum", "in": ["both"], "out": ["loss"]},
              {"op": "sgd", "in": ["loss"], "params": ["m.*"], "out": ["norm"], "lr": 1}],
    "outputs": ["both"]})");
  const Graph graph = Ok(LoadGraph(path));
  Ok(SaveGraph(graph, folder / "flat.json"));
  for (const std::string& file : {path, folder / "flat.json"}) {
    const Session session = Ok(Compile(Ok(LoadGraph(file))));
    const TensorMap fed = {{"a", Filled({1, 2}, {1, 0})}, {"b", Filled({2, 2}, {0, 1, 1, 1})}};
    CHECK(ValuesOf(Ok(session.Run(fed)).at("both")) ==
          std::vector<float>{1, 2, 3, 4, 5, 6, 5, 7, 9});
    Ok(ExportModel(session, folder / "tuned.safetensors", {.model = "m"}));
    const TensorFile tuned = Ok(TensorFile::Open(folder / "tuned.safetensors"));
    CHECK(tuned.names() == std::vector<std::string>{"fc"});
    CHECK(ValuesOf(Ok(tuned.Read("fc"))) == std::vector<float>{-1, 0, 1, 2, 3, 4});
    const Tensor four = Filled({4, 2}, std::vector<float>(8));
    CheckError(session.Run({{"a", four}, {"b", fed.at("b")}}).status(), {"\"n\"", "at most 3"});
  }
}

TEST_CASE("the weights that a graph file names win over those of its models") {
  const ScratchFolder folder;
  WriteLinear(folder);
  Ok(SaveSafetensors(folder / "own.safetensors", {{"m.fc", Filled({2, 3}, {9, 8, 7, 0, 0, 0})}}));
  const Graph graph = Ok(LoadGraph(folder.Write("g.json", R"({"plait": 1,
    "weights": "own.safetensors", "inputs": [{"name": "a", "dtype": "f32", "shape": [1, 2]}],
    "nodes": [{"op": "model", "file": "linear.json", "name": "m", "in": ["a"], "out": ["y"]}],
    "outputs": ["y"]})")));
  CHECK(ValuesOf(RunOnce(graph, {{"a", Filled({1, 2}, {1, 1})}}).at("y")) ==
        std::vector<float>{9, 8, 7});
}

TEST_CASE("a model that does not suit its place is refused, and leaves the graph as it was") {
  const ScratchFolder folder;
  const std::string file = WriteLinear(folder);
  Graph graph;
  const Var x = graph.Input("x", kFloat, {"n", 2});
  const auto refused = [&](const std::vector<Var>& inputs, const std::vector<std::string>& words) {
    CheckError(AddModel(graph, file, "m", inputs).status(), words);
    CHECK((graph.params().empty() && graph.models().empty()));
  };
  refused({x, x}, {"takes [x]", "2 inputs"});
  refused({graph.Input("wide", kFloat, {"n", "width"})}, {"input x", "wide", "declare that size"});
  refused({graph.Input("ids", DType::kI64, {"n", 2})}, {"ids", "cast"});
  refused({graph.Input("long", kFloat, {4, 2})}, {"at most 3"});

  Ok(AddModel(graph, file, "m", {x}));
  CheckError(AddModel(graph, folder.Write("other.json", kLinear), "m", {x}).status(),
             {"\"m\"", "linear.json"});
  CheckError(AddModel(graph, Ok(LoadGraph(file)), "other", {x}).status(), {"linear.safetensors"});
  CheckError(LoadGraph(folder.Write("loop.json", R"({"plait": 1, "outputs": ["y"],
    "nodes": [{"op": "model", "file": "loop.json", "name": "m", "out": ["y"]}]})"))
                 .status(),
             {"contains itself"});

  Graph trains;
  const Var w = trains.Param("w", kFloat, {2});
  trains.Output("norm", sgd(sum(w), {w}, {}));
  CheckError(AddModel(graph, trains, "t", {}).status(), {"optimisers"});
}

TEST_CASE("a pattern leaves out scalars, buffers and what the loss does not depend on") {
  Graph graph = Ok(ParseGraph(R"({"plait": 1, "params": [
      {"name": "m.val_1", "alias": "m.fc.weight", "dtype": "f32", "shape": [2]},
      {"name": "m.fc.bias", "dtype": "f32", "shape": [2]},
      {"name": "m.scale", "dtype": "f32", "shape": []},
      {"name": "m.mean", "dtype": "f32", "shape": [2], "buffer": true},
      {"name": "m.unused", "dtype": "f32", "shape": [2]},
      {"name": "m.ids", "dtype": "i64", "shape": [2]}], "outputs": ["m.ids"]})"));
  const auto param = [&](const char* name) { return Ok(graph.Find(name)); };
  const Var loss = sum(param("m.val_1") * param("m.scale") + param("m.fc.bias") - param("m.mean"));
  using Names = std::vector<std::string>;
  CHECK(NamesOf(Ok(MatchParams(loss, {"m.fc.*"}))) == Names{"m.val_1", "m.fc.bias"});
  CHECK(NamesOf(Ok(MatchParams(loss, {"m.*", "!*.weight", "m.scale"}))) ==
        Names{"m.fc.bias", "m.scale"});
  CheckError(MatchParams(loss, {"m.*", "n.*"}).status(), {"no float param matches \"n.*\""});
  CheckError(MatchParams(loss, {"m.*", "!*"}).status(), {"take back all"});
  CheckError(MatchParams(loss, {"*.scale"}).status(), {"nothing to train"});
  CHECK(MatchDeclared(graph, "m.[fms]*") == std::set<std::string>{"m.val_1", "m.fc.bias"});

  sgd(loss, Ok(MatchParams(loss, {"m.*"})), {});
  CHECK(DescribeTraining(graph) ==
        "training 2 of 6 params, with 4 elements; left out are constants, statistics and what an "
        "exporter folded: m.mean; "
        "left out are scalars, which must be named in full: m.scale; left out are those that the "
        "loss does not depend on: m.unused");
}

// The model is x w + b + b, and one step subtracts 1 from each weight and 2 from each bias.
Session TunedLinear(const ScratchFolder& folder, const std::vector<std::string>& patterns) {
  Graph model;
  const Var w = model.Param("val_1", kFloat, {2, 3}, {.value = Filled({2, 3}, {1, 2, 3, 4, 5, 6})});
  const Var b = model.Param("wrapper.fc.bias", kFloat, {3}, {.value = Filled({3}, {0, 0, 0})});
  model.Output("y", matmul(model.Input("x", kFloat, {1, 2}), w) + b + b);
  Ok(SaveGraph(model, folder / "model.json"));
  Graph graph;
  const Var x = graph.Input("x", kFloat, {1, 2});
  const Var loss = sum(Ok(AddModel(graph, folder / "model.json", "m", {x}))[0]);
  graph.Output("norm", sgd(loss, Ok(MatchParams(loss, patterns)), {.lr = 1}));
  Session session = Ok(Compile(graph));
  Ok(session.Run({{"x", Filled({1, 2}, {1, 1})}}));
  return session;
}

TEST_CASE("an export finds each tuned param's place in a checkpoint by its values") {
  const ScratchFolder folder;
  const Tensor transposed = Ok(Filled({3, 2}, {1, 4, 2, 5, 3, 6}).To(DType::kBF16));
  const Tensor zeros = Filled({3}, {0, 0, 0});
  const std::string path = folder / "tuned.safetensors";
  const auto export_like = [&](const Session& session, const TensorMap& original) {
    Ok(SaveSafetensors(folder / "original.safetensors", original));
    return ExportModel(session, path, {.model = "m", .like = folder / "original.safetensors"});
  };
  const Session both = TunedLinear(folder, {"m.*"});
  CheckError(export_like(both, {{"fc.bias", zeros}}), {"m.val_1 (no tensor", "optimize=False"});
  CheckError(export_like(both, {{"other", Filled({1}, {7})}}), {"none of the model's values"});
  const TensorMap merged = {{"fc.weight", transposed}, {"fc.bias", zeros}, {"out.bias", zeros}};
  CheckError(export_like(both, merged), {"m.wrapper.fc.bias (it equals fc.bias, out.bias)"});
  CheckError(
      export_like(both, {{"fc.weight", transposed}, {"tied", transposed}, {"fc.bias", zeros}}),
      {"m.val_1 (it equals fc.weight transposed, tied transposed)", "under one name"});
  CHECK(!std::filesystem::exists(path));

  Ok(export_like(TunedLinear(folder, {"m.*", "!*.bias"}), merged));
  CHECK(ValuesOf(Ok(Ok(TensorFile::Open(path)).Read("fc.bias"))) == std::vector<float>{0, 0, 0});
  Ok(export_like(both,
                 {{"fc.weight", transposed}, {"fc.bias", zeros}, {"head", Filled({1}, {7})}}));
  const TensorFile tuned = Ok(TensorFile::Open(path));
  CHECK(tuned.names() == std::vector<std::string>{"fc.bias", "fc.weight", "head"});
  CHECK(SameBits(Ok(tuned.Read("fc.weight")), Filled({3, 2}, {0, 3, 1, 4, 2, 5})));
  CHECK(ValuesOf(Ok(tuned.Read("fc.bias"))) == std::vector<float>{-2, -2, -2});

  CheckError(ExportModel(both, folder / "x.onnx", {.model = "m"}), {"not an ONNX model"});
  CheckError(ExportModel(both, folder / "x.onnx"), {"which model", "m"});
  CheckError(ExportModel(both, path, {.model = "n"}), {"model", "\"n\""});
}

}  // namespace
}  // namespace plait::test
