#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/ops/reference.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/instruction_sets.h"

namespace plait::test {
namespace {

enum class Activations : uint8_t { kFloat, kRounded, kGiven };

// A quantised matrix with one value for each element, as files have them.
struct PlainMatrix {
  static PlainMatrix AtRandom(const Shape& shape, int bits, int64_t block, bool one_zero_point) {
    const Shape table = {shape[0], (shape[1] + block - 1) / block};
    const double levels = 1 << bits;
    return {
        Random(shape, 1, 0, levels).ToTensor(DType::kU8),
        Random(table, 2, -1 / levels, 2 / levels).ToTensor(bits == 4 ? DType::kF16 : DType::kF32),
        Random(one_zero_point ? Shape() : table, 3, 0, levels).ToTensor(DType::kU8), bits, block};
  }

  Quantized<Var> In(Graph& graph) const {
    return QuantizedParam(graph, "w", Ok(PackQuantized(values, scales, zero_points, bits, block)));
  }

  Array Floats() const {
    const std::array parts = {Array::Of(values), Array::Of(scales), Array::Of(zero_points)};
    return Array::Tabulate(values.shape(), [&](const Index& i) {
      const Index at = {i[0], i[1] / block};
      return (parts[0][i] - parts[2][at]) * parts[1][at];
    });
  }

  Tensor values, scales, zero_points;
  int bits;
  int64_t block;
};

constexpr float kGivenScale = 1.0F / 70;
constexpr int kGivenZero = 101;

Var Multiply(Graph& graph, const PlainMatrix& w, Activations how) {
  const Var x = graph.Input("x", DType::kF32, {"rows", w.values.shape()[1]});
  if (how != Activations::kGiven) {
    return quantized_matmul(x, w.In(graph), {.round_x = how == Activations::kRounded});
  }
  return quantized_matmul(x, w.In(graph), constant(graph, kGivenScale),
                          constant(graph, kGivenZero, DType::kU8));
}

Array AsMultiplied(Array x, Activations how) {
  if (how == Activations::kRounded) {
    const Array padding = Random({x.shape[0], (32 - x.shape[1] % 32) % 32}, 0, 0, 0);
    return reference::Slice(reference::RoundByBlock(reference::Concat({x, padding}, 1)), 1, 0,
                            x.shape[1]);
  }
  for (double& value : x.values) {
    const double steps = std::nearbyint(static_cast<float>(value) / kGivenScale);
    if (how == Activations::kGiven) {
      value = std::clamp<double>(steps, -kGivenZero, 255 - kGivenZero) * kGivenScale;
    }
  }
  return x;
}

template <class Check>
void ForEachFormat(const Shape& shape, const Check& check) {
  using enum Activations;
  for (const auto& [how, bits, block] : {std::tuple(kFloat, 4, 16),
                                         {kFloat, 8, 64},
                                         {kRounded, 8, 1 << 20},
                                         {kRounded, 8, 32},
                                         {kRounded, 4, 32},
                                         {kRounded, 4, 128},
                                         {kGiven, 8, 1 << 20}}) {
    for (const bool one_zero_point : {true, false}) {
      INFO("form " << static_cast<int>(how) << ", " << bits << " bits in blocks of " << block
                   << (one_zero_point ? ", one zero point" : ""));
      check(PlainMatrix::AtRandom(shape, bits, block, one_zero_point), how);
    }
  }
}

Tensor RunY(const Graph& graph, const Tensor& x, const SessionOptions& options) {
  return Ok(Ok(Compile(graph, options)).Run({{"x", x}})).at("y");
}

TEST_CASE("quantised products of odd sizes match the reference, fused or not", "[anywhere]") {
  ForEachFormat({41, 420}, [](const PlainMatrix& w, Activations how) {
    Graph graph;
    graph.Output("y", Multiply(graph, w, how));
    SessionOptions options = Fitted(Hardware(), graph);
    const Tensor x = Random({19, 420}, 4).ToTensor();
    const Array want =
        reference::MatMul(AsMultiplied(Array::Of(x), how), w.Floats(), {.transpose_b = true});
    for (const int64_t rows : {1, 6, 19}) {
      CheckClose(RunY(graph, Ok(x.Slice(0, 0, rows)), options), reference::Slice(want, 0, 0, rows),
                 3e-6);
    }
    options.fuse = false;
    CheckClose(RunY(graph, x, options), want, 3e-6);
  });
}

TEST_CASE("a row of a quantised product has the same bits in any batch, on any threads") {
  ForEachFormat({400, 512}, [](const PlainMatrix& w, Activations how) {
    Graph graph;
    const Var bias = constant(graph, Random({400}, 5).ToTensor());
    const Var sum = Multiply(graph, w, how) + bias;
    graph.Output("y", tanh(sum + slice(Ok(graph.Find("x")), {.axis = 1, .stop = 400})));
    const Tensor x = Random({77, 512}, 4).ToTensor();
    const Tensor want = RunY(graph, x, {.threads = 1, .join_kernels = false});
    ForEachInstructionSet([&] {
      if (hwy::SupportedTargets() == HWY_SSE2) return;  // It has no fused multiply-add.
      CHECK(SameBits(RunY(graph, x, {.threads = 3}), want));
    });
    for (int64_t rows = 1; rows < 8; ++rows) {
      CHECK(SameBits(RunY(graph, Ok(x.Slice(0, 9, 9 + rows)), {.threads = 2}),
                     Ok(want.Slice(0, 9, 9 + rows))));
    }
  });
}

TEST_CASE("integer sums of the largest values neither saturate nor wrap") {
  constexpr int64_t kDepth = 1 << 15;
  const auto filled = [](const Shape& shape, double value, DType dtype) {
    return Random(shape, 0, value, value).ToTensor(dtype);
  };
  for (const auto& [how, bits] : {std::pair(Activations::kRounded, 8),
                                  {Activations::kRounded, 4},
                                  {Activations::kGiven, 8}}) {
    const double most = (1 << bits) - 1;
    Graph graph;
    graph.Output("y",
                 Multiply(graph,
                          {filled({2, kDepth}, most, DType::kU8), filled({2, 1}, 1, DType::kF32),
                           filled({}, 0, DType::kU8), bits, kDepth},
                          how));
    for (const double x : {-8, 8}) {
      const double sum = AsMultiplied({{1, 1}, {x}}, how).values[0] * most * kDepth;
      ForEachInstructionSet([&] {
        CheckClose(RunY(graph, filled({1, kDepth}, x, DType::kF32), {}), {{1, 2}, {sum, sum}},
                   2e-5);
      });
    }
  }
}

TEST_CASE("rounding does not hide an activation that is not finite", "[anywhere]") {
  ForEachFormat({16, 64}, [](const PlainMatrix& w, Activations how) {
    Graph graph;
    graph.Output("y", Multiply(graph, w, how));
    Array x = Random({4, 64}, 4);
    x.values[40] = std::numeric_limits<double>::quiet_NaN();
    x.values[64 + 3] = -std::numeric_limits<double>::infinity();
    std::fill(x.values.begin() + 128, x.values.begin() + 160, 0);
    std::fill(x.values.begin() + 160, x.values.begin() + 192, 1e-42);
    const auto check = [&] {
      const Array y = Array::Of(RunOnce(graph, {{"x", x.ToTensor()}}).at("y"));
      // With a given scale, an infinity saturates, as in ONNX.
      const int64_t bad_rows = how == Activations::kGiven ? 1 : 2;
      ForEachIndex(y.shape,
                   [&](const Index& i) { CHECK(std::isfinite(y[i]) == (i[0] >= bad_rows)); });
    };
    ForEachInstructionSet(check);
  });
}

TEST_CASE("a lookup in a padded table counts from its last real row", "[anywhere]") {
  const PlainMatrix w = PlainMatrix::AtRandom({21, 40}, 4, 32, false);
  Graph graph;
  graph.Output("y", dequantize(w.In(graph), graph.Input("ids", DType::kI64, {3})));
  const Session session = SessionOf(graph);
  const Array ids{{3}, {20, -1, -21}};
  CheckClose(Ok(session.Run({{"ids", ids.ToTensor(DType::kI64)}})).at("y"),
             reference::Gather(w.Floats(), ids, 0));
  CheckError(session.Run({{"ids", Array{{3}, {0, 21, 0}}.ToTensor(DType::kI64)}}).status(),
             {"id 21", "out of range"});
}

TEST_CASE("parts that are no quantised matrix are refused") {
  const PlainMatrix w = PlainMatrix::AtRandom({16, 64}, 8, 16, false);
  CheckError(PackQuantized(w.values, w.scales, w.zero_points, 4, 16).status(), {"fit in 4 bits"});
  CheckError(PackQuantized(w.values, w.scales, w.zero_points, 8, 24).status(), {"block", "24"});
  CheckError(PackQuantized(w.values, w.scales, w.zero_points, 8, 32).status(),
             {"scales", "[16, 2]"});
  for (const auto& [how, words] :
       {std::pair(Activations::kRounded, "at least 32"), {Activations::kGiven, "one block"}}) {
    Graph graph;
    graph.Output("y", Multiply(graph, w, how));
    CheckError(Compile(graph).status(), {"quantized_matmul", words});
  }
  Graph graph;
  graph.Output("y", quantized_matmul(graph.Input("x", DType::kF32, {96}), w.In(graph)));
  CheckError(Compile(graph).status(), {"[96]", "64 elements"});
}

Array RoundTrip(const Tensor& matrix, int bits) {
  Graph graph;
  graph.Output("y", dequantize(QuantizedParam(graph, "w", Ok(QuantizeMatrix(matrix, bits)))));
  return Array::Of(RunOnce(graph).at("y"));
}

TEST_CASE("int8 is within half a step, and int4 is closer than rounding between a block's ends") {
  const Array weights = Array::Of(Random({35, 96}, 1).ToTensor());
  double plain = 0;
  for (auto block = weights.values.begin(); block != weights.values.end(); block += 32) {
    const auto [low, high] = std::ranges::minmax(std::span(block, 32));
    for (const double x : std::span(block, 32)) {
      plain += std::pow(std::remainder(x - low, (high - low) / 15), 2);
    }
  }
  const auto squared_error = [&](const Array& got) {
    double total = 0;
    ForEachIndex(got.shape, [&](const Index& i) { total += std::pow(got[i] - weights[i], 2); });
    return total;
  };
  ForEachInstructionSet([&] {
    CheckClose(RoundTrip(weights.ToTensor(), 8).ToTensor(), weights, 0.5 / 127);
    CHECK(squared_error(RoundTrip(weights.ToTensor(), 4)) < plain);
  });
}

TEST_CASE("quantising keeps zeros, and does not hide a weight that is not finite") {
  Array weights = Random({3, 32}, 0, 0, 0);
  weights.values[32] = std::numeric_limits<double>::infinity();
  weights.values[64] = std::numeric_limits<double>::quiet_NaN();
  for (const int bits : {8, 4}) {
    const Array got = RoundTrip(weights.ToTensor(), bits);
    ForEachIndex(got.shape,
                 [&](const Index& i) { CHECK((i[0] == 0 ? got[i] == 0 : std::isnan(got[i]))); });
  }
}

// A language model in little, whose head is a transposed copy of its table.
Graph TiedModel(int64_t tp, bool trains = false) {
  Graph graph({{"tp", tp}});
  const auto param = [&](const char* name, const Array& value, const Placement& placement = {}) {
    return graph.Param(name, DType::kF32, value.shape, {placement, "", value.ToTensor()});
  };
  const Array table = Random({50, 64}, 1, -0.3, 0.3);
  Var x = gather(param("table", table), graph.Input("ids", DType::kI64, {"rows"}));
  const Var up = param("up", Random({192, 64}, 2, -0.3, 0.3), {{"tp", Shard{0}}});
  const Var down = param("down", Random({192, 2, 64}, 3, -0.1, 0.1), {{"tp", Shard{0}}});
  x = x + matmul(tanh(matmul(x, up, {.transpose_b = true})).Named("hidden"),
                 reshape(slice(down, {.axis = 1, .start = -1}), {192, 64}));
  const Var adapter = param("adapter", Random({64, 64}, 4, -0.2, 0.2));
  const Var y = matmul(matmul(x, adapter), param("head", reference::Transpose(table, {1, 0})));
  graph.Output("y", y);
  if (trains) graph.Output("norm", sgd(mean(y * y), {adapter}, {.lr = 1}));
  return graph;
}

TensorMap SomeIds() { return {{"ids", Random({9}, 5, 0, 50).ToTensor(DType::kI64)}}; }

Session QuantizedSession(const Graph& graph, Quantization quantize,
                         const std::string& checkpoint = "") {
  SessionOptions options = Fitted(Hardware(), graph);
  options.quantize = quantize;
  options.checkpoint = checkpoint;
  return Ok(Compile(graph, options));
}

std::vector<std::string> ParamNames(const Session& session) {
  std::vector<std::string> names;
  for (const auto& [name, tensor] : Ok(session.Params())) {
    if (!name.ends_with("scales") && !name.ends_with("zero_points")) names.push_back(name);
  }
  return names;
}

TEST_CASE("a quantised model is close to its original on any mesh, and has one tied table",
          "[anywhere]") {
  const Array want = Array::Of(RunOnce(TiedModel(1), SomeIds()).at("y"));
  for (const int64_t tp : {1, 3}) {
    const Session int8 = QuantizedSession(TiedModel(tp), Quantization::kInt8);
    CheckClose(Ok(int8.Run(SomeIds())).at("y"), want, 0.02);
    const Session int4 = QuantizedSession(TiedModel(tp), Quantization::kInt4);
    CheckClose(Ok(int4.Run(SomeIds())).at("y"), want, 0.12);
    CHECK(ParamNames(int4) ==
          std::vector<std::string>{"adapter.int4", "down.int4", "head.int8", "up.int4"});
    CHECK(Ok(int4.Explain({{"rows", 9}})).moved_bytes ==
          Ok(SessionOf(TiedModel(tp)).Explain({{"rows", 9}})).moved_bytes);
  }
}

TEST_CASE("a quantised graph can be planned without its weights, and saved with them") {
  const ScratchFolder folder;
  Graph stored = TiedModel(2);
  Ok(MoveValuesToWeights(stored, folder / "floats.safetensors"));
  SessionOptions options{.dims = {{"rows", 9}}, .quantize = Quantization::kInt4};
  const Tensor want = Ok(Ok(Compile(stored, options)).Run(SomeIds())).at("y");

  Graph quantized = Ok(Quantize(stored, options));
  Ok(MoveValuesToWeights(quantized, folder / "int4.safetensors"));
  Ok(SaveGraph(quantized, folder / "int4.json"));
  CHECK(
      SameBits(Ok(Ok(Compile(Ok(LoadGraph(folder / "int4.json")))).Run(SomeIds())).at("y"), want));

  stored.SetWeights(folder / "missing.safetensors");
  CHECK(Ok(Explain(stored, options)).memory_bytes <
        Ok(Explain(stored, {.dims = options.dims})).memory_bytes / 3);
  CHECK_FALSE(Compile(stored, options).ok());
}

TEST_CASE("an adapter trains over quantised weights, and resumes from either kind of checkpoint") {
  const ScratchFolder folder;
  const Graph graph = TiedModel(1, /*trains=*/true);
  const auto step = [](const Session& session) {
    Ok(session.Run(SomeIds()));
    return Ok(session.Params()).at("adapter");
  };
  const Session floats = SessionOf(graph);
  const Session int8 = QuantizedSession(graph, Quantization::kInt8);
  CheckClose(step(int8), Array::Of(step(floats)), 1e-3);
  Ok(floats.Save(folder / "floats.safetensors"));
  Ok(int8.Save(folder / "int8.safetensors"));
  const Tensor want = step(int8);
  CHECK(SameBits(step(QuantizedSession(graph, Quantization::kInt8, folder / "int8.safetensors")),
                 want));
  CheckClose(step(QuantizedSession(graph, Quantization::kNone, folder / "int8.safetensors")),
             Array::Of(want), 1e-3);
  CheckClose(step(QuantizedSession(graph, Quantization::kInt8, folder / "floats.safetensors")),
             Array::Of(want), 1e-3);
}

// Returns a frozen matrix, which is in the weights, under a head that starts from its own value.
Graph HeadOverWeights(const std::string& weights, bool trains) {
  Graph graph;
  graph.SetWeights(weights);
  const Var w = graph.Param("w", DType::kF32, {64, 48});
  const Var head = graph.Param("head", DType::kF32, {48}, {.value = Random({48}, 2).ToTensor()});
  const Var y = matmul(graph.Input("x", DType::kF32, {3, 64}), w) * head;
  graph.Output("y", y);
  if (trains) sgd(mean(y), {head}, {.lr = 1});
  return graph;
}

TEST_CASE("a quantised session's files hold the float weights, and never the quantised ones") {
  const ScratchFolder folder;
  const std::string path = folder / "weights.safetensors", copy = folder / "copy.safetensors";
  const TensorMap stored = {{"w", Random({64, 48}, 1).ToTensor()},
                            {"other", Random({2}, 3).ToTensor()}};
  const TensorMap x = {{"x", Random({3, 64}, 4).ToTensor()}};
  const auto session = [](const std::string& weights, bool trains,
                          const std::string& checkpoint = "") {
    return Compile(HeadOverWeights(weights, trains),
                   {.checkpoint = checkpoint, .quantize = Quantization::kInt8});
  };
  Ok(SaveSafetensors(path, stored));
  const Tensor want = Ok(Ok(session(path, false)).Run(x)).at("y");
  CheckError(Ok(session(path, false)).Save(path), {"trains nothing"});

  for (const bool weights_only : {false, true}) {
    Ok(Ok(session(path, true)).Save(path, {.weights_only = weights_only}));
    const TensorFile saved = Ok(TensorFile::Open(path));
    for (const auto& [name, tensor] : stored) CHECK(SameBits(Ok(saved.Read(name)), tensor));
    CHECK_FALSE(saved.Has("w.int8"));
  }

  // Parts of another matrix, under the names that quantising gives, change nothing.
  TensorMap stale = stored;
  stale["w.int8"] = Ok(QuantizeMatrix(Random({48, 64}, 5).ToTensor(), 8)).values;
  Ok(SaveSafetensors(copy, stale, {{"plait.weights", "1"}}));
  CHECK(SameBits(Ok(Ok(session(copy, false)).Run(x)).at("y"), want));

  Ok(SaveSafetensors(copy, x));
  CheckError(session(path, false, copy).status(), {"unknown tensor"});

  const Graph whole = Ok(Quantize(HeadOverWeights(path, false), {.quantize = Quantization::kInt8}));
  CHECK(whole.weights().empty());
  CHECK(SameBits(Ok(Ok(Compile(whole)).Run(x)).at("y"), want));
}

TEST_CASE("a cast of half weights makes no copy of them") {
  const Tensor weights = Random({400, 128}, 1).ToTensor(DType::kBF16);
  Graph graph;
  const Var w = graph.Param("w", DType::kBF16, weights.shape(), {.value = weights});
  graph.Output("y", matmul(graph.Input("x", DType::kF32, {3, 400}), cast(w, DType::kF32)));
  CHECK(Ok(Explain(graph, {})).kernels == 1);
  const Tensor x = Random({3, 400}, 2).ToTensor();
  CHECK(SameBits(RunY(graph, x, {}), RunY(graph, x, {.join_kernels = false})));
}

}  // namespace
}  // namespace plait::test
