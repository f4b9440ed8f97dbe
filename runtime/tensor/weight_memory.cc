#include "plait/runtime/tensor/weight_memory.h"

#include <utility>

#include "plait/runtime/base/memory.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::StatusOr<Tensor> AllocateWeights(DType dtype, Shape shape) {
  constexpr int64_t kSharedBlockBytes = 16 << 20;
  constexpr int64_t kLeastBytes = 2048;
  ABSL_RETURN_IF_ERROR(CheckShape(shape));
  Layout layout = Layout::Dense(dtype, std::move(shape));
  if (layout.bytes() < kLeastBytes || layout.bytes() >= kSharedBlockBytes / 4) {
    return Tensor::Allocate(dtype, std::move(layout.shape));
  }
  thread_local std::weak_ptr<std::byte> newest;
  thread_local int64_t used = 0;
  const int64_t bytes = RoundUp(layout.bytes(), kAlignment);
  Memory block = newest.lock();
  if (block == nullptr || used + bytes > kSharedBlockBytes) {
    ABSL_ASSIGN_OR_RETURN(block, AllocateHost(kSharedBlockBytes));
    newest = block;
    used = 0;
  }
  return Tensor::Share({block, block.get() + std::exchange(used, used + bytes)}, std::move(layout));
}

}  // namespace plait::internal
