// Tests that the emulated GPUs refuse what real ones forbid.
#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>

#include <catch2/catch_test_macros.hpp>

#include "plait/runtime/cuda/memory.h"
#include "plait/tests/emulator/fixture.h"
#include "plait/tests/emulator/shim.h"

namespace plait::test {
namespace {

struct TwoGpus : FreshMachine {
  TwoGpus() {
    controls().collect_violations = true;
    for (int gpu = 0; gpu < 2; ++gpu) {
      streams[gpu] = Ok(internal::cuda::NewStream(gpu, false));
      blocks[gpu] = Ok(internal::cuda::AllocateOnGpu(gpu, 16));
    }
  }

  // Runs a kernel on the first GPU's stream.
  void Run(void (*kernel)(std::byte*), std::byte* argument, dim3 threads = 32,
           size_t shared_bytes = 0) const {
    const cudaLaunchConfig_t config{1, threads, shared_bytes, streams[0].get()};
    emulator::Launch(&config, kernel, argument);
    internal::cuda::Poll([&] { return cudaStreamQuery(config.stream) != cudaErrorNotReady; });
  }

  static void CheckRefused(const std::string& words) {
    REQUIRE(tally().violations.size() == 1);
    INFO(tally().violations[0]);
    CHECK(std::exchange(tally().violations, {})[0].find(words) != std::string::npos);
  }

  internal::cuda::DeviceGuard on_first{0};
  std::array<internal::cuda::Owned<cudaStream_t>, 2> streams;
  std::array<internal::Memory, 2> blocks;
};

void WriteByte(std::byte* at) { *static_cast<volatile std::byte*>(at) = {}; }

bool Crashes(const std::function<void()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    close(STDOUT_FILENO);
    close(STDERR_FILENO);
    body();
    _exit(0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return status != 0;
}

TEST_CASE_METHOD(TwoGpus,
                 "only a GPU's own kernels may touch its memory, and only what is allocated",
                 "[emulated]") {
  controls().peer_access = false;
  CHECK_FALSE(Crashes([&] { Run(WriteByte, blocks[0].get() + 15); }));
  CHECK(Crashes([&] { WriteByte(blocks[0].get()); }));
  CHECK(Crashes([&] { Run(WriteByte, blocks[1].get()); }));
  // This one is for AddressSanitizer to catch.
  CHECK(Crashes([&] { Run(WriteByte, blocks[0].get() + 16); }));
  std::byte on_host{};
  Run(WriteByte, &on_host);
  CheckRefused("memory of the host");
}

TEST_CASE_METHOD(TwoGpus, "a launch must suit the current device and its limits", "[emulated]") {
  Run(WriteByte, blocks[0].get(), {64, 17});
  CheckRefused("past a limit");
  Run(WriteByte, blocks[0].get(), 32, 49 << 10);
  CheckRefused("shared memory");
  const auto diverging = [](std::byte* /*unused*/) {
    if (threadIdx.x > 0) __syncthreads();
  };
  Run(diverging, nullptr);
  CheckRefused("only some threads");
  const internal::cuda::DeviceGuard other(1);
  Run(WriteByte, blocks[0].get());
  CheckRefused("current device");
}

TEST_CASE_METHOD(TwoGpus,
                 "a capture forbids allocating and waiting, and an event must be recorded first",
                 "[emulated]") {
  const auto event = Ok(internal::cuda::NewEvent(0));
  cudaStreamWaitEvent(streams[0].get(), event.get(), 0);
  CheckRefused("not been recorded");
  cudaEventRecord(event.get(), streams[1].get());
  CheckRefused("different devices");

  cudaEventRecord(event.get(), streams[0].get());
  cudaStreamBeginCapture(streams[0].get(), cudaStreamCaptureModeThreadLocal);
  void* block = nullptr;
  cudaMalloc(&block, 16);
  CheckRefused("during a capture");
  cudaStreamQuery(streams[1].get());
  CheckRefused("during a capture");
  cudaStreamWaitEvent(streams[0].get(), event.get(), 0);
  CheckRefused("work outside");
  cudaMemcpyPeerAsync(blocks[0].get(), 0, blocks[1].get(), 1, 16, streams[0].get());
  CheckRefused("cannot be captured");
  cudaGraph_t graph = nullptr;
  CHECK(cudaStreamEndCapture(streams[0].get(), &graph) == cudaSuccess);
  cudaGraphDestroy(graph);
  cudaGetLastError();
}

TEST_CASE_METHOD(TwoGpus, "a kernel's static shared memory counts against both limits",
                 "[emulated]") {
  const auto kernel = +[](std::byte* /*unused*/) {};
  controls().static_shared_bytes = 1 << 10;
  Run(kernel, nullptr, 32, 48 << 10);
  CheckRefused("shared memory");
  for (const int bytes : {48 << 10, controls().shared_bytes - (1 << 10)}) {
    CHECK(internal::cuda::AllowSharedMemory(reinterpret_cast<const void*>(kernel), bytes,
                                            controls().shared_bytes) == cudaSuccess);
    Run(kernel, nullptr, 32, bytes);
    CHECK(tally().violations.empty());
  }
}

TEST_CASE_METHOD(TwoGpus, "NCCL calls must be grouped, and must match", "[emulated]") {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  std::array<ncclComm_t, 2> comms{};
  ncclGroupStart();
  for (int rank = 0; rank < 2; ++rank) {
    const internal::cuda::DeviceGuard guard(rank);
    ncclCommInitRankConfig(&comms[rank], 2, {}, rank, &config);
  }
  ncclGroupEnd();
  const auto ends = [&](int rank) {
    ncclResult_t state = ncclInProgress;
    for (int poll = 0; poll < 100; ++poll) ncclCommGetAsyncError(comms[rank], &state);
    return state == ncclSuccess;
  };
  REQUIRE((ends(0) && ends(1)));

  const auto send = [&] { ncclSend(blocks[0].get(), 8, ncclUint8, 1, comms[0], streams[0].get()); };
  const auto grouped = [](const std::function<void()>& calls) {
    ncclGroupStart();
    calls();
    ncclGroupEnd();
  };
  send();
  CheckRefused("outside a group");
  ncclCommDestroy(comms[0]);
  CheckRefused("finalized");
  grouped(send);
  CHECK_FALSE(ends(0));
  grouped(send);
  CheckRefused("still busy");
  SECTION("in size") {
    grouped([&] { ncclRecv(blocks[1].get(), 4, ncclUint8, 0, comms[1], streams[1].get()); });
  }
  SECTION("in kind") {
    grouped([&] {
      ncclAllGather(blocks[1].get(), blocks[1].get(), 8, ncclUint8, comms[1], streams[1].get());
    });
  }
  CheckRefused("do not agree");
  for (ncclComm_t comm : comms) ncclCommAbort(comm);
}

}  // namespace
}  // namespace plait::test
