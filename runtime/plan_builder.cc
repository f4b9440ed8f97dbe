#include "plait/runtime/plan_builder.h"

#include <algorithm>
#include <utility>

#include "plait/runtime/allocate.h"
#include "plait/runtime/memory.h"
#include "plait/runtime/status.h"
#include "plait/runtime/synchronise.h"
#include "plait/runtime/verify.h"

namespace plait::internal {

PlanBuilder::PlanBuilder(int comp_nodes, int team)
    : plan_{.comp_nodes = comp_nodes, .team = team, .slots = comp_nodes, .labels = {""}} {}

void PlanBuilder::Label(std::string label) {
  plan_.labels.push_back(std::move(label));
  exchange_ = kNone;
}

Operand PlanBuilder::New(int comp_node, DType dtype, Shape shape) {
  Operand operand{Count(plan_.buffers), Layout::Dense(dtype, std::move(shape))};
  plan_.buffers.push_back({comp_node, operand.shape(), operand.layout.bytes(), /*slot=*/comp_node});
  return operand;
}

Operand PlanBuilder::Given(int comp_node, DType dtype, Shape shape) {
  Operand operand = Expose(New(comp_node, dtype, std::move(shape)));
  plan_.buffers[operand.buffer].given = true;
  return operand;
}

Operand PlanBuilder::Expose(const Operand& operand) {
  const Buffer& held = plan_.buffers[operand.buffer];
  const bool whole =
      held.in_arena() && operand.layout.IsDense() && operand.layout.bytes() == held.bytes;
  Operand exposed = whole ? operand : Duplicate(operand, held.comp_node, operand.dtype());
  plan_.buffers[exposed.buffer].slot = plan_.slots++;
  return exposed;
}

Operand PlanBuilder::Constant(int comp_node, const Tensor& value) {
  Operand operand = Given(comp_node, value.dtype(), value.shape());
  plan_.constants.push_back({SlotOf(operand), value});
  return operand;
}

Operand PlanBuilder::Filled(int comp_node, DType dtype, const Shape& shape, double value) {
  const absl::StatusOr<Tensor> scalar = Cast(*Tensor::Of<double>({}, {value}), dtype);
  status_.Update(scalar.status());
  return scalar.ok() ? Constant(comp_node, *scalar).Broadcast(shape) : New(comp_node, dtype, shape);
}

void PlanBuilder::Fill(const Operand& operand, double value) {
  if (operand.layout.size() == 0) return;
  Copy(Filled(CompNodeOf(operand), operand.dtype(), operand.shape(), value), operand);
}

void PlanBuilder::Launch(Kernel kernel, std::vector<Operand> inputs, std::vector<Operand> outputs) {
  if (std::ranges::all_of(outputs, [](const Operand& out) { return out.layout.size() == 0; })) {
    return;
  }
  Instruction launch{.kind = Instruction::Kind::kLaunch,
                     .comp_node = CompNodeOf(outputs[0]),
                     .inputs = std::move(inputs),
                     .outputs = std::move(outputs),
                     .kernel = std::move(kernel)};
  launch.scratch_bytes = RoundUp(launch.kernel.ScratchBytes(plan_.SignatureOf(launch)), kAlignment);
  if (launch.scratch_bytes > 0) {
    launch.outputs.push_back(New(launch.comp_node, DType::kU8, {team(), launch.scratch_bytes}));
  }
  exchange_ = kNone;
  Emit(std::move(launch));
}

void PlanBuilder::Copy(const Operand& from, const Operand& to) {
  if (to.layout.size() == 0) return;
  const int comp_node = CompNodeOf(to);
  if (from.dtype() != to.dtype()) return Launch(ConvertKernel{}, {On(comp_node, from)}, {to});
  Emit({.kind = Instruction::Kind::kCopy,
        .comp_node = comp_node,
        .inputs = {from},
        .outputs = {to},
        .exchange = CompNodeOf(from) == comp_node ? kNone : exchange_});
}

void PlanBuilder::BeginExchange() { exchange_ = exchanges_++; }

Operand PlanBuilder::Duplicate(const Operand& operand, int comp_node, DType dtype) {
  Operand copy = New(comp_node, dtype, operand.shape());
  Copy(operand, copy);
  return copy;
}

Operand PlanBuilder::On(int comp_node, const Operand& operand) {
  if (CompNodeOf(operand) == comp_node) return operand;
  return Duplicate(operand, comp_node, operand.dtype());
}

Operand PlanBuilder::As(DType dtype, const Operand& operand) {
  return operand.dtype() == dtype ? operand : Duplicate(operand, CompNodeOf(operand), dtype);
}

Operand PlanBuilder::Dense(const Operand& operand, int first_axis) {
  if (operand.layout.IsDense(first_axis)) return operand;
  // What is only repeated along the earlier axes is copied once.
  Layout distinct = operand.layout;
  for (int axis = 0; axis < first_axis; ++axis) {
    if (distinct.strides[axis] == 0) distinct.shape[axis] = 1;
  }
  return Duplicate(operand.With(distinct), CompNodeOf(operand), operand.dtype())
      .Broadcast(operand.shape());
}

Operand PlanBuilder::Reshape(const Operand& operand, const Shape& shape) {
  if (std::optional<Layout> view = operand.layout.Reshape(shape)) return operand.With(*view);
  return Dense(operand).With(Layout::Dense(operand.dtype(), shape));
}

void PlanBuilder::Sum(std::span<const Operand> terms, const Operand& total) {
  if (total.layout.size() == 0) return;
  const int comp_node = CompNodeOf(total);
  if (terms.empty()) return Fill(total, -0.0);  // Adding +0 would lose the sign of a zero.
  if (terms.size() == 1) return Copy(terms[0], total);
  const bool widen = IsHalf(total.dtype()) && terms.size() > 2;
  const Operand running = widen ? New(comp_node, DType::kF32, total.shape()) : total;
  Operand so_far = On(comp_node, terms[0]);
  for (const Operand& term : terms.subspan(1)) {
    Launch(AddKernel{}, {so_far, On(comp_node, term)}, {&term == &terms.back() ? total : running});
    so_far = running;
  }
}

void PlanBuilder::Emit(Instruction instruction) {
  if (Count(plan_.instructions) > kMaxInstructions) return;
  instruction.label = Count(plan_.labels) - 1;
  plan_.instructions.push_back(std::move(instruction));
}

absl::Status PlanBuilder::status() const {
  if (Count(plan_.instructions) <= kMaxInstructions) return status_;
  return PastLimit("the plan is past the limit of ", kMaxInstructions, " instructions");
}

absl::StatusOr<Plan> PlanBuilder::Finish() && {
  ABSL_RETURN_IF_ERROR(status());
  plan_ = Synchronise(Allocate(std::move(plan_)));
  ABSL_RETURN_IF_ERROR(status());
  ABSL_RETURN_IF_ERROR(Verify(plan_));
  return std::move(plan_);
}

}  // namespace plait::internal
