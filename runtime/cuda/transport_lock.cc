#include "plait/runtime/cuda/transport_lock.h"

#include <mutex>

namespace plait::internal::cuda {
namespace {

std::mutex locked_gpus_mutex;
std::bitset<kMostGpus> locked_gpus;

}  // namespace

TransportLock::TransportLock(std::span<const Device> gpus, absl::FunctionRef<bool()> give_up) {
  if (gpus.empty()) return;
  std::bitset<kMostGpus> wanted;
  for (const Device& gpu : gpus) wanted.set(gpu.gpu);
  const auto take = [&] {
    const std::scoped_lock lock(locked_gpus_mutex);
    if ((locked_gpus & wanted).any()) return false;
    locked_gpus |= held_ = wanted;
    return true;
  };
  Poll([&] { return take() || give_up(); });
}

TransportLock::~TransportLock() {
  if (!held()) return;
  const std::scoped_lock lock(locked_gpus_mutex);
  locked_gpus &= ~held_;
}

}  // namespace plait::internal::cuda
