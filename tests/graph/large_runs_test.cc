// Tests micro-batches and full sharding.
#include <cmath>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

Placement ByRows() { return {{"dp", Shard{0}}}; }

Var Weight(Graph& graph, const std::string& name, const Shape& shape, Placement placement = {}) {
  const auto seed = static_cast<unsigned>(graph.params().size());
  return graph.Param(name, DType::kF32, shape,
                     {std::move(placement), "", Random(shape, seed, -0.5, 0.5).ToTensor()});
}

SessionOptions Options(const Graph& graph, int64_t micro_batch, bool fully_shard = false) {
  SessionOptions options = Fitted(Hardware(), graph);
  options.threads = 2;
  options.micro_batch = micro_batch;
  options.fully_shard = fully_shard;
  return options;
}

// A transformer over ids and a perceptron over pixels, with what exporters write: a class token and
// token types that are expanded to the batch, and heads that are merged with it.
struct Towers {
  static constexpr int64_t kLength = 3;
  static constexpr int64_t kWidth = 8;

  Graph Build() const {
    Graph graph({{"dp", dp}, {"tp", tp}});
    const Var ids = graph.Input("ids", DType::kI64, {"n", kLength}, ByRows());
    const Var mask = graph.Input("mask", DType::kU8, {"n", kLength + 1}, ByRows());
    const Var pixels = graph.Input("pixels", DType::kF32, {"n", 5}, ByRows());
    const Var text = Text(graph, ids, mask);
    const size_t text_params = graph.params().size();
    const Var hidden = tanh(matmul(pixels, Weight(graph, "up", {5, 12}, {{"tp", Shard{1}}})));
    const Var features = matmul(hidden, Weight(graph, "down", {12, 6}, {{"tp", Shard{0}}}));
    const Var image = matmul(features.Named("features"), Weight(graph, "head", {6, kWidth}));
    const Var scale = Weight(graph, "scale", {}) + 2;
    const Var loss = fused_loss ? clip_loss(image, text, scale) : Spelt(graph, image, text, scale);
    std::vector<Var> trained;
    for (size_t i = 0; i < graph.params().size(); ++i) {
      if (frozen && (i == text_params || i == text_params + 1)) continue;
      trained.push_back(Ok(graph.Find(graph.params()[i].name)));
    }
    graph.Output("loss", loss);
    graph.Output("norm", adamw(loss, trained, {.lr = 0.01, .clip_norm = 1}, {.eps = 0.1}));
    return graph;
  }

  Var Text(Graph& graph, Var ids, Var mask) const {
    const Var types = expand(constant(graph, 1, DType::kI64), {"n", kLength});
    const Var words = gather(Weight(graph, "words", {50, kWidth}), ids) +
                      gather(Weight(graph, "types", {2, kWidth}), types);
    const Var x =
        concat({expand(Weight(graph, "class", {1, 1, kWidth}), {"n", 1, kWidth}), words}, 1);
    const auto heads = [&](const char* name) {
      const Var w = transpose(Weight(graph, name, {kWidth, kWidth}), {1, 0});
      const Var apart = transpose(reshape(matmul(x, w), {"n", kLength + 1, 2, 4}), {0, 2, 1, 3});
      return reshape(apart, {-1, kLength + 1, 4});
    };
    const Var q = heads("q");
    const Var scores = reshape(matmul(q, heads("k"), {.transpose_b = true}), {"n", 2, -1, 4});
    const Var weights = dropout(softmax(scores, reshape(mask, {"n", 1, 1, -1})), {.rate = 0.25});
    const Var mixed = matmul(reshape(weights, {-1, kLength + 1, 4}), heads("v"));
    const Var merged = transpose(reshape(mixed, {"n", 2, -1, 4}), {0, 2, 1, 3});
    const Var y =
        rms_norm(x + reshape(merged, {"n", -1, kWidth}), Weight(graph, "gamma", {kWidth}));
    y.Named("normed");
    if (recompute) graph.Recompute({x}, {y});
    return reshape(slice(y, {1, 0, 1}), {"n", kWidth});
  }

  static Var Spelt(Graph& graph, Var image, Var text, Var scale) {
    const Var logits = scale * matmul(image, text, {.transpose_b = true});
    const Var labels = arange(graph, "n");
    return (cross_entropy(logits, labels) + cross_entropy(transpose(logits, {1, 0}), labels)) / 2;
  }

  static TensorMap Pairs(int64_t n) {
    return {{"ids", Random({n, kLength}, 1, 0, 50).ToTensor(DType::kI64)},
            {"mask", Random({n, kLength + 1}, 2, 0, 1.3).ToTensor(DType::kU8)},
            {"pixels", Random({n, 5}, 3).ToTensor()}};
  }

  int64_t dp = 1;
  int64_t tp = 1;
  bool recompute = false;
  bool frozen = false;
  bool fused_loss = true;
};

TensorMap Train(const Session& session, const TensorMap& feeds) {
  Ok(session.Run(feeds));
  TensorMap results = Ok(session.Run(feeds));
  results.merge(Ok(session.Params()));
  return results;
}

void CheckAllClose(const TensorMap& got, const TensorMap& want, double tolerance = 5e-6) {
  for (const auto& [name, tensor] : want) {
    INFO(name);
    CheckClose(got.at(name), Array::Of(tensor), tolerance);
  }
}

PlanReport PlanOf(const Graph& graph, int64_t rows, int64_t micro_batch, bool fully_shard = false) {
  return Ok(Explain(graph,
                    {.threads = 1,
                     .dims = {{"n", rows}},
                     .join_kernels = false,
                     .micro_batch = micro_batch,
                     .fully_shard = fully_shard},
                    Listings::kAll));
}

// Counts the nodes that compute a var, or a micro-batch of it, with this operator.
int TimesComputed(const PlanReport& report, std::string_view var, std::string_view op) {
  int times = 0;
  for (const std::string_view line : absl::StrSplit(report.nodes, '\n')) {
    const std::string_view node = line.substr(std::min(line.find_first_not_of(' '), line.size()));
    times += node.starts_with(var) && node.find(absl::StrCat("= ", op)) != std::string::npos;
  }
  return times;
}

TEST_CASE("the contrastive loss sees all the pairs of its micro-batches", "[anywhere]") {
  Graph graph({{"dp", GENERATE(1, 2)}});
  const Var x = graph.Input("x", DType::kF32, {"n", 2}, ByRows());
  const Var text = graph.Input("text", DType::kF32, {"n", 2}, ByRows());
  const Var w =
      graph.Param("w", DType::kF32, {2, 2}, {.value = Array{{2, 2}, {1, 0, 0, 1}}.ToTensor()});
  const Var scale = graph.Param("scale", DType::kF32, {}, {.value = Array{{}, {2}}.ToTensor()});
  const Var loss = clip_loss(matmul(x, w), text, scale);
  const std::vector<Var> gradients = grad(loss, {x, scale});
  graph.Output("loss", loss);
  graph.Output("first", slice(gradients[0], {0, 0, 1}));
  graph.Output("dscale", gradients[1]);
  const TensorMap got = Ok(Ok(Compile(graph, Options(graph, GENERATE(1, 2))))
                               .Run({{"x", Array{{3, 2}, {1, 0, 0, 1, 0.6, 0.8}}.ToTensor()},
                                     {"text", Array{{3, 2}, {0.8, 0.6, 0, 1, 1, 0}}.ToTensor()}}));
  CheckClose(got.at("loss"), {{}, {0.988534}});
  CheckClose(got.at("first"), {{1, 2}, {0.048122, -0.210157}});
  CheckClose(got.at("dscale"), {{}, {0.026764}});
}

TEST_CASE("a mean over the labels that count needs no second forward pass", "[anywhere]") {
  Graph graph({{"dp", GENERATE(1, 3)}});
  const Var x = graph.Input("x", DType::kF32, {"n", 1}, ByRows());
  const Var labels = graph.Input("labels", DType::kI32, {"n"}, ByRows());
  const Var w = graph.Param("w", DType::kF32, {1, 2}, {.value = Array{{}, {0}}.ToTensor()});
  const Var loss = cross_entropy(tanh(matmul(x, w).Named("product")), labels);
  graph.Output("loss", loss);
  graph.Output("dw", grad(loss, {w})[0]);
  // Each class has the probability 1/2. The first micro-batch has no label that counts.
  const TensorMap got =
      Ok(Ok(Compile(graph, Options(graph, 2)))
             .Run({{"x", Array{{5, 1}, {1, 2, 3, 4, 10}}.ToTensor()},
                   {"labels", Array{{5}, {-100, -100, 0, 0, 1}}.ToTensor(DType::kI32)}}));
  CheckClose(got.at("loss"), {{}, {std::log(2)}});
  CheckClose(got.at("dw"), {{1, 2}, {0.5, -0.5}});
  const PlanReport report = PlanOf(graph, 12, 3);
  CHECK(TimesComputed(report, "product", "matmul") == 1);
  CHECK(report.nodes.find("= collect(") == std::string::npos);
}

TEST_CASE("the terms of a half gradient are added in f32", "[anywhere]") {
  Graph graph;
  const Var x = graph.Input("x", DType::kBF16, {"n", 1});
  const Var w = graph.Param("w", DType::kBF16, {1, 1}, {.value = Array{{}, {1}}.ToTensor()});
  graph.Output("dw", grad(sum(matmul(x, w)), {w})[0]);
  const Tensor rows = Array{{5, 1}, {256, 1, 1, 1, 1}}.ToTensor(DType::kBF16);
  CheckClose(Ok(Ok(Compile(graph, Options(graph, 1))).Run({{"x", rows}})).at("dw"),
             {{1, 1}, {260}});
}

TEST_CASE("two towers train alike in micro-batches and fully sharded", "[anywhere]") {
  const TensorMap pairs = Towers::Pairs(11);
  const TensorMap want = Train(Ok(Compile(Towers().Build())), pairs);
  const Towers towers =
      GENERATE(Towers{}, Towers{.dp = 3}, Towers{.dp = 2, .tp = 2},
               Towers{.dp = 2, .recompute = true}, Towers{.dp = 2, .fused_loss = false});
  const Graph graph = towers.Build();
  for (const auto& [micro_batch, fully_shard] : {std::pair{4, false}, {0, true}, {3, true}}) {
    CAPTURE(towers.dp, towers.tp, towers.recompute, towers.fused_loss, micro_batch, fully_shard);
    CheckAllClose(Train(Ok(Compile(graph, Options(graph, micro_batch, fully_shard))), pairs), want);
  }
}

TEST_CASE("a precision and its loss scale suit micro-batches and full sharding", "[anywhere]") {
  const TensorMap pairs = Towers::Pairs(11);
  const TensorMap want = Train(Ok(Compile(Towers().Build())), pairs);
  const Graph graph = Towers{.dp = GENERATE(1, 3)}.Build();
  for (const auto& [micro_batch, fully_shard] : {std::pair{4, false}, {3, true}}) {
    CAPTURE(micro_batch, fully_shard);
    SessionOptions options = Options(graph, micro_batch, fully_shard);
    options.precision = DType::kF16;
    CheckAllClose(Train(Ok(Compile(graph, options)), pairs), want, 4e-3);
  }
}

TEST_CASE("a trained tower runs twice, and a frozen one once") {
  const Towers towers{.dp = GENERATE(1, 2), .frozen = true, .fused_loss = GENERATE(true, false)};
  const Graph graph = towers.Build();
  const PlanReport report = PlanOf(graph, 20, 4);
  CHECK(TimesComputed(report, "normed", "rms_norm") == 2);
  CHECK(TimesComputed(report, "features", "matmul") == 1);
  CheckAllClose(Train(Ok(Compile(graph, {.micro_batch = 4})), Towers::Pairs(9)),
                Train(Ok(Compile(graph)), Towers::Pairs(9)));
}

TEST_CASE("micro-batches bound the workspace, and add no traffic") {
  const Graph one = Towers{.dp = GENERATE(1, 2)}.Build();
  CHECK(TimesComputed(PlanOf(one, 64, 8), "", "collect") == 2);
  // A pair adds two embeddings and their gradients, and the loss takes less than that again.
  const int64_t growth =
      PlanOf(one, 8192, 256).workspace_bytes - PlanOf(one, 4096, 256).workspace_bytes;
  CHECK(growth <= Towers::kWidth * 4096 * 8 * 4);
  CHECK(PlanOf(one, 8192, 256).workspace_bytes < PlanOf(one, 8192, 0).workspace_bytes / 4);
  const Graph three = Towers{.dp = 3}.Build();
  CHECK(PlanOf(three, 50, 6).moved_bytes <= PlanOf(three, 50, 0).moved_bytes);
}

// An embedding and twelve layers, which two towers share.
Graph Stack(int64_t dp) {
  constexpr int64_t kWidth = 64;
  Graph graph({{"dp", dp}});
  std::vector<Var> params = {Weight(graph, "table", {700, kWidth})};
  for (int i = 0; i < 12; ++i) {
    params.push_back(Weight(graph, absl::StrCat("w", i), {kWidth, kWidth}));
    params.push_back(Weight(graph, absl::StrCat("b", i), {kWidth}));
  }
  const auto tower = [&](const std::string& name) {
    Var x = gather(params[0], graph.Input(name, DType::kI64, {"n"}, ByRows()));
    for (size_t i = 1; i < params.size(); i += 2) {
      x = tanh(matmul(x, params[i]).Named(absl::StrCat(name, i / 2)) + params[i + 1]);
    }
    return x;
  };
  const Var a = tower("a");
  graph.Output("norm", adamw(clip_loss(a, tower("c"), constant(graph, 1)), params, {.lr = 1e-3}));
  return graph;
}

TEST_CASE("fully sharded over 8, a position holds at most a fifth") {
  const int64_t micro_batch = GENERATE(0, 8);
  const PlanReport::Position one = PlanOf(Stack(1), 16, 0).positions[0];
  CHECK(one.gradient_bytes == int64_t{700 + 12 * 65} * 64 * 4);
  for (const PlanReport::Position& position : PlanOf(Stack(8), 16, micro_batch, true).positions) {
    CHECK(position.gradient_bytes <= one.gradient_bytes / 7);
    // This side has the activations and the gathered copies too.
    CHECK(position.param_bytes + position.workspace_bytes <=
          (one.param_bytes + one.gradient_bytes) / 5);
  }
}

TEST_CASE("a param is gathered before the layer ahead of it runs, in both passes") {
  const PlanReport report = PlanOf(Stack(8), 16, 0, true);
  const std::string& plan = report.instructions;
  CHECK(plan.find("gathering w6") < plan.find("a5 (matmul"));
  CHECK(plan.find("gathering w6") > plan.find("a3 (matmul"));
  CHECK(plan.rfind("gathering w5") < plan.rfind("gradient of a6 (matmul"));
  CHECK(plan.rfind("gathering w5") > plan.rfind("gradient of a8 (matmul"));
  CHECK(plan.find("gathering table") == std::string::npos);
}

TEST_CASE("a fully sharded checkpoint resumes on another mesh, and the reverse") {
  const ScratchFolder folder;
  const TensorMap pairs = Towers::Pairs(7);
  const bool sharded_first = GENERATE(true, false);
  const Session first = Ok(Compile(Towers{.dp = 3}.Build(), {.fully_shard = sharded_first}));
  Ok(first.Run(pairs));
  Ok(first.Save(folder / "ck"));
  const Session second = Ok(Compile(Towers{.dp = 2, .tp = 2}.Build(),
                                    {.checkpoint = folder / "ck", .fully_shard = !sharded_first}));
  Ok(second.Run(pairs));
  CheckAllClose(Train(Ok(Compile(Towers().Build())), pairs), Ok(second.Params()));
}

TEST_CASE("options that cannot be met are refused") {
  Graph graph({{"tp", 2}});
  const Var x = graph.Input("x", DType::kF32, {4, 2});
  graph.Output("loss", clip_loss(x, x, constant(graph, 1)).Named("loss"));
  CheckError(Compile(graph, {.micro_batch = 2}).status(), {"loss (clip_loss", "all 4 rows of x"});
  CheckError(Compile(graph, {.micro_batch = -1}).status(), {"micro_batch cannot be -1"});
  Ok(Compile(graph, {.micro_batch = 4}));
  CheckError(Compile(graph, {.fully_shard = true}).status(), {"\"dp\", which the mesh lacks"});
  graph.SetMeshAxis("dp", 2);
  CheckError(Compile(graph, {.fully_shard = true}).status(), {"the graph has none"});

  Graph scalar;
  scalar.Output("y", sin(scalar.Input("x", DType::kF32, {})));
  CheckError(Compile(scalar, {.micro_batch = 2}).status(), {"no input has one"});
  CheckError(Explain(Towers().Build(), {.dims = {{"n", 1 << 30}}, .micro_batch = 1}).status(),
             {"micro-batches would take the plan past"}, absl::StatusCode::kResourceExhausted);
}

}  // namespace
}  // namespace plait::test
