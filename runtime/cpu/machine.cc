#include "plait/runtime/cpu/machine.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <thread>
#include <vector>

#include <absl/strings/str_cat.h>
#include <hwy/targets.h>

namespace plait::internal::cpu {
namespace {

// Returns the folders of this process's cgroups, of either version, and of their parents.
std::vector<std::string> CgroupFolders() {
  std::vector<std::string> folders;
  std::ifstream lines("/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(lines, id, ':') &&
                                          std::getline(lines, controllers, ':') &&
                                          std::getline(lines, path);) {
    const std::string root = "/sys/fs/cgroup/" + controllers;
    for (path += '/'; !path.empty(); path.resize(path.find_last_of('/', path.size() - 2) + 1)) {
      folders.push_back(root + path);
      if (path.size() == 1) break;
    }
  }
  return folders;
}

// Returns the number at `index` in a file. Zero stands for a missing file and for "max".
int64_t NumberIn(const std::string& path, int index = 0) {
  std::ifstream file(path);
  int64_t number = 0;
  for (int i = 0; i <= index; ++i) file >> number;
  return file ? number : 0;
}

// Returns the machine's memory, or the cgroup's limit if that is lower.
int64_t UsableMemory() {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGE_SIZE);
  for (const std::string& folder : CgroupFolders()) {
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      if (const int64_t limit = NumberIn(folder + file); limit > 0) bytes = std::min(bytes, limit);
    }
  }
  return bytes;
}

std::string_view InstructionSet() {
  const int64_t usable = hwy::SupportedTargets() & HWY_TARGETS;
  const int64_t best = usable & -usable;  // Highway gives better targets lower bits.
  return best == HWY_AVX3 ? "AVX-512" : hwy::TargetName(best);
}

}  // namespace

int ThreadsWithin(int64_t cores, std::span<const std::string> cgroups) {
  int64_t threads = cores;
  const auto apply = [&](int64_t quota, int64_t period) {
    if (quota > 0 && period > 0) threads = std::min(threads, quota / period);
  };
  for (const std::string& folder : cgroups) {
    apply(NumberIn(folder + "cpu.max"), NumberIn(folder + "cpu.max", 1));
    apply(NumberIn(folder + "cpu.cfs_quota_us"), NumberIn(folder + "cpu.cfs_period_us"));
  }
  return static_cast<int>(std::max<int64_t>(threads, 1));
}

bool HasFusedMultiplyAdd() {
  return (hwy::SupportedTargets() & HWY_TARGETS & (HWY_AVX3 | HWY_AVX2 | HWY_ALL_NEON)) != 0;
}

DeviceInfo DescribeMachine() {
  return {"cpu", absl::StrCat(DefaultThreads(), " threads, ", InstructionSet()), UsableMemory()};
}

}  // namespace plait::internal::cpu

int plait::DefaultThreads() {
  cpu_set_t mask;
  const bool known = sched_getaffinity(0, sizeof(mask), &mask) == 0;
  const int64_t cores = known ? CPU_COUNT(&mask) : int64_t{std::thread::hardware_concurrency()};
  return internal::cpu::ThreadsWithin(cores, internal::cpu::CgroupFolders());
}
