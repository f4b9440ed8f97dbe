#include "plait/graph/io/io_layout.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// A GPU's kernels rely on aligned slots, so they see a misaligned tensor as a view into one.
Layout ViewOn(Device device, const Tensor& tensor) {
  Layout view = tensor.layout();
  const auto skew =
      static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data()) % kGpuAlignment);
  view.offset = device.is_gpu() && tensor.size() > 0 ? skew / SizeOf(view.dtype) : 0;
  return view;
}

// This is conservative: each axis must step over all that the axes with smaller strides span.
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

absl::StatusOr<IoLayout> LayoutOfPieces(const TensorRef& ref, const Topology& topology) {
  const bool own = ref.partial().has_value();
  const int first = own ? topology.FirstOf(topology.rank) : 0;
  const int count = own ? topology.FirstOf(topology.rank + 1) - first : topology.size();
  if (Count(ref.tensors()) != count) {
    return BadInput("it has ", ref.tensors().size(), " pieces, but ",
                    own ? "this process" : "the mesh", " has ", count, " positions");
  }
  IoLayout layout{.kind = IoLayout::Kind::kPieces,
                  .views = std::vector<Layout>(topology.size()),
                  .first = first};
  if (!own) layout.whole = ref.shape();
  for (int i = 0; i < count; ++i) {
    layout.views[first + i] = ViewOn(topology.devices[first + i], ref.tensors()[i]);
  }
  return layout;
}

// Returns the slots' distribution, and checks the types and shapes of the caller's tensors.
absl::StatusOr<Distribution> DistributionOfSlots(const PlanBuilder& plan, const Mesh& mesh,
                                                 const IoLayout& layout, const Pieces& value) {
  Distribution held = value.distribution;
  if (layout.on_host()) return held;
  if (layout.whole && layout.whole != held.shape()) {
    return BadInput("it has shape ", ToString(held.shape()), ", but its memory has ",
                    ToString(*layout.whole));
  }
  if (layout.kind == IoLayout::Kind::kWholeOnGpu) {
    held = Distribution::Pinned(held.shape(), layout.first);
  }
  for (int position = 0; position < mesh.size(); ++position) {
    if (!held.Includes(position) || !plan.IsLocal(position)) continue;
    const Layout& view = layout.views[position];
    const DType dtype = held.StorageOf(value.dtype);
    const Shape shape = held.BoxAt(mesh, position).shape;
    if (view.dtype == dtype && view.shape == shape) continue;
    return BadInput("position ", position, " needs ", dtype, ToString(shape),
                    ", but its memory is ", view.dtype, ToString(view.shape));
  }
  return held;
}

}  // namespace

absl::StatusOr<IoLayout> IoLayout::Of(const TensorRef& ref, const Topology& topology,
                                      bool written) {
  const std::vector<Tensor>& tensors = ref.tensors();
  if (tensors.empty() && !ref.partial()) {
    return written ? absl::StatusOr<IoLayout>(IoLayout()) : BadInput("it is not fed");
  }
  for (const Tensor& tensor : tensors) {
    if (written && MayRepeatElements(tensor.layout())) {
      return BadInput("strides ", ToString(tensor.strides()), " make elements of shape ",
                      ToString(tensor.shape()), " overlap");
    }
  }
  if (ref.device().empty()) return LayoutOfPieces(ref, topology);

  ABSL_ASSIGN_OR_RETURN(const Device device, Device::Parse(ref.device()));
  if (!device.is_gpu()) {
    return IoLayout{.host_strides = tensors[0].dense() ? Shape() : tensors[0].strides()};
  }
  if (topology.processes > 1) {
    return BadInput("a mesh that spans processes takes a GPU's memory only as pieces");
  }
  const auto holder = std::ranges::find(topology.devices, device);
  if (holder == topology.devices.end()) {
    return BadInput("it is on ", ref.device(), ", which the session does not use");
  }
  IoLayout layout{.kind = Kind::kWholeOnGpu,
                  .whole = ref.shape(),
                  .views = std::vector<Layout>(topology.size()),
                  .first = static_cast<int>(holder - topology.devices.begin())};
  layout.views[layout.first] = ViewOn(device, tensors[0]);
  return layout;
}

std::byte* IoLayout::SlotAddress(const TensorRef& ref, int position) const {
  const Tensor& tensor = ref.tensors()[position - first];
  return tensor.data() - views[position].offset * SizeOf(tensor.dtype());
}

absl::StatusOr<Pieces> EmitInput(PlanBuilder& plan, const Mesh& mesh, const IoLayout& layout,
                                 Pieces& value, bool needed) {
  Pieces held{value.dtype, {}, std::vector<Operand>(mesh.size())};
  ABSL_ASSIGN_OR_RETURN(held.distribution, DistributionOfSlots(plan, mesh, layout, value));
  for (int position = 0; position < mesh.size(); ++position) {
    if (!held.distribution.Includes(position)) continue;
    held.at[position] = !layout.on_host() && plan.IsLocal(position)
                            ? plan.Borrow(position, layout.views[position], /*given=*/true)
                            : plan.Given(position, held.distribution.StorageOf(value.dtype),
                                         held.distribution.BoxAt(mesh, position).shape);
  }
  if (needed) value = Redistribute(plan, mesh, held, value.distribution);
  return held;
}

absl::StatusOr<Pieces> EmitOutput(PlanBuilder& plan, const Mesh& mesh, const IoLayout& layout,
                                  Pieces value) {
  ABSL_ASSIGN_OR_RETURN(const Distribution held, DistributionOfSlots(plan, mesh, layout, value));
  value = Redistribute(plan, mesh, value, held);
  for (int position = 0; position < mesh.size(); ++position) {
    Operand& piece = value.at[position];
    if (!plan.IsLocal(position)) piece = {};
    if (piece.buffer == kNone) continue;
    const Layout* view = layout.on_host() ? nullptr : &layout.views[position];
    if (view == nullptr || (view->IsDense() && view->offset == 0)) {
      piece = plan.Expose(piece);
    } else {
      const Operand computed = std::exchange(piece, plan.Borrow(position, *view, /*given=*/false));
      plan.Copy(computed, piece);
    }
  }
  return value;
}

}  // namespace plait::internal
