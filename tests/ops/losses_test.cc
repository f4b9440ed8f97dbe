// The losses that need not hold their logits: their values, their memory and the order of their
// sums.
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

constexpr int64_t kMebibyte = 1 << 20;
constexpr int64_t kManyClasses = 8301;  // Each half of them has more than one chunk.

Var InputOf(Graph& graph, const TensorMap& feeds, const std::string& name,
            const Placement& placement = {}) {
  const Tensor& fed = feeds.at(name);
  return graph.Input(name, fed.dtype(), {fed.shape().begin(), fed.shape().end()}, placement);
}

// Outputs the loss, and the gradient of each of `wrt` as "d0", "d1" and so on.
void OutputWithGradients(Graph& graph, Var loss, const std::vector<Var>& wrt,
                         const std::vector<Var>& seeds = {}) {
  graph.Output("loss", loss);
  for (int i = 0; const Var& gradient : grad({loss}, wrt, seeds)) {
    graph.Output("d" + std::to_string(i++), gradient);
  }
}

bool FusesLinearLoss(const Graph& graph) {
  return Ok(Explain(graph, {}, Listings::kNodes)).nodes.find("linear_cross_entropy(") !=
         std::string::npos;
}

void CheckSameBits(const TensorMap& got, const TensorMap& want) {
  for (const auto& [name, tensor] : want) {
    INFO(name);
    CHECK(SameBits(got.at(name), tensor));
  }
}

void CheckAgainstDecomposition(const Graph& graph, const TensorMap& feeds, double tolerance) {
  const TensorMap got = RunOnce(graph, feeds);
  for (const auto& [name, want] : Ok(Ok(Compile(graph, {.fuse = false})).Run(feeds))) {
    INFO(name);
    CheckClose(got.at(name), Array::Of(want), tolerance);
  }
}

// The labels are at the ends of chunks, and one row is ignored.
TensorMap LinearFeeds(DType dtype) {
  const Array labels{{7}, {0, 4095, 4096, kIgnoredLabel, 4151, 8192, kManyClasses - 1}};
  return {{"x", Random({7, 5}, 1).ToTensor(dtype)},
          {"weight", Random({5, kManyClasses}, 2, -1, 1).ToTensor(dtype)},
          {"bias", Random({kManyClasses}, 3).ToTensor(dtype)},
          {"labels", labels.ToTensor(DType::kI64)},
          {"dy", Random({7}, 4).ToTensor()}};
}

struct LinearPlacements {
  Placement x, weight, bias;
};

Graph LinearLossOn(const TensorMap& feeds, std::vector<MeshAxis> mesh = {},
                   const LinearPlacements& placed = {}) {
  Graph graph(std::move(mesh));
  const Var x = InputOf(graph, feeds, "x", placed.x);
  const Var weight = InputOf(graph, feeds, "weight", placed.weight);
  const Var bias = InputOf(graph, feeds, "bias", placed.bias);
  const Var losses = cross_entropy(matmul(x, weight) + bias, InputOf(graph, feeds, "labels"),
                                   {LossReduction::kNone});
  OutputWithGradients(graph, losses, {x, weight, bias}, {InputOf(graph, feeds, "dy")});
  return graph;
}

std::map<std::string, Array> ExpectedLinearLoss(const TensorMap& feeds) {
  const auto fed = [&](const char* name) { return Array::Of(feeds.at(name)); };
  const Array labels = fed("labels");
  const Array dy = fed("dy");
  const Array logits = reference::Map({reference::MatMul(fed("x"), fed("weight")), fed("bias")},
                                      [](const auto& v) { return v[0] + v[1]; });
  const Array probabilities = reference::Softmax({logits});
  const Array dlogits = Array::Tabulate(logits.shape, [&](const Index& i) {
    const double label = labels.values[i[0]];
    const double wanted = static_cast<double>(i[1]) == label ? 1 : 0;
    return label < 0 ? 0 : dy.values[i[0]] * (probabilities[i] - wanted);
  });
  const Array known = reference::Map({labels}, [](const auto& v) { return std::max(v[0], 0.0); });
  return {{"loss", reference::Map({reference::CrossEntropy(logits, known), labels},
                                  [](const auto& v) { return v[1] < 0 ? 0 : v[0]; })},
          {"d0", reference::MatMul(dlogits, fed("weight"), {.transpose_b = true})},
          {"d1", reference::MatMul(fed("x"), dlogits, {.transpose_a = true})},
          {"d2", reference::Reduce(reference::Fold::kSum, dlogits, {0})}};
}

TEST_CASE("the loss of a linear layer matches the reference however it is split", "[anywhere]") {
  const Placement pinned = Placement::Pinned(1);
  const std::vector<LinearPlacements> splits = {
      {},
      {.x = {{"a", Shard{0}}}},
      {.weight = {{"a", Shard{1}}}},
      {{{"a", Shard{0}}}, {{"b", Shard{1}}}, {{"b", Shard{0}}}},
      {{{"a", Shard{.axis = 0, .sizes = {0, 7}}}},
       {{"b", Shard{.axis = 1, .sizes = {kManyClasses, 0}}}}},
      {{{"a", Shard{0}}}, {{"a", Shard{1}}, {"b", Shard{1}}}},
      {{{"a", Shard{1}}}, {{"a", Shard{0}}}},
      {{{"a", Shard{0}}, {"b", Shard{1}}}, {{"a", Shard{0}}}},
      {pinned, pinned, pinned}};
  for (const auto& [dtype, tolerance] :
       {std::pair{DType::kF32, 3e-6}, {DType::kF16, 2e-3}, {DType::kBF16, 1.6e-2}}) {
    const TensorMap feeds = LinearFeeds(dtype);
    const std::map<std::string, Array> want = ExpectedLinearLoss(feeds);
    for (size_t i = 0; i < splits.size(); i += dtype == DType::kF32 ? 1 : 3) {
      const Graph graph = LinearLossOn(feeds, {{"a", 2}, {"b", 2}}, splits[i]);
      REQUIRE(FusesLinearLoss(graph));
      for (const auto& [name, got] : RunOnce(graph, feeds)) {
        INFO(name << " in " << Name(dtype) << ", split " << i);
        CheckClose(got, want.at(name), tolerance);
      }
    }
  }
}

TEST_CASE("the ways to write a language model's loss are fused, and keep their values",
          "[anywhere]") {
  constexpr MatMulOptions kTied{.transpose_b = true};
  const SliceOptions shift{.axis = 1, .stop = -1};
  using Head = std::function<Var(Var, Var, Var)>;
  const auto flat = [](Var x) { return reshape(x, {6, -1}); };
  const auto wide = [](Var x) { return cast(x, DType::kF32); };
  const std::vector<std::pair<DType, Head>> heads = {
      {DType::kF32, [&](Var x, Var w, Var) { return flat(slice(matmul(x, w, kTied), shift)); }},
      {DType::kF32,
       [&](Var x, Var w, Var b) {
         const Var logits = reshape(b, {1, 1, -1}) + matmul(x, transpose(w, {1, 0}));
         return slice(flat(slice(logits, shift)), {.axis = -1, .start = 3, .stop = -5});
       }},
      {DType::kBF16,
       [&](Var x, Var w, Var b) { return flat(slice(wide(matmul(x, w, kTied) + b), shift)); }},
      {DType::kF16, [&](Var x, Var w, Var b) {
         const Var product = matmul(flat(slice(x, shift)), w, {false, true, DType::kF32});
         return cast(product + wide(b), DType::kF16);
       }}};
  for (int index = 0; const auto& [dtype, head] : heads) {
    const TensorMap feeds = {
        {"x", Random({2, 4, 5}, 1).ToTensor(dtype)},
        {"w", Random({kManyClasses, 5}, 2, -1, 1).ToTensor(dtype)},
        {"b", Random({kManyClasses}, 3).ToTensor(dtype)},
        {"labels", Array{{6}, {9, kIgnoredLabel, 8200, 4100, 9, 0}}.ToTensor(DType::kI32)}};
    Graph graph({{"dp", 2}, {"tp", 2}});
    const Var x = InputOf(graph, feeds, "x", {{"dp", Shard{0}}});
    const Var w = InputOf(graph, feeds, "w", {{"tp", Shard{0}}});
    const Var b = InputOf(graph, feeds, "b");
    OutputWithGradients(graph, cross_entropy(head(x, w, b), InputOf(graph, feeds, "labels")),
                        {x, w, b});
    INFO("head " << index++);
    CHECK(FusesLinearLoss(graph));
    CheckAgainstDecomposition(graph, feeds,
                              dtype == DType::kF32   ? 3e-6
                              : dtype == DType::kF16 ? 2e-3
                                                     : 1.6e-2);
  }
}

TEST_CASE("a frozen linear layer gives each row's loss, for any shape of x", "[anywhere]") {
  for (const Shape& shape : {Shape{5}, {2, 3, 5}, {0, 5}, {3, 0}}) {
    INFO(ToString(shape));
    const int64_t rows = ElementCount(std::span(shape).first(shape.size() - 1));
    const TensorMap feeds = {{"x", Random(shape, 1).ToTensor()},
                             {"labels", Random({rows}, 2, 0, kManyClasses).ToTensor(DType::kI64)},
                             {"dy", Random({rows}, 4).ToTensor()}};
    const Tensor frozen = Random({shape.back(), kManyClasses}, 3, -1, 1).ToTensor();
    Graph graph;
    const Var x = InputOf(graph, feeds, "x");
    const Var weight =
        graph.Param("weight", DType::kF32, {shape.back(), kManyClasses}, {.value = frozen});
    const Var losses = cross_entropy(reshape(matmul(x, weight), {rows, kManyClasses}),
                                     InputOf(graph, feeds, "labels"), {LossReduction::kNone});
    OutputWithGradients(graph, losses, {x}, {InputOf(graph, feeds, "dy")});
    CHECK(FusesLinearLoss(graph));
    CheckAgainstDecomposition(graph, feeds, 3e-6);
  }
}

// Megatron's layout splits the sequence and the vocabulary over the same devices.
TEST_CASE("flattening the logits does not move features that are split along the sequence") {
  const auto moved = [](bool flattens) {
    Graph graph({{"tp", 2}});
    const Var x = graph.Input("x", DType::kF32, {4, 6, 8}, {{"tp", Shard{1}}});
    const Var weight = graph.Input("weight", DType::kF32, {8, kManyClasses}, {{"tp", Shard{1}}});
    const Var logits = matmul(x, weight);
    const Var loss = flattens ? cross_entropy(reshape(logits, {24, -1}),
                                              graph.Input("labels", DType::kI64, {24}))
                              : cross_entropy(logits, graph.Input("labels", DType::kI64, {4, 6}));
    OutputWithGradients(graph, loss, {x, weight});
    return Ok(Explain(graph)).moved_bytes;
  };
  CHECK(moved(true) == moved(false));
}

TEST_CASE("the loss of a linear layer takes extreme logits, and refuses bad labels", "[anywhere]") {
  // The first chunk is masked. Two classes in other chunks tie far above the rest.
  const auto logit = [](const Index& i) {
    if (i[0] < 4096) return -std::numeric_limits<double>::infinity();
    return i[0] == 5000 || i[0] == 8300 ? 1e30 : -1e30;
  };
  TensorMap feeds = LinearFeeds(DType::kF32);
  feeds["bias"] = Array::Tabulate({kManyClasses}, logit).ToTensor();
  feeds["dy"] = Array{{7}, {1, 3, 1, 1, 1, 1, 1}}.ToTensor();
  const auto run = [&](double label) {
    feeds["labels"] = Array{{7}, {5000, 8300, label, -100, -100, -100, -100}}.ToTensor(DType::kI64);
    return SessionOf(LinearLossOn(feeds)).Run(feeds);
  };
  const TensorMap got = Ok(run(kIgnoredLabel));
  CheckClose(got.at("loss"), {{7}, {std::log(2), std::log(2), 0, 0, 0, 0, 0}});
  Array dbias{{kManyClasses}, std::vector<double>(kManyClasses)};
  dbias.values[5000] = 1;
  dbias.values[8300] = -1;
  CheckClose(got.at("d2"), dbias);
  CheckError(run(kManyClasses).status(), {"cross_entropy", "label 8301", "8301 classes"});
  CheckError(run(-1).status(), {"cross_entropy", "label -1"});
}

// Returns a language model's loss with its gradients. Outputting the logits keeps it unfused.
Graph VocabularyLoss(int64_t classes, int64_t tp = 1, bool outputs_logits = false) {
  Graph graph({{"tp", tp}});
  const Var x = graph.Input("x", DType::kF32, {2048, 768});
  const Var weight = graph.Input("weight", DType::kF32, {classes, 768}, {{"tp", Shard{0}}});
  const Var logits = matmul(x, weight, {.transpose_b = true});
  if (outputs_logits) graph.Output("logits", logits);
  OutputWithGradients(graph, cross_entropy(logits, graph.Input("labels", DType::kI64, {2048})),
                      {x, weight});
  return graph;
}

TEST_CASE("the loss of a linear layer never holds its logits, nor moves more for that",
          "[anywhere]") {
  // The logits would take 393 MiB. A GPU's figure includes the 32 MiB of cuBLASLt.
  for (const int64_t classes : {50257, 500000}) {
    const Graph graph = VocabularyLoss(classes);
    SessionOptions options = Fitted(Hardware(), graph);
    options.threads = 2;
    CHECK(Ok(Explain(graph, options)).workspace_bytes <= 96 * kMebibyte);
  }
  CHECK(Ok(Explain(VocabularyLoss(50257, 3))).moved_bytes ==
        Ok(Explain(VocabularyLoss(50257, 3, /*outputs_logits=*/true))).moved_bytes);
}

TEST_CASE("logits of few classes, or with another reader, are computed only once") {
  CHECK(FusesLinearLoss(VocabularyLoss(8192)));
  CHECK(!FusesLinearLoss(VocabularyLoss(8191)));
  CHECK(!FusesLinearLoss(VocabularyLoss(50257, 1, /*outputs_logits=*/true)));
}

TEST_CASE("a row's cross-entropy depends neither on the threads nor on the other rows") {
  constexpr int64_t kCount = 150;
  for (const int64_t classes : {int64_t{1031}, kManyClasses}) {
    const TensorMap feeds = {{"x", Random({kCount, 131}, 1).ToTensor()},
                             {"weight", Random({131, classes}, 2, -0.2, 0.2).ToTensor()},
                             {"bias", Random({classes}, 3).ToTensor()},
                             {"labels", Random({kCount}, 4, 0, 1031).ToTensor(DType::kI64)},
                             {"dy", Random({kCount}, 5).ToTensor()}};
    TensorMap one_row = feeds;
    const auto row_of = [](const Tensor& all) { return Ok(all.Slice(0, 77, 78)); };
    for (const char* name : {"x", "labels", "dy"}) one_row[name] = row_of(feeds.at(name));
    ForEachInstructionSet([&] {
      const TensorMap want = RunOnce(LinearLossOn(feeds), feeds, 1);
      for (const int threads : {2, 5}) {
        CheckSameBits(RunOnce(LinearLossOn(feeds), feeds, threads), want);
      }
      CheckSameBits(RunOnce(LinearLossOn(one_row), one_row),
                    {{"loss", row_of(want.at("loss"))}, {"d0", row_of(want.at("d0"))}});
    });
  }
}

Graph ContrastiveLoss(int64_t pairs, int64_t features, std::vector<MeshAxis> mesh = {},
                      const Placement& placement = {}, bool with_gradients = true) {
  Graph graph(std::move(mesh));
  const Var image = graph.Input("image", DType::kF32, {pairs, features}, placement);
  const Var text = graph.Input("text", DType::kF32, {pairs, features}, placement);
  const Var scale = constant(graph, 3.0);
  const Var loss = clip_loss(image, text, scale);
  if (with_gradients) {
    OutputWithGradients(graph, loss, {image, text, scale});
  } else {
    graph.Output("loss", loss);
  }
  return graph;
}

TensorMap PairFeeds(int64_t pairs, int64_t features) {
  return {{"image", Random({pairs, features}, 1, -0.5, 0.5).ToTensor()},
          {"text", Random({pairs, features}, 2, -0.5, 0.5).ToTensor()}};
}

TEST_CASE("clip_loss keeps its logits only if they are few and spare its gradient a long product") {
  const auto workspace = [](int64_t pairs, int64_t features, bool with_gradients) {
    const Graph graph = ContrastiveLoss(pairs, features, {}, {}, with_gradients);
    return Ok(Explain(graph, {.threads = 2})).workspace_bytes / kMebibyte;
  };
  CHECK(workspace(8192, 64, true) >= 256);
  CHECK(workspace(8192, 64, true) < 256 + 16);
  CHECK(workspace(8192, 64, false) < 16);
  CHECK(workspace(8193, 64, true) < 16);
  CHECK(workspace(8192, 63, true) < 16);
}

TEST_CASE("clip_loss computes its logits again if there is no room to keep them") {
  const Graph graph = ContrastiveLoss(2048, 64);
  const SessionOptions tight{.threads = 2, .max_memory = 12 * kMebibyte};
  CHECK(Ok(Explain(graph, {.threads = 2})).memory_bytes > tight.max_memory);
  CHECK(Ok(Explain(graph, tight)).memory_bytes <= tight.max_memory);
  const TensorMap feeds = PairFeeds(2048, 64);
  CheckSameBits(Ok(Ok(Compile(graph, tight)).Run(feeds)), RunOnce(graph, feeds));
}

TEST_CASE("clip_loss has the gradients of its decomposition when it keeps its logits") {
  const TensorMap feeds = PairFeeds(801, 131);
  const TensorMap want = Ok(Ok(Compile(ContrastiveLoss(801, 131), {.fuse = false})).Run(feeds));
  for (const Shard& shard : {Shard{0}, Shard{.axis = 0, .sizes = {390, 0, 411}}, Shard{1}}) {
    const Graph graph = ContrastiveLoss(801, 131, {{"dp", 3}}, {{"dp", shard}});
    ForEachInstructionSet([&] {
      for (const auto& [name, got] : RunOnce(graph, feeds)) {
        INFO(name);
        // The gradients of the features are at most 0.004.
        CheckClose(got, Array::Of(want.at(name)), got.shape().empty() ? 3e-6 : 3e-8);
      }
    });
  }
}

TEST_CASE("the sums of clip_loss do not depend on the threads") {
  for (const int64_t features : {19, 131}) {
    const Graph graph = ContrastiveLoss(1201, features);
    const TensorMap feeds = PairFeeds(1201, features);
    ForEachInstructionSet([&] {
      const TensorMap want = RunOnce(graph, feeds, 1);
      for (const int threads : {2, 3, 8}) CheckSameBits(RunOnce(graph, feeds, threads), want);
    });
  }
}

}  // namespace
}  // namespace plait::test
