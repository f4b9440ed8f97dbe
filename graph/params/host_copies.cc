#include "plait/graph/params/host_copies.h"

#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/copy.h"

namespace plait::internal {

void HostCopies::Append(const HostCopies& more) {
  copies_.insert(copies_.end(), more.copies_.begin(), more.copies_.end());
}

void HostCopies::Copy(const Tensor& from, const Tensor& to) {
  Add([from, to, copy = cpu::StridedCopy(from.layout(), to.layout())] {
    copy(from.data(), to.data());
    return absl::OkStatus();
  });
}

void HostCopies::Upload(Gpus& gpus, Device gpu, const Tensor& from, std::byte* to) {
  Add([=, &gpus] { return gpus.Upload(gpu, from.data(), to, from.layout().bytes()); });
}

void HostCopies::Download(Gpus& gpus, Device gpu, const std::byte* from, const Tensor& to) {
  Add([=, &gpus] { return gpus.Download(gpu, from, to.data(), to.layout().bytes()); });
}

absl::Status HostCopies::Run() const {
  for (const std::function<absl::Status()>& copy : copies_) ABSL_RETURN_IF_ERROR(copy());
  return absl::OkStatus();
}

}  // namespace plait::internal
