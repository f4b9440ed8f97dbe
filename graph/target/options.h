// How a graph is to be run.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "plait/comm/process/processes.h"
#include "plait/graph/ir/graph.h"
#include "plait/runtime/base/device.h"

namespace plait {

enum class LogLevel : uint8_t { kInfo, kWarning };

struct SessionOptions {
  // "cpu" or "cuda:N", dealt to the mesh positions in turn. Empty means the CPU.
  std::vector<std::string> devices;
  // CPU threads in all, the caller included. 0 is what the affinity mask and the cgroup allow.
  int threads = 0;
  // The bytes that a run may need on each device. 0 is what the device, or the cgroup, has.
  int64_t max_memory = 0;
  // Fixed sizes for named dims. The others take their sizes from each run's inputs.
  DimSizes dims;
  // Supplies a param that has no value and is not in a weights file.
  std::function<absl::StatusOr<Tensor>(const Declaration&)> missing_param;
  CudaOptions cuda;
  // A file that `Session::Save` wrote. Every param is taken from it, whatever the graph says.
  std::string checkpoint;
  // They share out the mesh's positions, in contiguous blocks.
  std::optional<Processes> processes;

  // False runs each fused operator as its plain, spelled-out twin, and each kernel by itself.
  bool fuse = true;
  // The most that is kept for later runs, on all devices together: an eighth in plans and the rest
  // in arenas. By default it is half the memory limit of the smallest device.
  std::optional<int64_t> cache_bytes;
  // Hears of planning and of trouble that was got round, from any thread. It must not throw.
  std::function<void(LogLevel, std::string_view)> log;
  // False keeps the fused operators but runs each kernel by itself, so observers see every value.
  bool join_kernels = true;
};

}  // namespace plait
