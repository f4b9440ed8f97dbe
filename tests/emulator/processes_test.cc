// Tests NCCL between processes, with threads standing in for the processes.
#include "plait/tests/support/processes.h"

#include <atomic>
#include <stdexcept>

#include <catch2/catch_test_macros.hpp>

#include "plait/runtime/cuda/memory.h"
#include "plait/tests/emulator/fixture.h"
#include "plait/tests/emulator/machine.h"
#include "plait/tests/support/adversaries.h"

namespace plait::test {
namespace {

Session OnGpusOf(const Processes& processes, const Graph& graph, size_t gpus) {
  std::vector<std::string> devices(gpus);
  for (size_t gpu = 0; gpu < gpus; ++gpu) devices[gpu] = "cuda:" + std::to_string(gpu);
  return Ok(Compile(graph, {.devices = devices, .threads = 1, .processes = processes}));
}

// Returns what `body` returns in each process.
std::vector<TensorMap> ResultsOf(int count,
                                 const std::function<TensorMap(const Processes&)>& body) {
  std::vector<TensorMap> results(count);
  for (const absl::Status& status : InProcesses(count, [&](const Processes& processes) {
         results[processes.rank()] = body(processes);
         return processes.Leave();
       })) {
    Ok(status);
  }
  return results;
}

TEST_CASE_METHOD(FreshMachine, "processes with GPUs get the CPU's values from uneven pieces",
                 "[emulated]") {
  for (const auto& [count, positions] : {std::pair{2, 2}, {3, 3}, {2, 5}, {3, 2}}) {
    INFO(count << " processes with " << positions << " GPUs");
    const Graph graph = TrainingStep(positions);
    const TensorMap feeds = RandomFeeds(graph);
    const std::vector<TensorMap> results = ResultsOf(count, [&](const Processes& processes) {
      return Ok(OnGpusOf(processes, graph, positions).Run(feeds));
    });
    CheckLikeCpu(results.front(), graph, feeds);
    CHECK(SameBits(results.back(), results.front()));
  }
  CHECK(tally().sends > 0);
  CHECK(tally().aborts == 0);
  CHECK(emulator::LiveCommunicators() == 0);
  CHECK(emulator::LiveAllocations() == 0);
}

TEST_CASE_METHOD(FreshMachine, "processes with GPUs train as the CPU does, and replay",
                 "[emulated]") {
  const Graph graph = Regression(3);
  const auto train = [&](const Session& session) {
    for (unsigned step = 0; step < 5; ++step) {
      Ok(session.Run(RandomFeeds(graph, 2 * step, {{"rows", 7}})));
    }
    return Ok(session.Params());
  };
  const TensorMap want = train(Ok(Compile(graph)));
  for (const TensorMap& got : ResultsOf(
           3, [&](const Processes& processes) { return train(OnGpusOf(processes, graph, 3)); })) {
    for (const auto& [name, param] : want) CheckClose(got.at(name), Array::Of(param), 3e-6);
  }
  // The second and third steps capture, and the last four launch.
  CHECK(tally().captures > 0);
  CHECK(tally().graph_launches == 2 * tally().captures);
}

TEST_CASE_METHOD(FreshMachine,
                 "processes all-gather even pieces, however each has laid out its own",
                 "[emulated]") {
  const auto replicate = [](int64_t rows) {
    emulator::Reset();
    Graph graph({{"w", 3}});
    graph.Output("y",
                 -redistribute(graph.Input("x", DType::kF32, {rows, 4}, {{"w", Shard{0}}}), {}));
    const TensorMap feeds = RandomFeeds(graph);
    for (const TensorMap& got : ResultsOf(3, [&](const Processes& processes) {
           const int rank = processes.rank();
           const Session session = OnGpusOf(processes, graph, 3);
           const int64_t begin = rank * (rows / 3);
           const Tensor own =
               Ok(feeds.at("x").Slice(0, begin, rank == 2 ? rows : begin + rows / 3));
           // Only the second process has its piece by columns.
           const Shape strides = rank == 1 ? Shape{1, own.shape()[0]} : Shape{4, 1};
           const int64_t bytes = own.layout().bytes();
           const internal::Memory pinned = Ok(internal::cuda::AllocatePinned(rank, bytes));
           const internal::Memory on_gpu = Ok(internal::cuda::AllocateOnGpu(rank, bytes));
           internal::CopyElements(
               own, Ok(Tensor::Borrow(pinned.get(), DType::kF32, own.shape(), strides)));
           const internal::cuda::DeviceGuard guard(rank);
           cudaMemcpyAsync(on_gpu.get(), pinned.get(), bytes, cudaMemcpyHostToDevice,
                           cudaStreamLegacy);
           const Tensor piece = Ok(Tensor::Borrow(on_gpu.get(), DType::kF32, own.shape(), strides));
           BoundRun run = Ok(session.Bind({{"x", TensorRef::OwnPieces({piece})}}, {{"y", {}}}));
           Ok(run.Run());
           return TensorMap{{"y", Ok(run.OwnPieces("y"))[0]}};
         })) {
      CheckLikeCpu(got, graph, feeds);
    }
    return std::vector{tally().all_gathers, tally().sends};
  };
  CHECK(replicate(6) == std::vector{1, 0});
  CHECK(replicate(7) == std::vector{0, 3 * 2});
}

TEST_CASE_METHOD(FreshMachine,
                 "a failure at any step of one rank reaches all, which abort and can compile again",
                 "[emulated]") {
  const Graph graph = Regression(3);
  const TensorMap feeds = RandomFeeds(graph, 0, {{"rows", 7}});
  std::atomic<int> steps = 1;
  for (int victim = 0; victim < steps; victim += 3) {
    INFO("step " << victim);
    emulator::Reset(victim);
    std::vector<absl::Status> failures(3);
    std::vector<absl::Status> retries(3);
    for (const TensorMap& got : ResultsOf(3, [&](const Processes& processes) {
           Hook saboteur([&](const Step& step) {
             if (step.index != victim) return;
             steps = step.count;
             throw std::runtime_error("injected");
           });
           RunOptions options;
           if (processes.rank() == 1) options.observers = {&saboteur};
           const Session broken = OnGpusOf(processes, graph, 3);
           failures[processes.rank()] = broken.Run(feeds, options).status();
           retries[processes.rank()] = broken.Run(feeds).status();
           Ok(broken.Params());
           return Ok(OnGpusOf(processes, graph, 3).Run(feeds));
         })) {
      CheckLikeCpu(got, graph, feeds);
    }
    for (int rank = 0; rank < 3; ++rank) {
      CheckError(failures[rank], {"rank 1: ", "injected"}, absl::StatusCode::kAborted);
      CheckError(retries[rank], {"compile the graph again"}, absl::StatusCode::kUnavailable);
    }
    CHECK(tally().aborts == 3);
  }
  CHECK(steps > 10);
}

TEST_CASE_METHOD(FreshMachine, "a rank whose GPU stalls fails every process at the deadline",
                 "[emulated]") {
  // Earlier tests have mapped these GPUs into each other, so that freeing memory on one would wait
  // for the other. Real processes have no such tie.
  controls().peer_access = false;
  const Graph graph = TrainingStep(2);
  const TensorMap feeds = RandomFeeds(graph);
  const std::vector<absl::Status> statuses = InProcesses(2, [&](const Processes& processes) {
    BoundRun run = Ok(OnGpusOf(processes, graph, 2).Bind(feeds));
    const auto stall = [&](std::optional<int> gpu) {
      const auto lock = emulator::Lock();
      if (processes.rank() == 1) controls().stalled_gpu = gpu;
    };
    stall(1);
    absl::Status status = run.Run({std::chrono::milliseconds(300)});
    stall(std::nullopt);
    return status;
  });
  for (const absl::Status& status : statuses) {
    CheckError(status, {"timeout"}, absl::StatusCode::kDeadlineExceeded);
  }
  CHECK(tally().aborts == 2);
}

}  // namespace
}  // namespace plait::test
