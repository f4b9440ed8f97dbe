// Defines the lock that a user of a transport holds on its GPUs.
#pragma once

#include <bitset>
#include <span>

#include "plait/runtime/cuda/api.h"
#include "plait/runtime/plan/topology.h"

namespace plait::internal::cuda {

// The messages of two transports can deadlock on one GPU, so each GPU has one user at a time,
// across the whole process.
class TransportLock {
 public:
  // Waits until all the GPUs are free, or until `give_up` is true.
  explicit TransportLock(
      std::span<const Device> gpus, absl::FunctionRef<bool()> give_up = [] { return false; });
  ~TransportLock();
  TransportLock(const TransportLock&) = delete;
  TransportLock& operator=(const TransportLock&) = delete;

  // Returns false if the constructor gave up, or was given no GPU.
  bool held() const { return held_.any(); }

 private:
  std::bitset<kMostGpus> held_;
};

}  // namespace plait::internal::cuda
