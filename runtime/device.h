// The devices that a graph can run on.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace plait {

struct DeviceInfo {
  std::string name;  // As SessionOptions::devices spells it.
  std::string description;
  int64_t memory_bytes;
};

std::vector<DeviceInfo> AvailableDevices();

// The CPU threads that the affinity mask and the cgroup's quota allow.
int DefaultThreads();

// "12 B", "3.5 MiB".
std::string FormatBytes(int64_t bytes);

}  // namespace plait
