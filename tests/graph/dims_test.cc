#include "plait/graph/ir/dims.h"

#include <algorithm>
#include <limits>
#include <random>

#include <catch2/catch_test_macros.hpp>

#include "plait/graph/ir/operator.h"
#include "plait/graph/passes/passes.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/random_graph.h"

namespace plait::test {
namespace {

using Dims = std::vector<Dim>;
using internal::DimExpr;

absl::Status CompileStatus(Graph& graph, Var y) {
  graph.Output("y", y);
  return Compile(graph, {.threads = 1}).status();
}

absl::StatusOr<TensorMap> SizeAtSeven(const Dim& formula) {
  Graph graph;
  graph.Input("x", DType::kF32, {"n"});
  graph.Output("y", size(graph, formula));
  const absl::StatusOr<Session> session = Compile(graph, {.threads = 1});
  return session.ok() ? session->Run({{"x", Random({7}, 1).ToTensor()}}) : session.status();
}

TEST_CASE("a formula is evaluated as it is written") {
  for (const auto& [formula, want] :
       std::map<std::string, double>{{"=2 + n * (n - 4) / 2", 12},
                                     {"=max(min(n, 5), 3)", 5},
                                     {"=-n / 2", -3},
                                     {"=broadcast(1, n, 7) + broadcast(n - 7, 1)", 7},
                                     // Multiplied out, this one would overflow.
                                     {"=(n - 7) * 4611686018427387904 * 4 + 'n'", 7}}) {
    INFO(formula);
    CheckClose(Ok(SizeAtSeven(formula)).at("y"), {{}, {want}});
  }
  CheckError(SizeAtSeven("=0 * (n / (n - 7))").status(),
             {R"(x (input): axis 0 ("n") is 7)", "divides by 0"});
  CheckError(SizeAtSeven("=n / -2").status(), {"divides by -2"});
  CheckError(SizeAtSeven("=n * 4611686018427387904 * 0").status(), {"overflows"});
  CheckError(SizeAtSeven("=n +").status(), {"expected", "at its end"});
  CheckError(SizeAtSeven("=m").status(), {R"(dim "m" has no size)"});
  CheckError(SizeAtSeven(Dim(4) / 0).status(), {"divides by 0"});
}

// A formula in a, b and 'c d', with its value as plain C++ computes it.
std::pair<std::string, int64_t> RandomFormula(std::mt19937& random, const DimSizes& sizes,
                                              int depth) {
  if (depth == 0) {
    const auto number = static_cast<int64_t>(random() % 9) - 3;
    const auto& [name, size] = *std::next(sizes.begin(), static_cast<int>(random() % 3));
    return random() % 3 == 0 ? std::pair(std::to_string(number), number)
                             : std::pair("'" + name + "'", size);
  }
  const auto [left, x] = RandomFormula(random, sizes, depth - 1);
  const auto [right, y] = RandomFormula(random, sizes, static_cast<int>(random() % depth));
  const std::string pair = "(" + left + "," + right + ")";
  const std::vector<std::pair<std::string, int64_t>> choices = {
      {"(" + left + "+" + right + ")", x + y},
      {"(" + left + "-" + right + ")", x - y},
      {"(" + left + "*" + right + ")", x * y},
      {"max" + pair, std::max(x, y)},
      {"min" + pair, std::min(x, y)},
      {"broadcast" + pair, x > 0 && y > 0 ? std::max(x, y) : 0},
      {"(" + left + "/" + right + ")", y > 0 ? x / y : 0}};
  return choices[random() % (choices.size() - (y > 0 ? 0 : 1))];
}

TEST_CASE("a simplified formula keeps its value, and reads back as itself") {
  std::mt19937 random(1);  // NOLINT(cert-msc*)
  for (int trial = 0; trial < 2000; ++trial) {
    const DimSizes sizes = {{"a", random() % 8}, {"b", random() % 3}, {"c d", random() % 20}};
    const auto [text, want] = RandomFormula(random, sizes, 3);
    const DimExpr simplified = DimExpr::Of("=" + text);
    INFO(text << " became " << simplified.ToString());
    Ok(simplified.status());
    CHECK(simplified.Substitute(sizes).number() == want);
    CHECK(simplified.dim().Evaluate(sizes) == want);
    CHECK(DimExpr::Of(simplified.dim()) == simplified);
    CHECK((want >= 0 || !simplified.NeverNegative()));
  }
}

TEST_CASE("a size that is padded to whole windows is known to be no smaller") {
  const DimExpr n = DimExpr::Of("n");
  const DimExpr padded = (n + 6) / 7 * 7;
  CHECK((padded - n).NeverNegative());
  CHECK(!(padded - n - 1).NeverNegative());
  CHECK((padded + 3) / 7 == (n + 6) / 7);
}

TEST_CASE("a var has its dtype and shape while the graph is built") {
  Graph graph;
  const Var x = graph.Input("x", DType::kF16, {"batch", "seq", 64});
  const Var flat = reshape(x, {x.shape()[0] * x.shape()[1], 64});
  CHECK(flat.dtype() == DType::kF16);
  CHECK(flat.shape() == Dims{"=batch*seq", 64});
  CHECK(reshape(flat, {"batch", -1, 4, 16}).shape() == Dims{"batch", "seq", 4, 16});
  CHECK(matmul(x, x, {.transpose_b = true}).shape() == Dims{"batch", "seq", "seq"});
  CHECK(concat({x, x}, 1).shape()[1] / 2 == Dim("seq"));
  CHECK(slice(x, {1, 1}).shape()[1] == Dim("=max(seq-1,0)"));
  CHECK(less(x, x).dtype() == DType::kBool);
  CHECK(grad(sum(x), {x})[0].shape() == x.shape());
  graph.Output("y", flat);
  const Session session = Ok(Compile(graph));
  CHECK(session.output_types().at(0).shape == flat.shape());
  CHECK(Ok(session.Explain({{"batch", 2}, {"seq", 3}})).outputs.at(0).shape == Shape{6, 64});
}

TEST_CASE("compiling reports the mistakes that depend on no size") {
  using Build = Var (*)(Var x, Var ids);
  const std::vector<std::pair<Build, std::string>> mistakes = {
      {[](Var x, Var ids) { return x + ids; }, "x is f32 but ids is i64"},
      {[](Var x, Var) { return sum(x, {{2}}); }, "axis 2 is out of range"},
      {[](Var x, Var) { return matmul(x, slice(transpose(x, {1, 0}), {0, 1})); }, "6 and 5 differ"},
      {[](Var x, Var) { return x * slice(x, {1, 2}); }, "[n, 6] and [n, 4] do not broadcast"},
      {[](Var x, Var) { return reshape(x, {"=n+1", 6}); }, "cannot hold the 6*n elements"},
      {[](Var x, Var) { return reshape(x, {"=n/0", 6}); }, "divides by 0"},
      {[](Var x, Var) { return reshape(x, {"=n*", 6}); }, "expected a number"},
      {[](Var x, Var) { return redistribute(x, {{"tp", Shard{0}}}); }, "\"tp\""},
      {[](Var x, Var) { return copy(x, 2); }, "device 2 is not in the mesh"},
      {[](Var, Var ids) { return ids * 0.5; }, "0.5"}};
  for (const auto& [build, words] : mistakes) {
    Graph graph;
    const Var x = graph.Input("x", DType::kF32, {"n", 6});
    const Var wrong = build(x, graph.Input("ids", DType::kI64, {"n", 6}));
    // Building goes on after a mistake, and only the first is reported.
    const Var y = reshape(wrong, {wrong.shape()[0] * wrong.shape()[1]});
    CheckError(CompileStatus(graph, y), {words, "dims_test.cc:"});
  }
  Graph graph({{"dp", 2}});
  const Var x = graph.Input("x", DType::kF32, {"n"});
  CheckError(CompileStatus(graph, transpose(x, {0, 0}).Named("turned")), {"turned (transpose at"});
  graph.SetPlacement("x", {{"dp", Shard{1}}});
  CheckError(Compile(graph).status(), {"x (input)", "axis 1 is out of range"});
}

TEST_CASE("a graph that suits some sizes compiles, and other sizes are blamed on their input") {
  using Build = Var (*)(Graph&, Var x, Var table);
  struct Row {
    Build build;
    int64_t good;
    int64_t bad;
    std::string message;
  };
  const std::vector<Row> rows = {
      {[](Graph&, Var x, Var t) { return x + slice(t, {0, 0, "n"}); }, 8, 9,
       "is 9, but the model allows at most 8 (y (add at"},
      {[](Graph& g, Var, Var t) { return gather(t, reshape(arange(g, "n") + 2, {1, -1})); }, 6, 7,
       "is 7, but the model allows at most 6 (y (gather at"},
      {[](Graph&, Var x, Var t) { return matmul(t, x, {.transpose_a = true}); }, 8, 3,
       "is 3, but the model expects 8 ("},
      {[](Graph&, Var x, Var) { return reshape(x, {"b", 12}); }, 3, 4,
       "is 4, but the model expects 3 ("},
      {[](Graph&, Var x, Var) { return expand(sum(x), {"=n-3"}); }, 3, 2,
       "is 2, but the model needs at least 3 ("},
      {[](Graph&, Var x, Var) { return max(x); }, 1, 0, "is 0, but the model needs at least 1 ("},
      {[](Graph&, Var x, Var) { return reshape(x, {-1, 16}); }, 2, 1, "does not suit the model ("},
      {[](Graph&, Var x, Var) { return concat({x, transpose(x, {1, 0, 2})}, 2); }, 2, 3,
       "is 3, which does not suit the model ("},
      // The formula is -1 at this one size.
      {[](Graph&, Var x, Var) { return reshape(x, {"b", "=n-5", 4}); }, 4, 6,
       "does not suit the model ("},
      {[](Graph& g, Var x, Var) { return g.SetMaxSize("n", 5), x; }, 5, 6,
       "is 6, but the model allows at most 5"}};
  for (const Row& row : rows) {
    INFO(row.message);
    Graph graph;
    const Var x = graph.Input("x", DType::kF32, {"b", "n", 4});
    const Var table = graph.Input("table", DType::kF32, {8, 4});
    graph.Output("y", row.build(graph, x, table));
    const Session session = Ok(Compile(graph, {.threads = 1}));
    Ok(session.WarmUp({{"b", 2}, {"n", row.good}}));
    const absl::Status refused = session.WarmUp({{"b", 2}, {"n", row.bad}});
    CheckError(refused, {row.message});
    if (row.message.starts_with("is ")) CheckError(refused, {R"(x (input): axis 1 ("n") is )"});
    CHECK(refused.message().starts_with("x (input)"));
  }
}

TEST_CASE("sizes that grow past what can be followed are still worked out for a run") {
  Graph graph;
  Var y = graph.Input("x", DType::kF32, {"n"});
  for (int i = 0; i < 40; ++i) y = slice(concat({y, y}, 0), {0, "=n-3", "=2*n-3"});
  graph.Output("y", y);
  CHECK(Ok(Explain(graph, {.dims = {{"n", 5}}})).outputs.at(0).shape == Shape{5});
}

TEST_CASE("long and deeply nested sizes serve as shapes") {
  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {"n"});
  std::vector<Var> prefixes;
  for (int length = 1; length <= 28; ++length) prefixes.push_back(slice(x, {0, 0, length}));
  const Var joined = concat(prefixes, 0);
  Var tail = x;
  for (int i = 0; i < 100; ++i) tail = slice(tail, {0, 1});
  graph.Output("joined", reshape(joined, joined.shape()));
  graph.Output("tail", reshape(tail, tail.shape()));
  const PlanReport report = Ok(Explain(graph, {.dims = {{"n", 105}}}));
  CHECK(report.outputs.at(0).shape == Shape{406});
  CHECK(report.outputs.at(1).shape == Shape{5});
}

TEST_CASE("compiling reports a node that has no outputs") {
  Graph graph;
  const Var x = graph.Input("x", DType::kF32, {"n"});
  CHECK(grad({x}, {}, {x}).empty());
  CheckError(CompileStatus(graph, x), {"a node (grad at", "each need at least one var"});
}

// Returns the graph with a name for most sizes of its inputs, and a -1 in each reshape.
Graph WithNamedDims(const Graph& graph, std::mt19937& random, DimSizes& sizes) {
  Graph named(graph.mesh());
  const internal::Program& program = graph.program();
  std::vector<Var> vars(program.vars.size());
  for (int i = 0; Declaration input : graph.inputs()) {
    for (Dim& dim : input.shape) {
      const std::string name = absl::StrCat(random() % 4 == 0 ? "m" : "n", dim.size);
      if (random() % 8 == 0) continue;
      sizes[name] = dim.size;
      dim = name;
    }
    vars[program.inputs.vars[i++]] = named.Input(input.name, input.dtype, input.shape);
  }
  for (const internal::Node& node : program.nodes) {
    std::unique_ptr<internal::Operator> op = node.op->Clone();
    const std::vector<Dim*> dims = internal::DimsOf(op->attributes());
    const auto is_empty = [](const Dim* dim) { return *dim == 0; };
    if (op->info().kind == internal::Kind::kReshape && std::ranges::none_of(dims, is_empty)) {
      *dims[random() % dims.size()] = -1;
    }
    std::vector<Var> inputs;
    inputs.reserve(node.inputs.size());
    for (const internal::VarId input : node.inputs) inputs.push_back(vars[input]);
    const auto outputs = internal::AddNode(std::move(op), inputs, {}, &named.program());
    for (size_t i = 0; i < outputs.size(); ++i) vars[node.outputs[i]] = outputs[i];
  }
  for (const auto& [name, var] : program.outputs) named.Output(name, vars[var]);
  return named;
}

TEST_CASE("symbolic shapes of random graphs give the shapes of their runs") {
  int refused = 0;
  int resized = 0;
  for (unsigned seed = 0; seed < std::max(100U, RandomGraphCount(0.3)); ++seed) {
    INFO("seed " << seed);
    std::mt19937 random(seed);
    DimSizes own;
    const Graph graph = WithNamedDims(RandomGraph::On(1, 1, seed).graph, random, own);
    Ok(internal::CheckDeclarations(graph.program()));
    for (int trial = 0; trial < 6; ++trial) {
      DimSizes sizes = own;
      for (auto& [name, size] : sizes) {
        if (trial > 0 && random() % 3 == 0) size = static_cast<int64_t>(random() % 7);
      }
      const auto specialised = internal::Specialise(graph.program(), sizes);
      if (!specialised.ok() && sizes != own) {
        CheckError(specialised.status(), {"(input): axis", "the model"});
        ++refused;
        continue;
      }
      resized += sizes != own ? 1 : 0;
      const internal::Program program = Ok(specialised);
      for (const internal::Node& node : program.nodes) {
        const internal::VarNode& var = program.vars[node.outputs[0]];
        Shape evaluated;
        for (const Dim& dim : internal::DimsOf(*var.symbolic_shape)) {
          evaluated.push_back(dim.Evaluate(sizes).value_or(-1));
        }
        CHECK(evaluated == var.shape);
      }
    }
  }
  CHECK(refused > 0);
  CHECK(resized > 0);
}

TEST_CASE("shards are chosen for a graph that takes only particular sizes") {
  Graph graph({{"tp", 2}});
  const Var image = graph.Input("image", DType::kF32, {"channels", "height", "width"});
  const Dim patches = image.shape()[1] / 5 * (image.shape()[2] / 5);
  const Var rows = reshape(image, {patches, 75}) + graph.Param("positions", DType::kF32, {49, 75});
  const Var hidden = relu(matmul(rows, graph.Param("up", DType::kF32, {75, 8})));
  graph.Output("y", matmul(hidden, graph.Param("down", DType::kF32, {8, 3})));
  Ok(AutoShard(graph));
  CHECK(graph.params().at(1).placement == Placement{{"tp", Shard{1}}});
  CHECK(graph.params().at(2).placement == Placement{{"tp", Shard{0}}});
}

void CheckNumbers(DType dtype, const Array& x, Var (*build)(Var), const Array& want) {
  Graph graph;
  graph.Output("y", build(graph.Input("x", dtype, {"n"})));
  const Tensor got = RunOnce(graph, {{"x", x.ToTensor(dtype)}}).at("y");
  CHECK(SameBits(got, want.ToTensor(got.dtype() == DType::kBool ? DType::kBool : dtype)));
}

TEST_CASE("numbers mix with vars, and take their dtype") {
  const Array x = {{2}, {2, -3}};
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    CheckNumbers(dtype, x, [](Var v) { return (1 - 0.5 * v) / 2 + v * 0.25F; }, {{2}, {0.5, 0.5}});
    CheckNumbers(dtype, x, [](Var v) { return pow(clip(v, -1, 5), 2); }, {{2}, {4, 1}});
    CheckNumbers(dtype, {{1}, {0.1}}, [](Var v) { return equal(v, 0.1); }, {{1}, {1}});
  }
  CheckNumbers(DType::kI32, x, [](Var v) { return maximum(v * 2.0 + 1, 0); }, {{2}, {5, 0}});
  CheckNumbers(DType::kF32, x, [](Var v) { return where(less(v, 0), 0.5, 1); }, {{2}, {1, 0.5}});
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max() - 9;
  CheckNumbers(DType::kI64, x, [](Var v) { return v + kHuge - (kHuge - 1); }, {{2}, {3, -2}});

  Graph graph;
  CheckError(CompileStatus(graph, graph.Input("x", DType::kU8, {1}) + 300), {"300", "u8"});
}

TEST_CASE("a number is not rounded to a half type before it is used") {
  CheckNumbers(DType::kF16, {{1}, {1000}}, [](Var v) { return v / 1e6; }, {{1}, {1e-3}});
  CheckNumbers(DType::kF16, {{1}, {60000}}, [](Var v) { return 1e-8 * v; }, {{1}, {6e-4}});
  CheckNumbers(DType::kBF16, {{1}, {256}}, [](Var v) { return 257 - v; }, {{1}, {1}});
}

}  // namespace
}  // namespace plait::test
