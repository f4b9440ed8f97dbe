// Copies that a run needs outside its plan.
#pragma once

#include <functional>
#include <vector>

#include "plait/runtime/exec/gpus.h"

namespace plait::internal {

// They are prepared once and run in order, on the calling thread. The copies allocate nothing.
class Errands {
 public:
  void Add(std::function<absl::Status()> errand) { errands_.push_back(std::move(errand)); }
  void Append(const Errands& more);

  // On the host, with any strides.
  void Copy(const Tensor& from, const Tensor& to);
  // The tensors are dense.
  void Upload(Gpus& gpus, Device gpu, const Tensor& from, std::byte* to);
  void Download(Gpus& gpus, Device gpu, const std::byte* from, const Tensor& to);

  bool empty() const { return errands_.empty(); }
  absl::Status Run() const;

 private:
  std::vector<std::function<absl::Status()>> errands_;
};

}  // namespace plait::internal
