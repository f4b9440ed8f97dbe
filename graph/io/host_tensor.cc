#include "plait/graph/io/host_tensor.h"

#include <map>
#include <utility>

#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::StatusOr<Tensor> AsDeclared(const Tensor& tensor, DType dtype) {
  if (tensor.dtype() == dtype) return tensor;
  if (IsFloat(tensor.dtype()) && !IsFloat(dtype)) {
    return BadInput("it is declared as ", dtype, " but given as ", tensor.dtype());
  }
  return tensor.To(dtype);
}

absl::StatusOr<HostTensor> HostTensor::Bind(const HostCopies& copies, Tensor whole,
                                            RunContext& context, Allocate allocate) {
  HostTensor bound;
  bound.whole_ = std::make_shared<const Tensor>(std::move(whole));
  std::byte* const data = bound.whole_->data();
  std::map<int, Memory> by_slot;
  for (const HostCopies::Piece& piece : copies.pieces) {
    Memory& memory = by_slot[piece.slot];
    if (memory == nullptr && piece.bytes > 0) {
      ABSL_ASSIGN_OR_RETURN(memory, piece.offset ? Memory(bound.whole_, data + *piece.offset)
                                                 : allocate(Count(bound.pieces_), piece.bytes));
    }
    bound.pieces_.push_back(memory);
  }
  if (copies.executable != nullptr) {
    ABSL_ASSIGN_OR_RETURN(bound.frame_, context.Load(*copies.executable));
    by_slot.erase(kNone);
    for (const auto& [slot, memory] : by_slot) bound.frame_.slots[slot] = memory.get();
    bound.frame_.slots[copies.whole_slot] = data;
  }
  bound.collective_ = copies.collective;
  return bound;
}

}  // namespace plait::internal
