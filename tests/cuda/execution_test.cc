// Tests runs on GPUs through the public API.
#include <atomic>
#include <filesystem>
#include <thread>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/cuda/support.h"

namespace plait::test {
namespace {

Graph Lookup() {
  Graph graph({{"dp", 2}});
  const Var ids = graph.Input("ids", DType::kI64, {"n"}, {{"dp", Shard{0}}});
  graph.Output(
      "y",
      sum(softmax(gather(graph.Input("table", DType::kF32, {2, 9}), ids).Named("rows")), {{0}}));
  return graph;
}

TEST_CASE("comp nodes may share GPUs, and a mesh with the CPU, on any number of threads", "[gpu]") {
  const std::vector<std::string> gpus = SomeGpus(2);
  const std::string& first = gpus.front();
  const std::string& last = gpus.back();
  const Graph graph = TrainingStep(4);
  const TensorMap feeds = RandomFeeds(graph);
  for (const std::vector<std::string>& devices : std::vector<std::vector<std::string>>{
           {first}, {last, last, first, first}, {"cpu", last}, {first, "cpu", "cpu", last}}) {
    for (const Transport transport : {Transport::kCopy, Transport::kNccl}) {
      for (const int threads : {1, 3}) {
        INFO(devices[0] << " first of " << devices.size() << ", on " << threads << " threads");
        const Session session =
            Ok(Compile(graph, {.devices = devices, .threads = threads, .cuda = {transport}}));
        const TensorMap got = Ok(session.Run(feeds));
        CheckLikeCpu(got, graph, feeds);
        CHECK(SameBits(Ok(session.Run(feeds)), got));
      }
    }
  }
}

TEST_CASE("feeds and fetches of several staged parts arrive whole", "[gpu]") {
  Graph graph({{"w", 2}});
  const Var x = graph.Input("x", DType::kI32, {900'001}, Placement::Pinned(0));
  graph.Output("there and back", copy(-copy(x, 1), 0));
  const TensorMap feeds = {{"x", Random({900'001}, 1, -1e9, 1e9).ToTensor(DType::kI32)}};
  CheckLikeCpu(RunOn({.devices = {SomeGpus()[0], "cpu"}}, graph, feeds), graph, feeds);
}

TEST_CASE("a replay sees each run's inputs, shapes and bad ids", "[gpu]") {
  const Graph graph = Lookup();
  for (const Capture capture : {Capture::kWhenWarm, Capture::kAtOnce, Capture::kNever}) {
    const Session session =
        Ok(Compile(graph, {.devices = SomeGpus(), .cuda = {.capture = capture}}));
    unsigned seed = 0;
    for (const int64_t n : {3, 3, 3, 5, 3, 3, 900, 3, 3, 3, 5, 5, 5}) {
      TensorMap feeds = RandomFeeds(graph, seed += 2, {{"n", n}});
      CheckLikeCpu(Ok(session.Run(feeds)), graph, feeds);
      feeds["ids"].data<int64_t>()[n - 1] = 2 + seed;
      CheckError(session.Run(feeds).status(), {"rows (gather", "id " + std::to_string(2 + seed)});
    }
  }
}

TEST_CASE("concurrent runs on GPUs each equal their serial result", "[gpu]") {
  const Graph graph = TrainingStep(2);
  for (const auto& [gpus, transport] :
       {std::pair{1, Transport::kCopy}, {2, Transport::kCopy}, {2, Transport::kNccl}}) {
    const Session session = Ok(Compile(graph, {.devices = SomeGpus(gpus), .cuda = {transport}}));
    std::atomic<int> right = 0;
    {
      std::vector<std::jthread> clients;
      for (unsigned client = 0; client < 4; ++client) {
        const TensorMap feeds = RandomFeeds(graph, 10 * client);
        clients.emplace_back([&, feeds, serial = Ok(session.Run(feeds))] {
          for (int i = 0; i < 5; ++i) {
            const absl::StatusOr<TensorMap> got = session.Run(feeds);
            right += got.ok() && SameBits(*got, serial) ? 1 : 0;
          }
        });
      }
    }
    CHECK(right == 4 * 5);
  }
}

TEST_CASE("memory is limited on each GPU, and a missing GPU is named", "[gpu]") {
  Graph graph({{"dp", 2}});
  graph.Output("y", -graph.Input("x", DType::kF32, {1 << 20}, {{"dp", Shard{0}}}));
  const std::vector<std::string> gpus = SomeGpus(2);
  CheckError(Compile(graph, {.devices = {gpus[0]}, .max_memory = 5 << 20}).status(),
             {"8 MiB on cuda:", "5 MiB"}, absl::StatusCode::kResourceExhausted);
  if (gpus.size() == 2) CHECK(Compile(graph, {.devices = gpus, .max_memory = 5 << 20}).ok());
  CheckError(Compile(graph, {.devices = {"cuda:999"}}).status(), {"cuda:999", "last GPU"});
}

TEST_CASE("the examples' graph files give one CPU's results on meshes of GPUs", "[gpu]") {
  const std::vector<std::string> gpus = SomeGpus(8);
  const auto weights = [](const Declaration& param) -> absl::StatusOr<Tensor> {
    // Repeating a prime number of values is quick, and still makes all rows differ.
    const Tensor pattern = Random({1009}, param.name.size(), -0.2, 0.2).ToTensor();
    Shape shape;
    for (const Dim& dim : param.shape) shape.push_back(dim.size);
    Tensor tensor = Ok(Tensor::Allocate(DType::kF32, shape));
    const std::span values(tensor.data<float>(), tensor.size());
    for (size_t at = 0; at < values.size(); at += 1009) {
      std::copy_n(pattern.data<float>(), std::min<size_t>(1009, values.size() - at), &values[at]);
    }
    return tensor;
  };
  for (const char* path : {"examples/contrastive.json", "examples/minilm/graph.json"}) {
    INFO(path << ", from " << std::filesystem::current_path());
    Graph graph = Ok(LoadGraph(path));
    graph.SetWeights("");
    TensorMap feeds = RandomFeeds(graph, 0, {{"batch", 3}, {"seq", 4}});
    for (auto& [name, ids] : feeds) {
      ids = Random(ids.shape(), 1, 1, name == "input_ids" ? 3e4 : 2).ToTensor(ids.dtype());
    }
    const TensorMap want = RunOn({.missing_param = weights}, graph, feeds);
    for (const auto& [dp, tp, transport] :
         {std::tuple{1, 1, Transport::kAuto}, {2, 3, Transport::kNccl}}) {
      graph.SetMeshAxis("dp", dp);
      graph.SetMeshAxis("tp", tp);
      const TensorMap got =
          RunOn({.devices = gpus, .missing_param = weights, .cuda = {transport}}, graph, feeds);
      for (const auto& [name, tensor] : want) CheckClose(got.at(name), Array::Of(tensor), 3e-6);
    }
  }
}

}  // namespace
}  // namespace plait::test
