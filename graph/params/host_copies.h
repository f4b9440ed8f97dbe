// Copies that a run needs outside its plan.
#pragma once

#include <functional>
#include <vector>

#include "plait/runtime/exec/gpus.h"

namespace plait::internal {

// They are prepared once and run in order, on the calling thread. The copies allocate nothing.
class HostCopies {
 public:
  void Add(std::function<absl::Status()> copy) { copies_.push_back(std::move(copy)); }
  void Append(const HostCopies& more);

  // On the host, with any strides.
  void Copy(const Tensor& from, const Tensor& to);
  // The tensors are dense.
  void Upload(Gpus& gpus, Device gpu, const Tensor& from, std::byte* to);
  void Download(Gpus& gpus, Device gpu, const std::byte* from, const Tensor& to);

  bool empty() const { return copies_.empty(); }
  absl::Status Run() const;

 private:
  std::vector<std::function<absl::Status()>> copies_;
};

}  // namespace plait::internal
