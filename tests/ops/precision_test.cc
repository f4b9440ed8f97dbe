// Mixed precision and loss scaling. precision_peer.py compares them with PyTorch's.
#include <cmath>
#include <limits>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "plait/tests/support/adversaries.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/processes.h"
#include "plait/tests/support/random_graph.h"

namespace plait::test {
namespace {

Session InPrecision(const Graph& graph, DType half) {
  SessionOptions options = Fitted(Hardware(), graph);
  options.precision = half;
  return Ok(Compile(graph, options));
}

Var Weights(Graph& graph, const std::string& name, const Array& value, DType dtype = DType::kF32) {
  return graph.Param(name, dtype, value.shape, {.value = value.ToTensor()});
}

TEST_CASE("a precision rounds the inputs of products, and leaves sums and results f32",
          "[anywhere]") {
  const DType half = GENERATE(DType::kBF16, DType::kF16);
  Graph graph;
  // In either half type, this rounds to 1.
  const Var w = Weights(graph, "w", {{1, 1}, {1 + 0x1p-12}});
  const Var row = concat({w, w * 0.0}, 1);
  const Var product = matmul(row, row, {.transpose_b = true});
  graph.Output("product", product);
  graph.Output("residual", product + w);
  graph.Output("dproduct", grad(sum(product * w), {product})[0]);
  const TensorMap got = Ok(InPrecision(graph, half).Run({}));
  for (const auto& [name, tensor] : got) CHECK(tensor.dtype() == DType::kF32);
  CheckClose(got.at("product"), {{1, 1}, {1}}, 0);
  CheckClose(got.at("residual"), {{1, 1}, {2 + 0x1p-12}}, 0);
  CheckClose(got.at("dproduct"), {{1, 1}, {1 + 0x1p-12}}, 0);
  CheckError(Compile(graph, {.precision = DType::kI64}).status(), {"precision cannot be i64"});
}

TEST_CASE("under a precision, rotary angles keep their positions") {
  Graph graph;
  const Var frequencies = Weights(graph, "frequencies", {{1, 2}, {1, 0.5}});
  graph.Output("angles", matmul(Weights(graph, "positions", {{1, 1}, {2049}}), frequencies));
  CheckClose(Ok(InPrecision(graph, DType::kBF16).Run({})).at("angles"), {{1, 2}, {2049, 1024.5}},
             0);
}

TEST_CASE("under a precision, a row that a mask fills with the lowest f32 has no NaN",
          "[anywhere]") {
  const DType half = GENERATE(DType::kBF16, DType::kF16);
  const bool fused = GENERATE(true, false);
  Graph graph;
  const Var x = Weights(graph, "x", {{1, 1, 2, 2}, {1, 2, 3, 4}});
  const Var mask =
      constant(graph, Array{{2}, {1, 1}}.ToTensor()) * std::numeric_limits<float>::lowest();
  const Var weights = softmax(matmul(x, x, {.transpose_b = true}) + mask);
  graph.Output("y", matmul(weights, x));
  if (!fused) graph.Output("weights", weights);
  CheckClose(Ok(InPrecision(graph, half).Run({})).at("y"), {{1, 1, 2, 2}, {2, 3, 2, 3}}, 0);
}

TEST_CASE("random graphs train under a precision to nearly their f32 params", "[anywhere]") {
  for (unsigned seed = 0; seed < RandomGraphCount(0.1); ++seed) {
    INFO("seed " << seed);
    const auto [graph, feeds] = RandomGraph::Training(1 + seed % 3, 1 + seed / 3 % 2, seed);
    const Session exact = SessionOf(graph);
    const Session mixed = InPrecision(graph, DType::kF16);
    Ok(exact.Run(feeds));
    Ok(mixed.Run(feeds));
    const TensorMap got = Ok(mixed.Params());
    for (const auto& [name, want] : Ok(exact.Params())) {
      INFO(name);
      REQUIRE(got.at(name).dtype() == want.dtype());
      if (!name.starts_with("optimiser.")) CheckClose(got.at(name), Array::Of(want), 2e-3);
    }
  }
}

// The gradient of each f16 product is 2^-26, which rounds to 0, and that of w is 2^-16 x.
struct FaintLoss {
  explicit FaintLoss(int64_t positions)
      : graph({{"dp", positions}}),
        w(Weights(graph, "w", {{}, {0x1p-10}}, DType::kF16)),
        loss(
            mean(cast(graph.Input("x", DType::kF16, {1024}, {{"dp", Shard{0}}}) * w, DType::kF32)) *
            0x1p-16) {
    graph.Output("loss", loss);
  }

  static TensorMap Feed(double x) {
    return {{"x", Array{{1024}, std::vector(1024, x)}.ToTensor()}};
  }

  Graph graph;
  Var w;
  Var loss;
};

TEST_CASE("a gradient survives terms that are too small for f16", "[anywhere]") {
  FaintLoss faint(GENERATE(1, 3));
  faint.graph.Output("dw", grad(faint.loss, {faint.w})[0]);
  const Session session = SessionOf(faint.graph);
  CHECK(Array::Of(Ok(session.Run(FaintLoss::Feed(8))).at("dw")).values[0] == 0x1p-13);
  CHECK(Ok(session.Explain()).inputs.size() == 1);
}

TEST_CASE("an optimiser gets a gradient that is itself too small for f16", "[anywhere]") {
  const FaintLoss faint(GENERATE(1, 3));
  sgd(faint.loss, {faint.w}, {.lr = 0x1p17});
  const Session session = SessionOf(faint.graph);
  Ok(session.Run(FaintLoss::Feed(0x1p-12)));
  CHECK(Array::Of(Ok(session.Params()).at("w")).values[0] == 0x1p-11);
}

TEST_CASE("a scaled gradient is infinite or NaN only where the unscaled one is", "[anywhere]") {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Graph graph;
  const Var x = graph.Input("x", DType::kF16, {2});
  const Var w = Weights(graph, "w", {{2}, {1, 1}}, DType::kF16);
  graph.Output("dw", grad(sum(w * x), {w})[0]);
  const Session session = SessionOf(graph);
  for (const double large : {1.0, 60000.0, kInfinity}) {
    const Array fed{{2}, {0x1p-20, large}};
    CHECK(Array::Of(Ok(session.Run({{"x", fed.ToTensor()}})).at("dw")).values == fed.values);
  }
}

// Under f16, the gradient of the f32 param w is the sum of the rows of x.
Graph RowSums(int64_t positions) {
  Graph graph({{"dp", positions}});
  const Var x = graph.Input("x", DType::kF32, {3, 1}, {{"dp", Shard{0}}});
  const Var w = Weights(graph, "w", {{1, 1}, {0}});
  const Var product = matmul(concat({x, x * 0.0}, 1), concat({w, w}, 0));
  graph.Output("norm", sgd(sum(product), {w}, {.lr = 0x1p-20}));
  return graph;
}

TensorMap LastRow(double value) { return {{"x", Array{{3, 1}, {0, 0, value}}.ToTensor()}}; }

TEST_CASE("a step that overflows is repeated at a lower scale, which a checkpoint keeps",
          "[anywhere]") {
  const ScratchFolder folder;
  const Graph graph = RowSums(1);
  int attempts = 0;
  Hook counter([&](const Step& step) { attempts += step.index == 0 ? 1 : 0; });
  const auto step = [&](const Session& session, double value) {
    attempts = 0;
    return session.Run(LastRow(value), {.observers = {&counter}}).status();
  };
  const Session session = InPrecision(graph, DType::kF16);
  Ok(step(session, 16));
  CHECK(attempts > 1);
  const TensorMap params = Ok(session.Params());
  CHECK(Array::Of(params.at("w")).values[0] == -0x1p-16);
  CheckClose(params.at("optimiser.w.steps"), {{}, {1}}, 0);

  Ok(session.Save(folder / "ck.safetensors"));
  const Session resumed =
      Ok(Compile(graph, {.checkpoint = folder / "ck.safetensors", .precision = DType::kF16}));
  Ok(step(resumed, 16));
  CHECK(attempts == 1);

  CheckError(step(resumed, std::nan("")), {"the loss is not finite"}, absl::StatusCode::kAborted);
  CHECK(attempts == 2);
}

TEST_CASE("the loss scale rises while nothing overflows") {
  const ScratchFolder folder;
  const Session session = InPrecision(RowSums(1), DType::kF16);
  BoundRun run = Ok(session.Bind(LastRow(16)));
  const auto scale_after = [&](int steps) {
    for (int i = 0; i < steps; ++i) Ok(run.Run());
    Ok(session.Save(folder / "ck.safetensors"));
    return Ok(TensorFile::Open(folder / "ck.safetensors")).metadata().at("plait.loss_scale_log2");
  };
  CHECK(scale_after(199) == "11");
  CHECK(scale_after(1) == "12");
}

TEST_CASE("an overflow in one process lowers the scale of all", "[threads]") {
  Graph graph({{"dp", 3}});
  const Var w =
      graph.Param("w", DType::kF16, {3, 1}, {{{"dp", Shard{0}}}, "", Array{{}, {0}}.ToTensor()});
  const Var x = graph.Input("x", DType::kF16, {3, 1}, {{"dp", Shard{0}}});
  graph.Output("norm", sgd(sum(x * w), {w}, {.lr = 0x1p-12, .clip_norm = 1e6}));
  std::vector<TensorMap> params(3);
  for (const absl::Status& status : InProcesses(3, [&](const Processes& processes) {
         const Session session = Ok(Compile(graph, {.processes = processes}));
         absl::Status stepped = session.Run(LastRow(4096)).status();
         params[processes.rank()] = Ok(session.Params());
         return stepped;
       })) {
    Ok(status);
  }
  for (const TensorMap& kept : params) CheckClose(kept.at("w"), {{3, 1}, {0, 0, -1}}, 0);
}

}  // namespace
}  // namespace plait::test
