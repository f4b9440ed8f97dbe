// Describes the devices that a graph can run on.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plait/runtime/base/status_fwd.h"

namespace plait {

struct DeviceInfo {
  std::string name;  // The name is spelt as in SessionOptions::devices.
  std::string description;
  int64_t memory_bytes;
};

// Returns the CPU, and then each GPU that can be used.
std::vector<DeviceInfo> AvailableDevices();

// Returns a reason, such as a driver that is too old, for each GPU that this machine seems to have
// but cannot use. The result is empty on a machine with no GPU.
std::vector<std::string> UnusableGpus();

// Selects how data moves between GPUs.
enum class Transport : uint8_t {
  kAuto,  // Uses copies if all the GPUs are peers, and otherwise NCCL if it starts.
  kCopy,
  kNccl,
};

// Selects when a plan's work on GPUs is captured as CUDA graphs, for later runs to replay.
enum class Capture : uint8_t { kWhenWarm, kAtOnce, kNever };

struct CudaOptions {
  Transport transport = Transport::kAuto;
  Capture capture = Capture::kWhenWarm;
  // Lets f32 matrix products round their inputs to 10 bits of mantissa.
  bool tf32 = false;
  // The norm kernels leave this many multiprocessors free for communication.
  int forward_sm_margin = 0;
  int backward_sm_margin = 0;
};

// Names a cudaStream_t of the caller's, in the primary context of cuda:`gpu`. As in DLPack, the
// handles 1 and 2 are the legacy default stream and the calling thread's default stream. A null
// handle is the legacy default stream.
struct GpuStream {
  int gpu;
  void* handle;
};

// Returns the number of CPU threads that the affinity mask and the cgroup's quota allow.
int DefaultThreads();

// Returns whether memory ran out, as opposed to a limit being passed, so that a retry may succeed.
bool IsOutOfMemory(const absl::Status& status);

// Internal. Formats a size as "12 B" or "3.5 MiB".
std::string FormatBytes(int64_t bytes);

}  // namespace plait
