// The devices that a graph can run on.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plait/runtime/status_fwd.h"

namespace plait {

struct DeviceInfo {
  std::string name;  // As SessionOptions::devices spells it.
  std::string description;
  int64_t memory_bytes;
};

// The CPU, and then each GPU that can be used.
std::vector<DeviceInfo> AvailableDevices();

// What moves data between GPUs.
enum class Transport : uint8_t {
  kAuto,  // Copies if all the GPUs are peers, or else NCCL if it starts.
  kCopy,
  kNccl,
};

// When a plan for one GPU is captured as a CUDA graph, for later runs to replay.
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

// A cudaStream_t of the caller's, in the primary context of cuda:`gpu`.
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
