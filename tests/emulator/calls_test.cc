// Tests which calls Plait makes to CUDA and NCCL.
#include <thread>

#include <catch2/catch_test_macros.hpp>

#include "plait/runtime/cuda/memory.h"
#include "plait/tests/emulator/fixture.h"
#include "plait/tests/emulator/machine.h"

namespace plait::test {
namespace {

// Gives every position the whole of a tensor that is split along `axis`.
void Replicate(const Shape& shape, int64_t axis, Transport transport, size_t gpus = 4,
               Capture capture = Capture::kWhenWarm) {
  Graph graph({{"w", 4}});
  const Var whole = redistribute(
      -graph.Input("x", DType::kF32, {shape.begin(), shape.end()}, {{"w", Shard{axis}}}), {});
  for (int position = 0; position < 4; ++position) {
    graph.Output(std::to_string(position), copy(whole, position));
  }
  const TensorMap feeds = RandomFeeds(graph);
  CheckLikeCpu(RunOn({.devices = SomeGpus(gpus), .cuda = {transport, capture}}, graph, feeds),
               graph, feeds, 0);
}

TEST_CASE_METHOD(FreshMachine, "NCCL all-gathers even pieces, and sends the others", "[emulated]") {
  const auto check_calls = [](int all_gathers, int sends) {
    CHECK(tally().all_gathers == all_gathers);
    CHECK(tally().sends == sends);
    CHECK(tally().peer_copies + tally().pitched_copies == 0);
  };
  SECTION("even") {
    Replicate({8, 5}, 0, Transport::kNccl);
    check_calls(1, 0);
  }
  SECTION("uneven") {
    Replicate({9, 5}, 0, Transport::kNccl);
    check_calls(0, 4 * 3);
  }
  SECTION("strided") {
    Replicate({5, 8}, 1, Transport::kNccl);
    check_calls(1, 0);
  }
  SECTION("two comp nodes on each GPU") {
    Replicate({8, 5}, 0, Transport::kNccl, 2);
    check_calls(0, 4 * 2);
  }
  SECTION("the second half of an all-reduce") {
    Graph graph({{"w", 4}});
    const Var x = graph.Input("x", DType::kF32, {4, 8}, {{"w", Shard{0}}});
    graph.Output("y", exp(redistribute(sum(x, {{0}}), {})));
    const TensorMap feeds = RandomFeeds(graph);
    CheckLikeCpu(RunOn({.devices = SomeGpus(4), .cuda = {Transport::kNccl}}, graph, feeds), graph,
                 feeds);
    check_calls(1, 4 * 3);
  }
  SECTION("the all_gather operator") {
    Graph graph({{"w", 3}});
    std::vector<Var> pieces(3);
    for (int i = 0; i < 3; ++i) {
      pieces[i] = graph.Input(std::to_string(i), DType::kF16, {7}, Placement::Pinned(i));
    }
    for (const Var& whole : all_gather(pieces)) {
      graph.Output("y" + std::to_string(graph.outputs().size()), whole);
    }
    const TensorMap feeds = RandomFeeds(graph);
    CheckLikeCpu(RunOn({.devices = SomeGpus(3), .cuda = {Transport::kNccl}}, graph, feeds), graph,
                 feeds);
    check_calls(1, 0);
  }
}

TEST_CASE_METHOD(FreshMachine,
                 "long strided rows go between GPUs as they lie, and short ones packed",
                 "[emulated]") {
  Replicate({3, 200}, 1, Transport::kCopy);
  CHECK(tally().pitched_copies == 4 * 3);
  Replicate({200, 8}, 1, Transport::kCopy);
  CHECK(tally().peer_copies == 4 * 3);
  Replicate({3, 200}, 1, Transport::kCopy, 4, Capture::kAtOnce);
  CHECK(tally().pitched_copies == 2 * 4 * 3);
}

TEST_CASE_METHOD(FreshMachine, "GPUs that are not peers use NCCL, unless copies are asked for",
                 "[emulated]") {
  Replicate({8, 5}, 0, Transport::kAuto);
  CHECK(tally().all_gathers == 0);
  controls().peer_access = false;
  Replicate({8, 5}, 0, Transport::kAuto);
  CHECK(tally().all_gathers == 1);
  Replicate({3, 200}, 1, Transport::kCopy);
  CHECK(tally().pitched_copies == 4 * 3);
}

TEST_CASE_METHOD(FreshMachine, "feeds and fetches in pinned memory are not staged", "[emulated]") {
  constexpr int64_t kLength = 600'000;  // Staging cuts it into three parts.
  Graph graph;
  graph.Output("y", -graph.Input("x", DType::kF32, {kLength}));
  const Session session = Ok(Compile(graph, {.devices = SomeGpus()}));
  const TensorMap feeds = RandomFeeds(graph);
  const auto copies_with = [&](const Tensor& x, const Tensor& y) {
    internal::CopyElements(feeds.at("x"), x);
    BoundRun run = Ok(session.Bind({{"x", x}}, {{"y", y}}));
    tally() = {};
    Ok(run.Run());
    CheckLikeCpu({{"y", y}}, graph, feeds, 0);
    return tally().host_copies;
  };
  const internal::Memory block = Ok(internal::cuda::AllocatePinned(0, 2 * kLength * 4));
  const Tensor pinned = Ok(Tensor::Borrow(block.get(), DType::kF32, {2 * kLength}));
  const Tensor pageable = Ok(Tensor::Allocate(DType::kF32, {kLength}));
  CHECK(copies_with(Ok(pinned.Slice(0, 0, kLength)), Ok(pinned.Slice(0, kLength, 2 * kLength))) ==
        2);
  CHECK(copies_with(Ok(pinned.Slice(0, 0, kLength)), pageable) == 1 + 3);
}

// Sets up a run of y = -x, with x in the caller's memory on the second GPU.
struct CallersTensor : FreshMachine {
  BoundRun Bind() const {
    const Tensor x = Ok(Tensor::Borrow(block.get(), DType::kF32, {4}));
    return Ok(session.Bind({{"x", {x, "cuda:1"}}}, {{"y", {}}}));
  }

  static Graph Negation() {
    Graph graph({{"dp", 2}});
    graph.Output("y", -graph.Input("x", DType::kF32, {4}, {{"dp", Shard{0}}}));
    return graph;
  }

  Session session = Ok(Compile(Negation(), {.devices = SomeGpus(2)}));
  internal::Memory block = Ok(internal::cuda::AllocateOnGpu(1, 16));
  internal::cuda::DeviceGuard guard{1};
};

TEST_CASE_METHOD(CallersTensor, "a run follows every stream only on a GPU that has none named",
                 "[emulated]") {
  BoundRun run = Bind();
  Ok(run.Run({.streams = {{1, nullptr}}}));
  Ok(session.Run(RandomFeeds(Negation())));
  CHECK(tally().context_records == 0);
  Ok(run.Run());
  Ok(run.Run({.streams = {{0, nullptr}}}));
  CHECK(tally().context_records == 2);
  CheckError(run.Run({.streams = {{5, nullptr}}}), {"cuda:5"});
}

TEST_CASE_METHOD(CallersTensor, "a program that is capturing a stream must name the run's own",
                 "[emulated]") {
  BoundRun run = Bind();
  const auto stream = Ok(internal::cuda::NewStream(1, false));
  const auto during_a_capture = [&](const RunOptions& options) {
    cudaStreamBeginCapture(stream.get(), cudaStreamCaptureModeThreadLocal);
    absl::Status status;
    std::thread([&] { status = run.Run(options); }).join();
    cudaGraph_t graph = nullptr;
    CHECK((cudaStreamEndCapture(stream.get(), &graph) == cudaSuccess) == status.ok());
    cudaGraphDestroy(graph);
    return status;
  };
  Ok(during_a_capture({.streams = {{1, nullptr}}}));
  CheckError(during_a_capture({}), {"cuda:1", "capturing", "name the streams"},
             absl::StatusCode::kFailedPrecondition);
  Ok(run.Run());
}

TEST_CASE_METHOD(CallersTensor, "following every stream spoils no capture of another run",
                 "[emulated]") {
  const Graph graph = TrainingStep(1);
  const TensorMap feeds = RandomFeeds(graph);
  BoundRun run = Bind();
  absl::Status followed;
  std::jthread follower([&](const std::stop_token& stop) {
    while (!stop.stop_requested()) followed.Update(run.Run());
  });
  for (int i = 0; i < 20; ++i) {
    RunOn({.devices = {"cuda:1"}, .cuda = {.capture = Capture::kAtOnce}}, graph, feeds);
  }
  follower = {};
  Ok(followed);
}

TEST_CASE_METHOD(FreshMachine,
                 "a norm has no more blocks than the multiprocessors outside its margin",
                 "[emulated]") {
  const auto most_blocks = [](bool backward, const CudaOptions& options) {
    Graph graph;
    const Var x = graph.Input("x", DType::kF32, {300, 512});
    const Var y = rms_norm(x, graph.Input("gamma", DType::kF32, {512}));
    graph.Output("y", backward ? grad({y}, {x}, {x})[0] : y);
    emulator::Reset();
    RunOn({.devices = SomeGpus(), .cuda = options}, graph, RandomFeeds(graph));
    return static_cast<int>(tally().most_blocks);
  };
  CHECK(most_blocks(false, {.backward_sm_margin = 1}) > emulator::kMultiprocessors);
  CHECK(most_blocks(false, {.forward_sm_margin = 1}) == emulator::kMultiprocessors - 1);
  CHECK(most_blocks(true, {.forward_sm_margin = 3}) > emulator::kMultiprocessors);
  CHECK(most_blocks(true, {.forward_sm_margin = 3, .backward_sm_margin = 2}) ==
        emulator::kMultiprocessors - 2);
}

TEST_CASE_METHOD(FreshMachine, "sessions share communicators, and the last leaves nothing behind",
                 "[emulated]") {
  const Graph graph = TrainingStep(3);
  const SessionOptions options{.devices = {"cuda:2", "cpu", "cuda:1"}, .cuda = {Transport::kNccl}};
  {
    const Session first = Ok(Compile(graph, options));
    const Session second = Ok(Compile(graph, options));
    CHECK(SameBits(Ok(first.Run(RandomFeeds(graph))), Ok(second.Run(RandomFeeds(graph)))));
    CHECK(emulator::LiveCommunicators() == 2);
  }
  CHECK(emulator::Contexts().empty());
  CHECK(cudaGetLastError() == cudaSuccess);
  CHECK(emulator::LiveAllocations() == 0);
  CHECK(emulator::LiveCommunicators() == 0);
  CHECK(tally().aborts == 0);
}

TEST_CASE_METHOD(FreshMachine, "both transports give the same bits", "[emulated]") {
  const Graph graph = TrainingStep(5);
  const auto run = [&](Transport transport) {
    return RunOn({.devices = SomeGpus(5), .cuda = {transport}}, graph, RandomFeeds(graph));
  };
  CHECK(SameBits(run(Transport::kCopy), run(Transport::kNccl)));
}

TEST_CASE_METHOD(FreshMachine, "a profiler sees a range for each node", "[emulated]") {
  const Graph graph = Ok(LoadGraph("examples/contrastive.json"));
  RunOn({.devices = SomeGpus()}, graph, {});
  CHECK(tally().ranges.contains("loss (clip_loss)"));
  CHECK(tally().open_ranges == 0);
}

}  // namespace
}  // namespace plait::test
