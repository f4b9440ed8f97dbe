#include "plait/runtime/plan/topology.h"

#include <algorithm>
#include <array>
#include <limits>
#include <map>

#include <absl/strings/numbers.h>
#include <absl/strings/strip.h>

#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::StatusOr<Device> Device::Parse(std::string_view name) {
  if (name == "cpu") return Device();
  if (name == "cuda") return Device{0};
  Device device;
  if (absl::SimpleAtoi(absl::StripPrefix(name, "cuda:"), &device.gpu) && device.gpu >= 0 &&
      device.name() == name) {
    return device;
  }
  return BadInput("unknown device \"", name, "\" (valid: cpu, cuda:0, cuda:1 and so on)");
}

std::string Device::name() const { return is_gpu() ? absl::StrCat("cuda:", gpu) : "cpu"; }

int64_t Device::alignment() const { return is_gpu() ? kGpuAlignment : kAlignment; }

Route Topology::RouteOf(int from, int to) const {
  if (processes > 1 && ProcessOf(from) != ProcessOf(to)) {
    return OnGpu(from) ? Route::kTransport : Route::kMessage;
  }
  if (devices[from] == devices[to]) return Route::kLocal;
  if (OnGpu(from) != OnGpu(to)) return Route::kHost;
  return has_transport ? Route::kTransport : Route::kPeer;
}

int Topology::FirstOf(int process) const {
  return process * (size() / processes) + std::min(process, size() % processes);
}

int Topology::ProcessOf(int comp_node) const {
  const int share = size() / processes;
  const int larger = size() % processes;
  return comp_node < larger * (share + 1) ? comp_node / (share + 1) : (comp_node - larger) / share;
}

int Topology::ListOf(int comp_node) const {
  if (!OnGpu(comp_node)) return comp_node;
  if (host_driven) return FirstOf(ProcessOf(comp_node) + 1) - 1;
  int first = FirstOf(ProcessOf(comp_node));
  while (has_transport ? devices[first] != devices[comp_node] : !OnGpu(first)) ++first;
  return first;
}

std::vector<Device> Topology::Gpus() const {
  std::vector<Device> gpus;
  for (int comp_node = FirstOf(rank); comp_node < FirstOf(rank + 1); ++comp_node) {
    const Device device = devices[comp_node];
    if (device.is_gpu() && std::ranges::count(gpus, device) == 0) gpus.push_back(device);
  }
  return gpus;
}

std::vector<int> Topology::GpuRanks() const {
  std::vector<int> ranks(size(), kNone);
  std::map<std::pair<int, Device>, int> known;
  for (int comp_node = 0; comp_node < size(); ++comp_node) {
    if (!OnGpu(comp_node)) continue;
    ranks[comp_node] =
        known.try_emplace({ProcessOf(comp_node), devices[comp_node]}, Count(known)).first->second;
  }
  return ranks;
}

std::optional<PitchedRows> PitchedRows::Of(const Layout& from, const Layout& to) {
  constexpr int64_t kShortestRow = 128;
  constexpr int64_t kLongestPitch = std::numeric_limits<int32_t>::max();
  if (from.IsDense() && to.IsDense()) {
    return PitchedRows{1, from.bytes(), from.bytes(), from.bytes()};
  }

  const std::vector<Layout> sides = MergeAxes(std::array{from, to});
  if (sides[0].rank() != 2 || !sides[0].IsDense(1) || !sides[1].IsDense(1)) return std::nullopt;
  const int64_t width = SizeOf(from.dtype);
  const PitchedRows rows{sides[0].shape[0], sides[0].shape[1] * width, sides[0].strides[0] * width,
                         sides[1].strides[0] * width};
  const auto [least, most] = std::minmax(rows.from_pitch, rows.to_pitch);
  if (rows.bytes < kShortestRow || least < rows.bytes || most > kLongestPitch) return std::nullopt;
  return rows;
}

}  // namespace plait::internal
