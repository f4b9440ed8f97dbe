#include "plait/runtime/executable.h"

#include <utility>

#include "plait/runtime/status.h"

namespace plait::internal {
namespace {

absl::StatusOr<Routine> Prepare(const Plan& plan, const Instruction& instruction,
                                const CompNodes& comp_nodes) {
  const CompNode& here = *comp_nodes[instruction.comp_node];
  const Signature signature = plan.SignatureOf(instruction);
  if (instruction.kind == Instruction::Kind::kLaunch) {
    return here.PrepareLaunch(instruction.kernel, signature);
  }
  const int source = plan.buffers[instruction.inputs[0].buffer].comp_node;
  return here.PrepareCopy(*comp_nodes[source], signature);
}

}  // namespace

absl::StatusOr<std::unique_ptr<const Executable>> Executable::Create(Plan plan,
                                                                     const CompNodes& comp_nodes) {
  auto self = std::make_unique<Executable>();
  self->plan_ = std::move(plan);
  self->queues_.resize(self->plan_.comp_nodes);

  int steps = 0;
  size_t operands = 0;
  for (const Instruction& instruction : self->plan_.instructions) {
    steps += instruction.does_work() ? 1 : 0;
    operands += instruction.inputs.size() + instruction.outputs.size();
  }
  self->addresses_.reserve(operands);  // Actions point into it.

  int index = 0;
  for (const Instruction& instruction : self->plan_.instructions) {
    Action action{.kind = instruction.kind, .peer = instruction.peer, .count = instruction.count};
    if (instruction.does_work()) {
      const std::string& label = self->plan_.labels[instruction.label];
      ABSL_ASSIGN_OR_RETURN(action.routine,
                            Within(label, Prepare(self->plan_, instruction, comp_nodes)));
      action.inputs = self->Locate(instruction.inputs);
      action.outputs = self->Locate(instruction.outputs);
      action.scratch = &self->addresses_.back();
      action.scratch_bytes = instruction.scratch_bytes;
      action.step = {index++, steps, instruction.comp_node, instruction.name(), label};
    }
    self->queues_[instruction.comp_node].push_back(std::move(action));
  }
  return self;
}

const Address* Executable::Locate(const std::vector<Operand>& operands) {
  const Address* first = addresses_.data() + addresses_.size();
  for (const Operand& operand : operands) {
    const Buffer& buffer = plan_.buffers[operand.buffer];
    addresses_.push_back(
        {buffer.slot, buffer.offset + operand.layout.offset * SizeOf(operand.dtype())});
  }
  return first;
}

}  // namespace plait::internal
