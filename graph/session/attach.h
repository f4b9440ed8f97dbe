// From the caller's memory to what a plan must know of it.
#pragma once

#include "plait/graph/schedule/schedule.h"
#include "plait/graph/session/tensor_ref.h"

namespace plait::internal {

absl::StatusOr<Attachment> AttachmentOf(const TensorRef& ref, const Topology& topology,
                                        bool written);

// What to bind at a position that has a view. The view's offset leads from there to the first
// element.
std::byte* SlotAddress(const TensorRef& ref, const Attachment& attachment, int position);

}  // namespace plait::internal
