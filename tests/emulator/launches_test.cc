// Tests how many launches some common jobs take, counted as CUDA and cuBLASLt receive them.
#include <algorithm>
#include <fstream>
#include <sstream>

#include <absl/strings/str_replace.h>
#include <catch2/catch_test_macros.hpp>

#include "plait/tests/emulator/fixture.h"
#include "plait/tests/support/requests.h"

namespace plait::test {
namespace {

absl::StatusOr<Tensor> Unset(const Declaration& param) {
  Shape shape;
  for (const Dim& dim : param.shape) shape.push_back(dim.size);
  return Tensor::Allocate(param.dtype, shape);
}

// Returns the work of one run on one GPU, except its feeds and fetches. None of it is carried out.
std::vector<emulator::Work> WorkOf(const Graph& graph, const DimSizes& dims = {}) {
  std::vector<emulator::Work> all;
  controls().recorder = [&](const emulator::Work& work) {
    const auto* copy = std::get_if<emulator::CopyCall>(&work);
    if (copy == nullptr || copy->within_gpu) all.push_back(work);
  };
  Ok(Ok(Compile(graph, {.devices = {"cuda:0"}, .missing_param = Unset})).WarmUp(dims));
  controls().recorder = nullptr;
  return all;
}

Graph MiniLm(DType dtype) {
  std::ostringstream text;
  text << std::ifstream("examples/minilm/graph.json").rdbuf();
  const std::string typed = R"("constant", "dtype": ")" + std::string(Name(dtype)) + '"';
  Graph graph = Ok(ParseGraph(
      absl::StrReplaceAll(text.str(), {{"f32", Name(dtype)}, {R"("constant")", typed}})));
  graph.SetWeights("");
  return graph;
}

TEST_CASE_METHOD(FreshMachine, "MiniLM takes at most 75 launches", "[emulated]") {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    const size_t launches = WorkOf(MiniLm(dtype), {{"batch", 8}, {"seq", 128}}).size();
    CHECK(launches > 42);  // Its products and its attention alone take this many.
    CHECK(launches <= 75);
  }
}

// Returns what one run of sentences of different lengths gives the GPUs, none of which is done.
std::vector<emulator::Work> WorkOfSentences(int64_t count, int64_t dp) {
  std::vector<emulator::Work> all;
  Graph graph = MiniLm(DType::kF16);
  graph.SetMeshAxis("dp", dp);
  controls().recorder = [&](const emulator::Work& work) { all.push_back(work); };
  const Session session = Ok(Compile(graph, {.devices = SomeGpus(dp), .missing_param = Unset}));
  const Batcher batcher = Ok(Batcher::Create(session, {.max_running = kOneAtATime}));
  std::vector<Request> requests;
  for (int64_t length = 9; length < 9 + count; ++length) {
    const Tensor ones = Ok(Tensor::Of({1, length}, std::vector<int64_t>(length, 1)));
    requests.push_back({{{"input_ids", ones}, {"attention_mask", ones}}});
  }
  Together(batcher, requests);  // Planning uploads constants.
  all.clear();
  for (const Answer& answer : Together(batcher, requests)) Ok(answer.status());
  controls().recorder = nullptr;
  CHECK(batcher.stats().runs == 2);
  return all;
}

TEST_CASE_METHOD(FreshMachine, "sentences share their products, and cross to a GPU and back once",
                 "[emulated]") {
  const auto count = []<class Call>(const std::vector<emulator::Work>& all, Call /*kind*/) {
    return std::ranges::count_if(
        all, [](const auto& work) { return std::holds_alternative<Call>(work); });
  };
  const std::vector<emulator::Work> two = WorkOfSentences(2, 1), four = WorkOfSentences(4, 1);
  CHECK(count(four, emulator::ProductCall()) == 36);
  CHECK(count(four, emulator::CopyCall()) == 2);
  CHECK(four.size() - two.size() <= 40U);
  // Both GPUs take part, although a sentence alone would use only the first.
  CHECK(count(WorkOfSentences(2, 2), emulator::CopyCall()) >= 4);
}

TEST_CASE_METHOD(FreshMachine, "MiniLM's workspace has no room for scores", "[emulated]") {
  const Session session =
      Ok(Compile(MiniLm(DType::kF32), {.devices = {"cuda:0"}, .missing_param = Unset}));
  // cuBLASLt has 32 MiB of it, and one layer's scores would take 24.
  CHECK(Ok(session.Explain({{"batch", 2}, {"seq", 512}})).workspace_bytes <= 56 << 20);
}

TEST_CASE_METHOD(FreshMachine, "AdamW adds fewer than two launches for each param", "[emulated]") {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    const auto launches = [&](bool steps) {
      Graph graph = MiniLm(dtype);
      std::vector<Var> params;
      for (const Declaration& param : graph.params()) params.push_back(*graph.Find(param.name));
      const Var loss = sum(*graph.Find("embedding"));
      graph.Output("loss", loss);
      const std::vector<Var> results =
          steps ? std::vector{adamw(loss, params, {.lr = 0.1, .clip_norm = 1})}
                : grad(loss, params);
      for (const Var& y : results) graph.Output("y" + std::to_string(graph.outputs().size()), y);
      return std::ssize(WorkOf(graph, {{"batch", 2}, {"seq", 8}}));
    };
    // Each param takes one launch. All share a few for the gradients' norm, and one that checks the
    // loss and counts the step.
    const int64_t added = launches(true) - launches(false);
    const int64_t params = std::ssize(MiniLm(dtype).params());
    CHECK(added >= params);
    CHECK(added <= params + 8);
  }
}

TEST_CASE_METHOD(FreshMachine,
                 "cuBLASLt has only the gradients' products of a half clip_loss, on tensor cores",
                 "[emulated]") {
  for (const DType dtype : {DType::kF16, DType::kBF16}) {
    Graph graph;
    const Var image = graph.Input("image", dtype, {5000, 64});
    const Var text = graph.Input("text", dtype, {5000, 64});
    const std::vector<Var> gradients =
        grad(clip_loss(image, text, constant(graph, 2.0)), {image, text});
    graph.Output("dimage", gradients[0]);
    graph.Output("dtext", gradients[1]);
    int64_t flops = 0;
    for (const emulator::Work& work : WorkOf(graph)) {
      const auto* product = std::get_if<emulator::ProductCall>(&work);
      if (product != nullptr && product->on_tensor_cores) flops += product->flops;
    }
    CHECK(flops == int64_t{2} * 2 * 5000 * 5000 * 64);
  }
}

TEST_CASE_METHOD(FreshMachine, "a product that cuBLASLt has no algorithm for is computed even so",
                 "[emulated]") {
  for (const DType dtype : {DType::kF32, DType::kF16, DType::kBF16}) {
    Graph graph;
    const Var x = graph.Input("x", dtype, {70, 37});
    const Var y = graph.Input("y", dtype, {70, 37});
    graph.Output("linear", matmul(x, graph.Input("w", dtype, {37, 37}), {.transpose_b = true}) +
                               graph.Input("bias", dtype, {37}) + y);
    graph.Output("dx", grad(clip_loss(x, y, constant(graph, 0.5)), {x})[0]);
    const TensorMap feeds = RandomFeeds(graph);
    controls().no_cublas_algorithm = true;
    CheckLikeCpu(RunOn({.devices = SomeGpus()}, graph, feeds), graph, feeds);
    CHECK(std::ranges::none_of(WorkOf(graph), [](const emulator::Work& work) {
      return std::holds_alternative<emulator::ProductCall>(work);
    }));
  }
}

}  // namespace
}  // namespace plait::test
