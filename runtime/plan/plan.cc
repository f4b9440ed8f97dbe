#include "plait/runtime/plan/plan.h"

#include <algorithm>
#include <array>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

namespace plait::internal {

std::string_view Instruction::name() const {
  constexpr std::array<std::string_view, 6> kKinds = {"launch", "copy", "record",
                                                      "wait",   "send", "receive"};
  return kind == Kind::kLaunch ? kernel.name() : kKinds[static_cast<size_t>(kind)];
}

int BatchSize(std::span<const Instruction> instructions) {
  const auto alone = [&](const Instruction& copy) {
    return copy.route < Route::kTransport || copy.exchange != instructions[0].exchange;
  };
  const auto end = std::ranges::find_if(instructions, alone);
  return std::max(static_cast<int>(end - instructions.begin()), 1);
}

void Plan::AddScratch(Instruction& launch, int64_t bytes) {
  if (bytes == 0) return;
  const int comp_node = launch.comp_node;
  const bool on_gpu = topology.OnGpu(comp_node);
  launch.scratch_bytes = on_gpu ? bytes : RoundUp(bytes, kAlignment);
  const Layout lanes = Layout::Dense(DType::kU8, {on_gpu ? 1 : team, launch.scratch_bytes});
  launch.outputs.push_back({Count(buffers), lanes});
  buffers.push_back({comp_node, lanes.shape, lanes.bytes(), /*slot=*/comp_node});
}

Address Plan::AddressOf(const Operand& operand) const {
  const Buffer& buffer = buffers[operand.buffer];
  return {buffer.slot, buffer.offset + operand.layout.offset * SizeOf(operand.dtype())};
}

Signature Plan::SignatureOf(const Instruction& instruction) const {
  Signature signature{.team = team, .reproducible = reproducible};
  for (const Operand& input : instruction.inputs) signature.inputs.push_back(input.layout);
  for (const Operand& output : instruction.outputs) signature.outputs.push_back(output.layout);
  if (instruction.scratch_bytes > 0) signature.outputs.pop_back();
  return signature;
}

int64_t Plan::MovedBytes(const Instruction& instruction) const {
  if (instruction.kind == Instruction::Kind::kReceive) return instruction.outputs[0].layout.bytes();
  int64_t bytes = 0;
  for (const Operand& input : instruction.inputs) {
    if (buffers[input.buffer].comp_node != instruction.comp_node) bytes += input.layout.bytes();
  }
  return bytes;
}

std::string Listing(const Plan& plan) {
  const auto list = [&](std::span<const Operand> operands) {
    return absl::StrJoin(operands, ", ", [&](std::string* out, const Operand& operand) {
      absl::StrAppend(out, "b", operand.buffer, "@", plan.buffers[operand.buffer].comp_node, " ",
                      operand.dtype(), ToString(operand.shape()));
    });
  };
  const auto queue = [size = plan.topology.size()](int id) {
    return absl::StrCat("@", id % size, id < size ? "" : "c");
  };
  std::string text;
  for (const Instruction& instruction : plan.instructions) {
    absl::StrAppend(&text, queue(instruction.queue), " ", instruction.name(), " ");
    if (instruction.does_work()) {
      const auto results =
          std::span(instruction.outputs).first(plan.SignatureOf(instruction).outputs.size());
      absl::StrAppend(&text, list(instruction.inputs), " -> ", list(results), "  # ",
                      plan.labels[instruction.label]);
      if (instruction.exchange != kNone) {
        absl::StrAppend(&text, ", exchange ", instruction.exchange,
                        instruction.gathers ? ", an all-gather" : "");
      }
    } else if (instruction.kind == Instruction::Kind::kWait) {
      absl::StrAppend(&text, "for ", instruction.count, " of ", queue(instruction.peer));
    } else {
      absl::StrAppend(&text, instruction.count);
    }
    text += '\n';
  }
  return text;
}

}  // namespace plait::internal
