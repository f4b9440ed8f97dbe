// The devices that a graph can run on.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plait/runtime/base/status_fwd.h"

namespace plait {

struct DeviceInfo {
  std::string name;  // As SessionOptions::devices spells it.
  std::string description;
  int64_t memory_bytes;
};

// The CPU, and then each GPU that can be used.
std::vector<DeviceInfo> AvailableDevices();

// Why each GPU that this machine seems to have is not among those, such as a driver that is too
// old. It is empty on a machine with no GPU.
std::vector<std::string> UnusableGpus();

// What moves data between GPUs.
enum class Transport : uint8_t {
  kAuto,  // Copies if all the GPUs are peers, or else NCCL if it starts.
  kCopy,
  kNccl,
};

// When a plan's work on GPUs is captured as CUDA graphs, for later runs to replay.
enum class Capture : uint8_t { kWhenWarm, kAtOnce, kNever };

struct CudaOptions {
  Transport transport = Transport::kAuto;
  Capture capture = Capture::kWhenWarm;
  // Lets f32 matrix products round their inputs to 10 bits of mantissa.
  bool tf32 = false;
  // How many multiprocessors the norm kernels leave free for communication.
  int forward_sm_margin = 0;
  int backward_sm_margin = 0;
};

// A cudaStream_t of the caller's, in the primary context of cuda:`gpu`. As in DLPack, the handles 1
// and 2 are the legacy default stream and the calling thread's default stream. Null is the former.
struct GpuStream {
  int gpu;
  void* handle;
};

// The CPU threads that the affinity mask and the cgroup's quota allow.
int DefaultThreads();

// Whether memory was lacking, rather than a limit passed, so that the same call may yet succeed.
bool IsOutOfMemory(const absl::Status& status);

// Internal. "12 B", "3.5 MiB".
std::string FormatBytes(int64_t bytes);

}  // namespace plait
