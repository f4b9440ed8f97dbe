#include "plait/graph/schedule/attachment.h"

#include <utility>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// How the caller holds a value.
absl::StatusOr<Distribution> AsHeld(const PlanBuilder& plan, const Mesh& mesh,
                                    const Attachment& attachment, const Pieces& value) {
  using Kind = Attachment::Kind;
  Distribution held = value.distribution;
  if (attachment.kind == Kind::kOnHost) held.partial = 0;
  if (!attachment.in_plan()) return held;
  if (attachment.whole && attachment.whole != held.shape()) {
    return BadInput("it has shape ", ToString(held.shape()), ", but its memory has ",
                    ToString(*attachment.whole));
  }
  if (attachment.kind == Kind::kOnGpu) {
    held = Distribution::Pinned(held.shape(), attachment.position);
  }
  for (int position = 0; position < mesh.size(); ++position) {
    if (!held.Includes(position) || !plan.IsLocal(position)) continue;
    const Layout& view = attachment.views[position];
    const DType dtype = held.StorageOf(value.dtype);
    const Shape shape = held.BoxAt(mesh, position).shape;
    if (view.dtype == dtype && view.shape == shape) continue;
    return BadInput("position ", position, " needs ", dtype, ToString(shape),
                    ", but its memory is ", view.dtype, ToString(view.shape));
  }
  return held;
}

}  // namespace

absl::StatusOr<Pieces> AttachInput(PlanBuilder& plan, const Mesh& mesh,
                                   const Attachment& attachment, Pieces& value, bool needed) {
  Pieces held{value.dtype, {}, std::vector<Operand>(mesh.size())};
  ABSL_ASSIGN_OR_RETURN(held.distribution, AsHeld(plan, mesh, attachment, value));
  for (int position = 0; position < mesh.size(); ++position) {
    if (!held.distribution.Includes(position)) continue;
    held.at[position] = attachment.in_plan() && plan.IsLocal(position)
                            ? plan.Borrow(position, attachment.views[position], /*given=*/true)
                            : plan.Given(position, held.distribution.StorageOf(value.dtype),
                                         held.distribution.BoxAt(mesh, position).shape);
  }
  if (needed) value = Redistribute(plan, mesh, held, value.distribution);
  return held;
}

absl::StatusOr<Pieces> AttachOutput(PlanBuilder& plan, const Mesh& mesh,
                                    const Attachment& attachment, Pieces value) {
  ABSL_ASSIGN_OR_RETURN(const Distribution held, AsHeld(plan, mesh, attachment, value));
  value = Redistribute(plan, mesh, value, held);
  for (int position = 0; position < mesh.size(); ++position) {
    Operand& piece = value.at[position];
    if (!plan.IsLocal(position)) piece = {};
    if (piece.buffer == kNone) continue;
    const Layout* view = attachment.in_plan() ? &attachment.views[position] : nullptr;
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
