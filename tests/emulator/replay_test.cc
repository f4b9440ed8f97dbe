// Tests what a warm run costs the host: which runs replay CUDA graphs, and how many calls each
// thread makes.
#include <algorithm>
#include <ranges>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "plait/runtime/cuda/memory.h"
#include "plait/tests/emulator/fixture.h"

namespace plait::test {
namespace {

// Returns the most calls that any one thread has made since this was last called.
int TakeBusiestThreadsCalls() {
  const auto calls = std::exchange(tally().calls_by_thread, {});
  return std::ranges::max(calls | std::views::values);
}

TEST_CASE_METHOD(FreshMachine, "a warm plan is captured once, and then replayed", "[emulated]") {
  const Graph graph = TrainingStep(2);
  const auto run_five_times = [&](size_t gpus, Capture capture, const RunOptions& options = {}) {
    emulator::Reset();
    const Session session =
        Ok(Compile(graph, {.devices = SomeGpus(gpus), .cuda = {.capture = capture}}));
    for (unsigned seed = 0; seed < 5; ++seed) {
      const TensorMap feeds = RandomFeeds(graph, seed);
      CheckLikeCpu(Ok(session.Run(feeds, options)), graph, feeds);
    }
    return std::vector{tally().captures, tally().graph_launches};
  };
  Observer idle;
  CHECK(run_five_times(1, Capture::kWhenWarm) == std::vector{1, 4});
  CHECK(run_five_times(1, Capture::kAtOnce, {std::chrono::hours(1)}) == std::vector{1, 5});
  CHECK(run_five_times(1, Capture::kNever) == std::vector{0, 0});
  CHECK(run_five_times(2, Capture::kAtOnce) == std::vector{1, 5});
  CHECK(run_five_times(1, Capture::kAtOnce, {.observers = {&idle}}) == std::vector{0, 0});
}

TEST_CASE_METHOD(FreshMachine, "one CUDA graph serves a state at every length", "[emulated]") {
  Graph graph;
  const Var row = graph.Input("row", DType::kF32, {1});
  const Var length = graph.Input("length", DType::kI64, {});
  graph.Output("total", sum(append(graph.State("rows", DType::kF32, {6}), row, length)));
  const Session session = Ok(Compile(graph, {.devices = SomeGpus(1)}));
  const Tensor filled = Ok(Tensor::Of<int64_t>({}, {0}));
  const TensorRefs inputs = {{"row", Ok(Tensor::Of<float>({1}, {2}))}, {"length", filled}};
  BoundRun run = Ok(session.Bind(inputs, {{"total", {}}}, {}, Ok(session.NewState())));
  for (int64_t& count = *filled.data<int64_t>(); count < 6; ++count) {
    Ok(run.Run());
    CheckClose(Ok(run.Output("total")), {{}, {2 * static_cast<double>(count + 1)}}, 0);
  }
  CheckError(run.Run(), {"the cache is full"});
  CHECK(std::vector{tally().captures, tally().graph_launches} == std::vector{1, 6});
}

TEST_CASE_METHOD(FreshMachine, "a training loop replays, with the CPU's losses and params",
                 "[emulated]") {
  const auto [gpus, transport] =
      GENERATE(std::pair{1, Transport::kCopy}, std::pair{2, Transport::kCopy},
               std::pair{2, Transport::kNccl});
  const bool binds_once = GENERATE(false, true);
  INFO(gpus << " GPUs, transport " << static_cast<int>(transport) << ", bound " << binds_once);
  const Graph graph = Regression(gpus);
  const Session on_cpu = Ok(Compile(graph));
  const Session session = Ok(Compile(graph, {.devices = SomeGpus(gpus), .cuda = {transport}}));
  const TensorMap batch = RandomFeeds(graph, 0, {{"rows", 6}});
  std::optional<BoundRun> run;
  if (binds_once) run = Ok(session.Bind({batch.begin(), batch.end()}, {{"loss", {}}}));

  int kernels_in_a_step = 0;
  for (int step = 1; step <= 8; ++step) {
    INFO("step " << step);
    const TensorMap feeds = RandomFeeds(graph, 2 * step, {{"rows", 6}});
    for (const auto& [name, values] : feeds) internal::CopyElements(values, batch.at(name));
    tally() = {};
    if (binds_once) Ok(run->Run());
    const TensorMap got = Ok(binds_once ? run->Outputs() : session.Run(feeds));
    CheckClose(got.at("loss"), Array::Of(Ok(on_cpu.Run(feeds)).at("loss")), 3e-6);

    if (step == 1) kernels_in_a_step = tally().kernels;
    CHECK((tally().captures > 0) == (step == 2 || step == 3));
    CHECK((tally().graph_launches > 0) == (step > 1));
    if (step > 3 && transport == Transport::kCopy) {
      CHECK(tally().graph_launches == 1);
      CHECK(tally().kernels + tally().waits + tally().peer_copies == 0);
    } else if (step > 3) {
      // A kernel that is alone between two events needs no graph.
      CHECK(tally().kernels < kernels_in_a_step / 2);
    }
  }
  const TensorMap params = Ok(session.Params());
  for (const auto& [name, want] : Ok(on_cpu.Params())) {
    CheckClose(params.at(name), Array::Of(want), 3e-6);
  }
}

TEST_CASE_METHOD(FreshMachine, "epochs that end in a short batch stop capturing", "[emulated]") {
  const Graph graph = Regression(2);
  const Session session = Ok(Compile(graph, {.devices = SomeGpus(2)}));
  for (int epoch = 0; epoch < 4; ++epoch) {
    tally() = {};
    for (const int64_t rows : {6, 6, 6, 6, 3}) {
      Ok(session.Run(RandomFeeds(graph, epoch, {{"rows", rows}})));
    }
  }
  CHECK(tally().captures == 0);
  CHECK(tally().graph_launches == 5);
}

TEST_CASE_METHOD(FreshMachine, "addresses are captured only if they come back soon", "[emulated]") {
  const Capture capture = GENERATE(Capture::kWhenWarm, Capture::kAtOnce);
  Graph graph;
  graph.Output("y", exp(graph.Input("x", DType::kF32, {4})));
  const Session session = Ok(Compile(graph, {.devices = {"cuda:0"}, .cuda = {.capture = capture}}));
  constexpr int64_t kTensors = 20;
  const internal::Memory block = Ok(internal::cuda::AllocateOnGpu(0, kTensors * 256));
  const auto run_on = [&](int64_t tensor) {
    const Tensor x = Ok(Tensor::Borrow(block.get() + tensor * 256, DType::kF32, {4}));
    Ok(Ok(session.Bind({{"x", {x, "cuda:0"}}}, {{"y", {}}})).Run());
  };
  for (int run = 0; run < 3 * kTensors; ++run) run_on(run % kTensors);
  CHECK(tally().captures == (capture == Capture::kAtOnce ? 3 : 2));

  tally() = {};
  for (int run = 0; run < 4 * 5; ++run) run_on(run % 5);
  CHECK(tally().captures == 5);
  CHECK(tally().graph_launches == 3 * 5);
}

TEST_CASE_METHOD(FreshMachine, "no thread makes more calls for eight GPUs than for fewer",
                 "[emulated]") {
  const auto calls_in_a_warm_step = [](int gpus, Transport transport) {
    const Graph graph = Regression(gpus);
    const Session session = Ok(Compile(graph, {.devices = SomeGpus(gpus), .cuda = {transport}}));
    BoundRun run = Ok(session.Bind(RandomFeeds(graph, 0, {{"rows", 16}})));
    for (int step = 0; step < 3; ++step) Ok(run.Run());
    TakeBusiestThreadsCalls();
    Ok(run.Run());
    return TakeBusiestThreadsCalls();
  };
  for (const int gpus : {1, 2, 8}) CHECK(calls_in_a_warm_step(gpus, Transport::kCopy) == 1);
  // Two GPUs are not comparable: they add up a small gradient in one exchange, where more need two.
  const int for_four = calls_in_a_warm_step(4, Transport::kNccl);
  CHECK(for_four > 1);
  CHECK(calls_in_a_warm_step(8, Transport::kNccl) == for_four);
}

TEST_CASE_METHOD(FreshMachine, "a graph that spans GPUs does not blame the first for a stall",
                 "[emulated]") {
  const Graph graph = TrainingStep(2);
  const SessionOptions options{.devices = SomeGpus(2), .cuda = {.capture = Capture::kAtOnce}};
  BoundRun run = Ok(Ok(Compile(graph, options)).Bind(RandomFeeds(graph)));
  Ok(run.Run());
  controls().stalled_gpu = 1;
  CheckError(run.Run({std::chrono::milliseconds(300)}), {"cuda:1"},
             absl::StatusCode::kDeadlineExceeded);
  controls().stalled_gpu.reset();
  Ok(run.Run());
}

}  // namespace
}  // namespace plait::test
