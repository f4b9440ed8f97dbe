// Tests that every GPU fault comes back as a status. A wait that could not end is a violation.
#include <thread>

#include <catch2/catch_test_macros.hpp>

#include "plait/runtime/cuda/api.h"
#include "plait/tests/emulator/fixture.h"

namespace plait::test {
namespace {

constexpr std::chrono::seconds kImpatient(1);

TEST_CASE_METHOD(FreshMachine, "a full GPU refuses a run by name, and takes a smaller one",
                 "[emulated]") {
  Graph graph;
  graph.Output("y", -exp(graph.Input("x", DType::kF32, {"n"})));
  const Session session = Ok(Compile(graph, {.devices = {"cuda:3"}}));
  controls().free_bytes = 768 << 10;  // The input fits, and the output does not.
  CheckError(session.Run(RandomFeeds(graph, 0, {{"n", 1 << 17}})).status(),
             {"512 KiB on cuda:3", "out of memory"}, absl::StatusCode::kResourceExhausted);
  const TensorMap feeds = RandomFeeds(graph, 0, {{"n", 9}});
  CheckLikeCpu(Ok(session.Run(feeds)), graph, feeds);
}

TEST_CASE_METHOD(FreshMachine, "a launch error names the node, and the next run works",
                 "[emulated]") {
  Graph graph;
  graph.Output("y", exp(graph.Input("x", DType::kF32, {3})).Named("grown"));
  const TensorMap feeds = RandomFeeds(graph);
  BoundRun run = Ok(Ok(Compile(graph, {.devices = SomeGpus()})).Bind(feeds));
  controls().failing_call = tally().calls + 1;
  CheckError(run.Run(), {"grown (exp", "cudaErrorLaunchOutOfResources"},
             absl::StatusCode::kUnavailable);
  Ok(run.Run());
  CheckLikeCpu(Ok(run.Outputs()), graph, feeds);
}

TEST_CASE_METHOD(FreshMachine,
                 "any one call may fail: there is a status, no leak, and the next run works",
                 "[emulated]") {
  Graph graph({{"w", 3}});
  const Var rows = gather(graph.Input("table", DType::kF32, {2, 6}, {{"w", Shard{1}}}),
                          graph.Input("ids", DType::kI64, {3}));
  graph.Output("y",
               softmax(matmul(rows * constant(graph, 2.0), graph.Input("w", DType::kF32, {6, 2}))));
  const TensorMap feeds = RandomFeeds(graph);
  for (const SessionOptions& options : std::vector<SessionOptions>{
           {.devices = {"cuda:0", "cuda:1"}, .cuda = {.capture = Capture::kAtOnce}},
           {.devices = {"cuda:0", "cpu", "cuda:1"}, .cuda = {Transport::kCopy}},
           {.devices = {"cuda:0", "cuda:1", "cuda:1"},
            .cuda = {Transport::kNccl, Capture::kAtOnce}}}) {
    const TensorMap want = RunOn(options, graph, feeds);
    emulator::Reset();
    RunOn(options, graph, feeds);
    const int calls = tally().calls;
    CHECK(calls > 100);
    int mended = 0;
    for (int call = 1; call <= calls; ++call) {
      INFO("call " << call << " on " << options.devices.size() << " devices");
      emulator::Reset(call);
      controls().failing_call = call;
      if (const absl::StatusOr<Session> session = Compile(graph, options); session.ok()) {
        const absl::StatusOr<TensorMap> got = session->Run(feeds);
        // A failed allocation is tried again.
        mended += got.ok() ? 1 : 0;
        CHECK((!got.ok() || SameBits(*got, want)));
        controls().failing_call.reset();
        CHECK(SameBits(Ok(session->Run(feeds)), want));
      }
      CHECK(emulator::LiveAllocations() == 0);
    }
    CHECK(mended < calls / 2);
  }
}

TEST_CASE_METHOD(FreshMachine, "after a bad address the session refuses runs, and says why",
                 "[emulated]") {
  const Graph graph = TrainingStep(3);
  const TensorMap feeds = RandomFeeds(graph);
  for (const Transport transport : {Transport::kCopy, Transport::kNccl}) {
    for (const int kernel : {20, 21, 22, 23}) {
      emulator::Reset();
      const Session session =
          Ok(Compile(graph, {.devices = {"cuda:0", "cuda:2", "cuda:1"}, .cuda = {transport}}));
      controls().faulting_kernel = kernel;
      for (int run = 0; run < 2; ++run) {
        CheckError(session.Run(feeds).status(), {"cudaErrorIllegalAddress", "restart"},
                   absl::StatusCode::kUnavailable);
      }
    }
  }
}

TEST_CASE("the errors that end a CUDA context say so", "[emulated]") {
  const auto says_so = [](int code) {
    const absl::Status status = internal::cuda::Check(static_cast<cudaError_t>(code), "work");
    return status.message().ends_with("until this process restarts");
  };
  // These are all that CUDA 13's driver_types.h says need the process to be relaunched.
  for (const int code : {226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911}) {
    INFO(code);
    CHECK(says_so(code));
  }
  CHECK_FALSE(says_so(cudaErrorLaunchOutOfResources));
}

TEST_CASE_METHOD(FreshMachine, "a run goes on without a graph if capturing fails", "[emulated]") {
  const Graph graph = TrainingStep(2);
  const TensorMap feeds = RandomFeeds(graph, 9);
  for (const int call : {1, 3, 50}) {
    const Session session = Ok(Compile(graph, {.devices = SomeGpus()}));
    Ok(session.Run(RandomFeeds(graph)));
    BoundRun run = Ok(session.Bind(feeds));
    controls().failing_call = tally().calls + call;
    Ok(run.Run());
    CheckLikeCpu(Ok(run.Outputs()), graph, feeds);
    Ok(run.Run());
  }
  CHECK(tally().graph_launches == 0);
}

TEST_CASE_METHOD(FreshMachine,
                 "a stalled peer fails a run at its deadline, and nothing else waits for it",
                 "[emulated]") {
  const Graph graph = TrainingStep(3);
  const TensorMap feeds = RandomFeeds(graph);
  for (const Transport transport : {Transport::kCopy, Transport::kNccl}) {
    const SessionOptions options{.devices = {"cuda:0", "cpu", "cuda:1"}, .cuda = {transport}};
    emulator::Reset();
    {
      const Session session = Ok(Compile(graph, options));
      controls().stalled_gpu = 1;
      CheckError(session.Run(feeds, {kImpatient}).status(), {"cuda:1", "timeout"},
                 absl::StatusCode::kDeadlineExceeded);
      CheckError(session.Run(feeds).status(), {"still occupies", "cuda:1"},
                 absl::StatusCode::kUnavailable);

      controls().stalled_gpu.reset();
      CheckLikeCpu(Ok(session.Run(feeds)), graph, feeds);
      controls().stalled_gpu = 1;
      CHECK_FALSE(session.Run(feeds, {kImpatient}).ok());
    }
    // The queued work may yet use its memory, which is freed only after it.
    CHECK(emulator::LiveAllocations() > 0);
    controls().stalled_gpu.reset();
    while (emulator::LiveAllocations() > 0) RunOn(options, graph, feeds);
  }
}

TEST_CASE_METHOD(FreshMachine, "a run on a stalled GPU can be cancelled", "[emulated]") {
  const Graph graph = TrainingStep(2);
  BoundRun run = Ok(Ok(Compile(graph, {.devices = SomeGpus(2)})).Bind(RandomFeeds(graph)));
  controls().stalled_gpu = 1;
  std::stop_source stop;
  Ok(run.Start({.stop = stop.get_token()}));
  std::this_thread::sleep_for(std::chrono::milliseconds(200));
  stop.request_stop();
  CheckError(run.Wait({kImpatient}), {"cancelled"}, absl::StatusCode::kCancelled);
  controls().stalled_gpu.reset();
  CheckError(run.Wait(), {"cancelled"}, absl::StatusCode::kCancelled);
  // That wait saw the work end, so stalling again holds up nothing.
  controls().stalled_gpu = 1;
  CheckError(run.Run({kImpatient}), {"timeout"}, absl::StatusCode::kDeadlineExceeded);
  controls().stalled_gpu.reset();
  Ok(run.Run());
}

TEST_CASE_METHOD(FreshMachine, "a long plan on a stalled GPU does not block in a full queue",
                 "[emulated]") {
  Graph graph;
  Var x = graph.Input("x", DType::kF32, {2});
  for (int i = 0; i < 1500; ++i) x = sin(x);
  graph.Output("y", x);
  BoundRun run =
      Ok(Ok(Compile(graph, {.devices = SomeGpus(), .cuda = {.capture = Capture::kNever}}))
             .Bind(RandomFeeds(graph)));
  controls().stalled_gpu = 0;
  CheckError(run.Run({kImpatient}), {"cuda:0"}, absl::StatusCode::kDeadlineExceeded);
  controls().stalled_gpu.reset();
  Ok(run.Run({std::chrono::hours(1)}));
}

TEST_CASE_METHOD(FreshMachine,
                 "an error within NCCL ends a run that has no deadline, and the next reconnects",
                 "[emulated]") {
  const Graph graph = TrainingStep(3);
  const TensorMap feeds = RandomFeeds(graph);
  const Session session = Ok(Compile(graph, {.devices = SomeGpus(3), .cuda = {Transport::kNccl}}));
  controls().broken_link = true;
  CheckError(session.Run(feeds).status(), {"NCCL failed", "the link is down"},
             absl::StatusCode::kUnavailable);
  while (emulator::LiveCommunicators() > 0) std::this_thread::yield();
  controls().broken_link = false;
  CheckLikeCpu(Ok(session.Run(feeds)), graph, feeds);
}

}  // namespace
}  // namespace plait::test
