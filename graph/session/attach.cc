#include "plait/graph/session/attach.h"

#include <algorithm>
#include <numeric>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// A GPU's kernels count on aligned slots, so they see a misaligned tensor as a view into one.
Layout ViewOn(Device device, const Tensor& tensor) {
  Layout view = tensor.layout();
  const auto skew =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data()) % kGpuAlignment);
  view.offset = device.is_gpu() && tensor.size() > 0 ? skew / SizeOf(view.dtype) : 0;
  return view;
}

// It errs on the safe side: each axis must step over all that those with smaller strides span.
bool MayRepeatElements(const Layout& view) {
  std::vector<int> axes(view.rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::ranges::sort(axes, {}, [&](int axis) { return view.strides[axis]; });
  int64_t span = 1;
  for (const int axis : axes) {
    if (view.shape[axis] > 1 && view.strides[axis] < span && view.size() > 0) return true;
    span += (view.shape[axis] - 1) * view.strides[axis];
  }
  return false;
}

}  // namespace

absl::StatusOr<Attachment> AttachmentOf(const TensorRef& ref, const Topology& topology,
                                        bool written) {
  using Kind = Attachment::Kind;
  const std::vector<Tensor>& tensors = ref.tensors();
  if (tensors.empty() && !ref.partial()) {
    return written ? absl::StatusOr<Attachment>(Attachment()) : BadInput("it is not fed");
  }
  for (const Tensor& tensor : tensors) {
    if (written && MayRepeatElements(tensor.layout())) {
      return BadInput("strides ", ToString(tensor.strides()), " make elements of shape ",
                      ToString(tensor.shape()), " overlap");
    }
  }

  if (ref.device().empty()) {
    const bool own = ref.partial().has_value();
    const int first = own ? topology.FirstOf(topology.rank) : 0;
    const int count = own ? topology.FirstOf(topology.rank + 1) - first : topology.size();
    if (Count(tensors) != count) {
      return BadInput("it has ", tensors.size(), " pieces, but ", own ? "this process" : "the mesh",
                      " has ", count, " positions");
    }
    Attachment pieces{Kind::kPieces, {}, std::vector<Layout>(topology.size()), first};
    if (!own) pieces.whole = ref.shape();
    for (int i = 0; i < count; ++i) {
      pieces.views[first + i] = ViewOn(topology.devices[first + i], tensors[i]);
    }
    return pieces;
  }
  ABSL_ASSIGN_OR_RETURN(const Device device, Device::Parse(ref.device()));
  if (!device.is_gpu()) return Attachment{Kind::kOnHost};
  if (topology.processes > 1) {
    return BadInput("a mesh that spans processes takes a GPU's memory only as pieces");
  }
  const auto holder = std::ranges::find(topology.devices, device);
  if (holder == topology.devices.end()) {
    return BadInput("it is on ", ref.device(), ", which the session does not use");
  }
  Attachment whole{Kind::kOnGpu, ref.shape(), std::vector<Layout>(topology.size()),
                   static_cast<int>(holder - topology.devices.begin())};
  whole.views[whole.position] = ViewOn(device, tensors[0]);
  return whole;
}

std::byte* SlotAddress(const TensorRef& ref, const Attachment& attachment, int position) {
  const Tensor& tensor = ref.tensors()[position - attachment.position];
  return tensor.data() - attachment.views[position].offset * SizeOf(tensor.dtype());
}

}  // namespace plait::internal
