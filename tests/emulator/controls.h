// Eight emulated GPUs stand in for the CUDA runtime, cuBLASLt and NCCL. Tests control them through
// this header.
//
// They are as late and as out of order as real ones may be: work runs only when the host polls for
// it, and queues advance in a random order. A call that the real libraries forbid, or that would
// hang in them, is a violation, which ends the process unless a test collects it.
//
// Plait looks at the machine once, so a process's environment describes it: PLAIT_EMULATED_DRIVER
// is the driver's version of CUDA, such as 12040, and PLAIT_EMULATED_SM the architecture, such as
// 75. PLAIT_EMULATED_FAULT is the default of `faulting_kernel`, for tests of a whole program.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <variant>
#include <vector>

namespace plait::emulator {

inline constexpr int kGpus = 8;
inline constexpr int kMultiprocessors = 4;
#ifdef PLAIT_EMULATE_WGMMA
inline constexpr int kSm = 90;
#else
inline constexpr int kSm = 86;
#endif

// These describe the work that a stream is given.
struct KernelLaunch {
  const void* kernel;
  unsigned blocks, width, height;
  size_t shared_bytes;
  std::vector<std::byte> arguments;
};
struct ProductCall {
  int64_t flops;
  int64_t bytes;  // It counts each operand once for each time that it is read or written.
  bool on_tensor_cores;
};
struct CopyCall {
  int64_t bytes;
  bool within_gpu;
};
using Work = std::variant<KernelLaunch, ProductCall, CopyCall>;

struct Controls {
  enum class Order : uint8_t { kRandom, kRising, kFalling };

  Order threads = Order::kRandom;  // The threads of a block run in this order.
  bool peer_access = true;
  int64_t free_bytes = int64_t{20} << 30;  // Each GPU has this much with nothing allocated.
  int multiprocessors = kMultiprocessors;
  int shared_bytes = (kSm == 90 ? 227 : 99) << 10;  // A block may have at most this much.
  int static_shared_bytes = 0;  // Every kernel has this, beside what its launch asks for.

  // If this is set, work goes to it and does not run.
  std::function<void(const Work&)> recorder;

  // These inject faults. One that is a number happens when the tally of that name reaches it.
  std::optional<int> failing_call;
  std::optional<int> faulting_kernel;  // It touches a bad address, which loses its GPU.
  std::optional<int> stalled_gpu;      // Its kernels, NCCL's too, do not run.
  bool broken_link = false;            // NCCL's work does not run, and it reports an error.
  bool no_cublas_algorithm = false;    // cuBLASLt's heuristic finds nothing.

  // These mutate the code under test.
  std::optional<int> ignored_wait;
  std::string ignored_barrier;

  bool collect_violations = false;
};

struct Tally {
  // This counts the calls that may fail: all that make or queue something. An NCCL group is one.
  int calls = 0;
  std::map<std::thread::id, int> calls_by_thread;
  int kernels = 0;
  int waits = 0;
  int captures = 0;
  int graph_launches = 0;
  int context_records = 0;  // These events cover every stream of a GPU.
  int host_copies = 0;
  int peer_copies = 0;
  int pitched_copies = 0;
  int all_gathers = 0;  // These two leave out the single bytes that connect the ranks.
  int sends = 0;
  int aborts = 0;  // It counts aborted communicators.
  int open_ranges = 0;
  std::set<std::string> ranges;
  unsigned most_blocks = 0;
  std::set<std::string> barriers;  // Each is "file:line".
  std::vector<std::string> violations;
};

// Read and write these only between runs.
Controls& controls();
Tally& tally();

// Gives the machine its default controls, an empty tally and a new seed, and repairs its GPUs.
void Reset(unsigned seed = 0);

// Returns the number of live blocks of device memory and pinned memory.
int LiveAllocations();
// Returns the number of communicators that have been neither destroyed nor told to abort.
int LiveCommunicators();

}  // namespace plait::emulator
