// Convolution and pooling: what a split moves, what is joined, and which bits stay the same.
#include <algorithm>
#include <cmath>
#include <limits>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/checks.h"
#include "plait/tests/support/instruction_sets.h"

namespace plait::test {
namespace {

Var Filters(Graph& graph, const Shape& shape) {
  const auto seed = static_cast<unsigned>(graph.params().size());
  return graph.Param("w" + std::to_string(seed), DType::kF32, shape,
                     {.value = Random(shape, seed, -0.3, 0.3).ToTensor()});
}

// The stem of a ResNet, and then a residual block with a depthwise layer.
Graph StemAndBlock(int64_t width, int64_t positions = 1, const Shard& shard = Shard{2}) {
  Graph graph({{"sp", positions}});
  const Var x = graph.Input("x", DType::kF32, {"n", 3, "height", "width"}, {{"sp", shard}});
  Var y = conv(x, Filters(graph, {width, 3, 7, 7}), {.strides = {2, 2}, .padding = {3, 3}});
  y = max_pool(relu(y + Filters(graph, {width, 1, 1})), {{3, 3}, {2, 2}, {1, 1}});
  Var block = conv(y, Filters(graph, {width, 1, 3, 3}), {.padding = {1, 1}, .groups = width});
  block = conv(clip(block, 0, 6), Filters(graph, {width, width, 3, 3}), {.padding = {1, 1}});
  graph.Output("y", relu(y + (block * Filters(graph, {width, 1, 1}))));
  return graph;
}

Tensor ImageResult(const Graph& graph, const Tensor& x, int threads, bool fuse = true) {
  const Session session =
      Ok(Compile(graph, {.devices = {"cpu"}, .threads = threads, .fuse = fuse}));
  return Ok(session.Run({{"x", x}})).at("y");
}

TEST_CASE("a large image that is split by height moves only its borders, and keeps its bits") {
  constexpr int64_t kSide = 2048;
  constexpr int64_t kChannels = 4;
  const Graph split = StemAndBlock(kChannels, 4);
  const PlanReport report = Ok(Explain(
      split, {.devices = {"cpu"}, .dims = {{"n", 1}, {"height", kSide}, {"width", kSide}}}));
  // At each of the 3 borders, the stem needs 3 + 2 rows, the pool 1, and the block's layers 2 each.
  CHECK(report.moved_bytes ==
        (5 * kSide * 3 + (kSide / 2 + kSide / 4 * 2 * 2) * kChannels) * 3 * 4);

  const Tensor x = Ok(Tensor::Allocate(DType::kF32, {1, 3, kSide, kSide}));
  std::generate_n(x.data<float>(), x.size(),
                  [i = 0]() mutable { return static_cast<float>(++i % 1013) / 500 - 1; });
  CHECK(SameBits(ImageResult(split, x, 2), ImageResult(StemAndBlock(kChannels), x, 2)));
}

TEST_CASE("a convolution's bits depend on no threads, batch, joins, pieces or vector width") {
  constexpr int64_t kChannels = 70;
  const Graph graph = StemAndBlock(kChannels);
  const Tensor x = Random({3, 3, 45, 38}, 1).ToTensor();
  const Tensor want = ImageResult(graph, x, 1);
  CHECK(SameBits(ImageResult(graph, x, 3, /*fuse=*/false), want));
  CHECK(SameBits(ImageResult(graph, Ok(x.Slice(0, 1, 2)), 2), Ok(want.Slice(0, 1, 2))));
  // One piece is empty, and another is narrower than a halo.
  CHECK(SameBits(ImageResult(StemAndBlock(kChannels, 4, {2, 1, {20, 0, 1, 24}}), x, 2), want));
  ForEachInstructionSet([&] {
    // SSE2 alone has no fused multiply-add.
    if ((hwy::SupportedTargets() & ~HWY_SSE2) != 0) CHECK(SameBits(ImageResult(graph, x, 2), want));
  });
}

TEST_CASE(
    "a chain of convolutions absorbs its elementwise nodes, and is transposed only at its ends") {
  const PlanReport report = Ok(Explain(
      StemAndBlock(8), {.devices = {"cpu"}, .dims = {{"n", 2}, {"height", 64}, {"width", 64}}},
      Listings::kAll));
  CHECK(report.instructions.find("conv+add+relu") != std::string::npos);
  CHECK(report.instructions.find("depthwise+clip") != std::string::npos);
  CHECK(report.instructions.find("conv+mul+add+relu") != std::string::npos);
  // The pool also copies its small table of taps.
  CHECK(report.kernels + report.copies == 7);
}

TEST_CASE("a wide 3x3 convolution gives infinities and huge numbers where the plain sum does") {
  constexpr int64_t kChannels = 50;
  constexpr int64_t kSide = 7;
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  Array x = Array::Of(Random({1, kChannels, kSide, kSide}, 1).ToTensor(DType::kBF16));
  const auto pixel = [&](int64_t c, int64_t row, int64_t column) -> double& {
    return x.values[(c * kSide + row) * kSide + column];
  };
  pixel(3, 2, 2) = kInfinity;
  pixel(49, 3, 4) = -kInfinity;
  pixel(8, 0, 6) = std::nan("");
  pixel(20, 6, 1) = pixel(20, 6, 2) = 0x1p127;  // Their sum overflows.
  const Array w =
      Array::Of(Random({kChannels, kChannels, 3, 3}, 2, 0.1, 0.4).ToTensor(DType::kBF16));
  Array want{{1, kChannels, kSide - 2, kSide - 2}};
  for (int64_t i = 0; i < ElementCount(want.shape); ++i) {
    const int64_t output = i / 25;
    double& sum = want.values.emplace_back();
    for (int64_t tap = 0; tap < kChannels * 9; ++tap) {
      sum += pixel(tap / 9, i / 5 % 5 + tap / 3 % 3, i % 5 + tap % 3) *
             w.values[output * kChannels * 9 + tap];
    }
  }
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    Graph graph({{"sp", 2}});
    graph.Output(
        "y",
        conv(graph.Input("x", dtype, {1, kChannels, kSide, kSide}, {{"sp", Shard{2}}}),
             graph.Param("w", dtype, {kChannels, kChannels, 3, 3}, {.value = w.ToTensor(dtype)}),
             {.dtype = DType::kF32}));
    const Array got = Array::Of(ImageResult(graph, x.ToTensor(dtype), 2));
    for (size_t i = 0; i < want.values.size(); ++i) {
      CAPTURE(dtype, i, got.values[i], want.values[i]);
      CHECK(std::isnan(got.values[i]) == std::isnan(want.values[i]));
      if (std::isinf(want.values[i])) CHECK(got.values[i] == want.values[i]);
      if (!std::isfinite(want.values[i])) continue;
      const double tolerance = 1e-4 * std::max(std::abs(want.values[i]), 10.0);
      CHECK(std::abs(got.values[i] - want.values[i]) <= tolerance);
    }
  }
}

TEST_CASE("groups without channels give zeros when their weights are split") {
  Graph graph({{"tp", 3}});
  const Var w = graph.Input("w", DType::kF32, {6, 0, 1}, {{"tp", Shard{0}}});
  graph.Output("y", conv(graph.Input("x", DType::kF32, {1, 0, 1}), w, {.groups = 3}));
  const TensorMap inputs = {{"x", Random({1, 0, 1}, 1).ToTensor()},
                            {"w", Random({6, 0, 1}, 2).ToTensor()}};
  CheckClose(RunOnce(graph, inputs).at("y"), {{1, 6, 1}, std::vector<double>(6)});
}

TEST_CASE("a window that does not suit its image is refused") {
  const auto refusal = [](const std::function<Var(Var, Var)>& build) {
    Graph graph;
    graph.Output("y", build(graph.Input("x", DType::kF32, {1, 4, 5}), Filters(graph, {4, 4, 3})));
    return Compile(graph).status();
  };
  CheckError(refusal([](Var x, Var w) { return conv(x, w, {.padding = {1, 1, 1}}); }),
             {"padding has 3 entries"});
  CheckError(refusal([](Var x, Var w) { return conv(x, w, {.groups = 0}); }), {"groups is 0"});
  CheckError(refusal([](Var x, Var w) { return conv(x, w, {.dilations = {int64_t{1} << 62}}); }),
             {"dilations"});
  CheckError(refusal([](Var x, Var w) { return conv_transpose(x, w, {.padding = {4}}); }),
             {"removes 8", "span only 7"});
  CheckError(refusal([](Var x, Var /*w*/) { return max_pool(sum(x, {{0}}), {{2}}); }),
             {"spatial axes"});
  CheckError(refusal([](Var x, Var /*w*/) { return avg_pool(x, {{6}}); }), {"spans 6", "only 5"});
}

}  // namespace
}  // namespace plait::test
