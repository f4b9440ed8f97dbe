// Defines the options of a session.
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
#include "plait/runtime/base/shared_threads.h"

namespace plait {

enum class LogLevel : uint8_t { kInfo, kWarning };

enum class Quantization : uint8_t { kNone, kInt8, kInt4 };

struct SessionOptions {
  // Each is "cpu" or "cuda:N", assigned to the mesh positions round-robin. The default is the CPU.
  std::vector<std::string> devices;
  // This counts all CPU threads, the caller included. 0 is what the affinity mask and cgroup allow.
  int threads = 0;
  // A run may need this many bytes on each device. 0 is what the device, or the cgroup, has.
  int64_t max_memory = 0;
  // These fix the sizes of named dims. The other dims take their sizes from each run's inputs.
  DimSizes dims;
  // Supplies a param that has no value and is not in a weights file.
  std::function<absl::StatusOr<Tensor>(const Declaration&)> missing_param;
  CudaOptions cuda;
  // This names a file that `Session::Save` wrote. It supplies every param, whatever the graph says.
  std::string checkpoint;
  // These processes share out the mesh's positions, in contiguous blocks.
  std::optional<Processes> processes;

  // False runs each fused operator as its decomposition, and each kernel by itself.
  bool fuse = true;
  // This limits what is kept for later runs, on all devices together: an eighth in plans and the
  // rest in arenas. By default it is half the memory limit of the smallest device.
  std::optional<int64_t> cache_bytes;
  // Any thread may call this to report planning, or a problem that was avoided. It must not throw.
  std::function<void(LogLevel, std::string_view)> log;
  // False keeps the fused operators but runs each kernel by itself, so observers see every value.
  bool join_kernels = true;
  // Quantises the weights of matrix products as they load, except those that the graph trains.
  Quantization quantize = Quantization::kNone;
  // The session runs on these threads, and starts none of its own. Their number replaces `threads`.
  std::optional<SharedThreads> shared_threads;

  // Whatever treats rows independently runs this many rows at a time. 0 is the whole batch.
  int64_t micro_batch = 0;
  // Splits the trained params, their gradients and the optimisers' state over the mesh axis `dp`.
  bool fully_shard = false;
  // An f32 graph computes in this half type, while its params stay f32.
  std::optional<DType> precision;
  // Every mesh and placement gives the bits of one device, with or without micro-batches.
  bool reproducible = false;
};

}  // namespace plait
