#include "plait/graph/params/host_copies.h"

#include "plait/runtime/base/status.h"
#include "plait/runtime/cpu/copy.h"

namespace plait::internal {

void Errands::Append(const Errands& more) {
  errands_.insert(errands_.end(), more.errands_.begin(), more.errands_.end());
}

void Errands::Copy(const Tensor& from, const Tensor& to) {
  Add([from, to, copy = cpu::StridedCopy(from.layout(), to.layout())] {
    copy(from.data(), to.data());
    return absl::OkStatus();
  });
}

void Errands::Upload(Gpus& gpus, Device gpu, const Tensor& from, std::byte* to) {
  Add([=, &gpus] { return gpus.Upload(gpu, from.data(), to, from.layout().bytes()); });
}

void Errands::Download(Gpus& gpus, Device gpu, const std::byte* from, const Tensor& to) {
  Add([=, &gpus] { return gpus.Download(gpu, from, to.data(), to.layout().bytes()); });
}

absl::Status Errands::Run() const {
  for (const std::function<absl::Status()>& errand : errands_) ABSL_RETURN_IF_ERROR(errand());
  return absl::OkStatus();
}

}  // namespace plait::internal
