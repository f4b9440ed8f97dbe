// Where a plan's comp nodes are, and how bytes get from one to another.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "plait/runtime/base/layout.h"

namespace plait::internal {

inline constexpr int kNone = -1;

// The name of a device, which this machine need not have.
struct Device {
  static absl::StatusOr<Device> Parse(std::string_view name);

  bool is_gpu() const { return gpu != kNone; }
  std::string name() const;
  // Of the start of every buffer, in bytes.
  int64_t alignment() const;

  auto operator<=>(const Device&) const = default;

  int gpu = kNone;
};

enum class Route : uint8_t {
  kLocal,      // Within one device, with any strides.
  kPeer,       // Between two GPUs' copy engines, in pitched rows.
  kHost,       // Between the CPU and a GPU, densely.
  kTransport,  // Between two GPUs, densely, as a send and a receive that a transport carries.
  kMessage,    // Between the CPUs of two processes, densely, beside the rest of its exchange.
};

struct Topology {
  int size() const { return Count(devices); }
  bool OnGpu(int comp_node) const { return devices[comp_node].is_gpu(); }
  Route RouteOf(int from, int to) const;

  // Processes have the comp nodes in contiguous blocks, the larger ones first.
  int ProcessOf(int comp_node) const;
  int FirstOf(int process) const;
  bool IsLocal(int comp_node) const { return processes == 1 || ProcessOf(comp_node) == rank; }

  // Queue N is comp node N's. On a GPU, what it fetches from other comp nodes has a second queue,
  // so that copies overlap kernels. So have messages between processes.
  int queues() const { return 2 * size(); }
  int CopyQueueOf(int comp_node) const { return OnGpu(comp_node) ? size() + comp_node : comp_node; }
  int MessageQueueOf(int comp_node) const { return size() + comp_node; }
  const Device& DeviceOfQueue(int queue) const { return devices[queue % size()]; }

  // A list is what one thread at a time goes through, and has the number of its first comp node.
  // Each CPU comp node has one. So has each GPU under a transport; otherwise they all share one.
  int ListOf(int comp_node) const;

  // This process's, each once, in the order of their first comp nodes.
  std::vector<Device> Gpus() const;
  // For each comp node, the place of its GPU in that order among those of all processes.
  std::vector<int> GpuRanks() const;

  std::vector<Device> devices = {Device()};  // By comp node.
  bool has_transport = false;
  // In a plan of host copies the GPUs only hold memory. The last comp node of each process is its
  // host, whose list has all the copies and waits for each of them, so the plan needs no streams.
  bool host_driven = false;
  int processes = 1;
  int rank = 0;  // Of this process. A plan has only the instructions of its comp nodes.
};

// A copy that a GPU's copy engine makes well: evenly spaced rows that are not too short.
struct PitchedRows {
  static std::optional<PitchedRows> Of(const Layout& from, const Layout& to);

  int64_t count;
  int64_t bytes;
  int64_t from_pitch;
  int64_t to_pitch;
};

}  // namespace plait::internal
