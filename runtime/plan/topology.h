// Describes where a plan's comp nodes are, and how bytes get from one to another.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "plait/runtime/base/layout.h"

namespace plait::internal {

inline constexpr int kNone = -1;

// Names a device, which this machine need not have.
struct Device {
  static absl::StatusOr<Device> Parse(std::string_view name);

  bool is_gpu() const { return gpu != kNone; }
  std::string name() const;
  // Returns the alignment of every buffer on this device, in bytes.
  int64_t alignment() const;

  auto operator<=>(const Device&) const = default;

  int gpu = kNone;
};

enum class Route : uint8_t {
  kLocal,      // Copies within one device, with any strides.
  kPeer,       // Copies between two GPUs with their copy engines, in pitched rows.
  kHost,       // Copies dense data between the CPU and a GPU.
  kTransport,  // Moves dense data between two GPUs, as a transport's send and receive.
  kMessage,    // Moves dense data between the CPUs of two processes, with the rest of its exchange.
};

struct Topology {
  int size() const { return Count(devices); }
  bool OnGpu(int comp_node) const { return devices[comp_node].is_gpu(); }
  Route RouteOf(int from, int to) const;

  // Processes own contiguous blocks of comp nodes, and the larger blocks come first.
  int ProcessOf(int comp_node) const;
  int FirstOf(int process) const;
  bool IsLocal(int comp_node) const { return processes == 1 || ProcessOf(comp_node) == rank; }

  // Queue N is the main queue of comp node N. A second queue has a GPU's copies from other comp
  // nodes, so that they overlap kernels, and any comp node's messages between processes.
  int queues() const { return 2 * size(); }
  int CopyQueueOf(int comp_node) const { return OnGpu(comp_node) ? size() + comp_node : comp_node; }
  int MessageQueueOf(int comp_node) const { return size() + comp_node; }
  const Device& DeviceOfQueue(int queue) const { return devices[queue % size()]; }

  // Returns the comp node's list: the instructions that one thread at a time goes through, numbered
  // by their first comp node. Each CPU comp node has its own list. So has each GPU if there is a
  // transport; otherwise the GPUs share one.
  int ListOf(int comp_node) const;

  // Returns this process's GPUs, each once, in the order of their first comp nodes.
  std::vector<Device> Gpus() const;
  // Returns the index of each comp node's GPU, in that order, among the GPUs of all processes.
  std::vector<int> GpuRanks() const;

  std::vector<Device> devices = {Device()};  // Indexed by comp node.
  bool has_transport = false;
  // In a plan of host copies the GPUs only hold memory. The last comp node of each process is its
  // host, whose list has all the copies and waits for each of them, so the plan needs no streams.
  bool host_driven = false;
  int processes = 1;
  int rank = 0;  // This is the local process. A plan has only the instructions of its comp nodes.
};

// Describes a copy that a GPU's copy engine makes well: evenly spaced rows that are not too short.
struct PitchedRows {
  static std::optional<PitchedRows> Of(const Layout& from, const Layout& to);

  int64_t count;
  int64_t bytes;
  int64_t from_pitch;
  int64_t to_pitch;
};

}  // namespace plait::internal
