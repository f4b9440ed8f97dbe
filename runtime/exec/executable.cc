#include "plait/runtime/exec/executable.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// Returns how many of the earlier messages must end before this one starts: those up to the last
// whose bytes it would race for, and all but the latest few.
int Preceding(const Executable::Message& next, std::span<const Executable::Message> earlier) {
  constexpr int kMostInFlight = 32;
  const auto races = [&](const Executable::Message& other) {
    return (next.incoming || other.incoming) && next.address.slot == other.address.slot &&
           next.address.offset < other.address.offset + other.bytes &&
           other.address.offset < next.address.offset + next.bytes;
  };
  int count = Count(earlier);
  while (count > std::max(Count(earlier) - kMostInFlight, 0) && !races(earlier[count - 1])) --count;
  return count;
}

}  // namespace

absl::StatusOr<std::unique_ptr<const Executable>> Executable::Create(Plan given,
                                                                     const CompNodes& comp_nodes) {
  static std::atomic<uint64_t> next_id = 0;
  auto self = std::make_unique<Executable>();
  const Plan& plan = self->plan_ = std::move(given);
  self->id_ = ++next_id;
  self->uses_streams_ = comp_nodes.gpus != nullptr && !plan.topology.host_driven;
  self->lists_.resize(plan.topology.size());
  self->records_.resize(plan.topology.queues());
  ABSL_RETURN_IF_ERROR(self->BindConstants(comp_nodes));

  size_t operands = 0;
  for (const Instruction& instruction : plan.instructions) {
    operands += instruction.inputs.size() + instruction.outputs.size();
    self->exchanges_ |= instruction.exchange != kNone;
  }
  self->addresses_.reserve(operands);  // Actions point into it.

  for (std::span<const Instruction> left = plan.instructions; !left.empty();) {
    const std::span<const Instruction> batch =
        left.first(left[0].route == Route::kMessage ? 1 : BatchSize(left));
    left = left.subspan(batch.size());
    for (const Instruction& instruction : batch) {
      const std::vector<Action>& list = self->lists_[plan.topology.ListOf(instruction.comp_node)];
      if (!list.empty() && list.back().instruction >= batch.data()) continue;
      ABSL_RETURN_IF_ERROR(self->Append(instruction, batch, comp_nodes));
    }
  }
  for (Action& action : self->lists_ | std::views::join) action.step.count = self->steps_;
  if (self->uses_streams_) {
    self->FindSegments();
  } else if (plan.topology.processes > 1) {
    self->ListMessages();
  }
  return self;
}

absl::Status Executable::Append(const Instruction& first, std::span<const Instruction> batch,
                                const CompNodes& comp_nodes) {
  const Topology& topology = plan_.topology;
  Action action{.kind = first.kind,
                .queue = first.queue,
                .peer = first.peer,
                .count = first.count,
                .on_gpu = uses_streams_ && topology.OnGpu(first.comp_node),
                .peer_on_gpu = uses_streams_ && first.peer != kNone &&
                               topology.DeviceOfQueue(first.peer).is_gpu(),
                .instruction = &first};
  if (first.kind == Instruction::Kind::kRecord) ++records_[first.queue];
  if (first.does_work() && first.route != Route::kMessage) {
    const std::string& label = plan_.labels[first.label];
    ABSL_ASSIGN_OR_RETURN(action.fn, Annotate(label, Prepare(first, batch, comp_nodes)));
    action.inputs = Locate(first.inputs);
    action.outputs = Locate(first.outputs);
    action.scratch = &addresses_.back();
    action.scratch_bytes = first.scratch_bytes;
    action.step = {steps_++, 0, first.comp_node, first.name(), label};
  }
  lists_[topology.ListOf(first.comp_node)].push_back(std::move(action));
  return absl::OkStatus();
}

// The host takes part in a copy to or from the CPU, and in an exchange of a transport, whose
// library may deadlock if graphs of several GPUs hold its calls. Without those, each list is one
// segment. With them, a segment keeps to one queue and has no events, so the queues overlap as they
// were planned to.
void Executable::FindSegments() {
  const auto needs_host = [](const Instruction& i) { return i.route >= Route::kHost; };
  const bool divided = std::ranges::any_of(plan_.instructions, needs_host);
  for (std::span<Action> left : lists_) {
    if (left.empty() || !left[0].on_gpu) continue;
    if (!divided) AddSegment(left);
    while (divided && !left.empty()) {
      const auto end = std::ranges::find_if(left, [&](const Action& action) {
        return !action.fn || needs_host(*action.instruction) || action.queue != left[0].queue;
      });
      const size_t length = end - left.begin();
      if (length > 1) AddSegment(left.first(length));
      left = left.subspan(std::max<size_t>(length, 1));
    }
  }
  std::set<int> slots;
  for (const Buffer& buffer : plan_.buffers) {
    const Topology& topology = plan_.topology;
    if (topology.OnGpu(buffer.comp_node) && topology.IsLocal(buffer.comp_node)) {
      slots.insert(buffer.slot);
    }
  }
  captured_slots_.assign(slots.begin(), slots.end());
}

void Executable::AddSegment(std::span<Action> actions) {
  std::set<int> queues;
  for (const Action& action : actions) queues.insert(action.queue);
  actions[0].segment = Count(segments_);
  segments_.push_back({Count(actions), {queues.begin(), queues.end()}});
}

void Executable::ListMessages() {
  const Topology& topology = plan_.topology;
  const int most_in_process = topology.FirstOf(1);
  messages_.resize(topology.size());
  // This holds, for each comp node, how many messages precede each record of its message queue.
  std::vector<std::vector<int>> recorded(topology.size());
  for (int comp_node = 0; comp_node < topology.size(); ++comp_node) {
    std::vector<Message>& messages = messages_[comp_node];
    int earlier = 0;  // This many messages belong to earlier exchanges.
    int exchange = kNone;
    for (Action& action : lists_[comp_node]) {
      const Instruction& half = *action.instruction;
      if (half.queue != topology.MessageQueueOf(comp_node)) continue;
      if (half.kind == Instruction::Kind::kRecord) recorded[comp_node].push_back(Count(messages));
      if (!half.is_message()) continue;
      action.messages_of = comp_node;
      if (std::exchange(exchange, half.exchange) != half.exchange) earlier = Count(messages);
      const bool incoming = half.kind == Instruction::Kind::kReceive;
      const Operand& operand = (incoming ? half.outputs : half.inputs)[0];
      const int sender = (incoming ? half.peer : comp_node) % most_in_process;
      const int receiver = (incoming ? comp_node : half.peer) % most_in_process;
      messages.push_back({incoming, topology.ProcessOf(half.peer),
                          sender * most_in_process + receiver, plan_.AddressOf(operand),
                          operand.layout.bytes(), plan_.labels[half.label]});
      action.messages = Preceding(messages.back(), std::span(messages).first(earlier));
    }
  }
  for (Action& action : lists_ | std::views::join) {
    if (action.kind != Instruction::Kind::kWait || action.peer < topology.size()) continue;
    if (topology.DeviceOfQueue(action.peer).is_gpu()) continue;
    action.messages_of = action.peer - topology.size();
    action.messages = recorded[action.messages_of][action.count - 1];
  }
}

// A plan may have thousands of scalars, so those of one GPU share a block.
absl::Status Executable::BindConstants(const CompNodes& comp_nodes) {
  const auto room = [](const Plan::Constant& constant) {
    return RoundUp(constant.value.layout().bytes(), kGpuAlignment);
  };
  slots_.resize(plan_.slots);
  std::map<Device, int64_t> totals;
  for (const Plan::Constant& constant : plan_.constants) {
    slots_[constant.slot] = constant.value.data();
    const Device device = plan_.topology.devices[constant.comp_node];
    if (device.is_gpu()) totals[device] += room(constant);
  }
  for (const auto& [gpu, bytes] : totals) {
    ABSL_ASSIGN_OR_RETURN(gpu_constants_.emplace_back(), comp_nodes.gpus->Allocate(gpu, bytes));
    std::byte* next = gpu_constants_.back().get();
    for (const Plan::Constant& constant : plan_.constants) {
      if (plan_.topology.devices[constant.comp_node] != gpu) continue;
      ABSL_RETURN_IF_ERROR(comp_nodes.gpus->Upload(gpu, constant.value.data(), next,
                                                   constant.value.layout().bytes()));
      slots_[constant.slot] = std::exchange(next, next + room(constant));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<KernelFn> Executable::Prepare(const Instruction& first,
                                             std::span<const Instruction> batch,
                                             const CompNodes& comp_nodes) {
  if (plan_.topology.OnGpu(first.comp_node) || first.route == Route::kHost) {
    return comp_nodes.gpus->Prepare(plan_, first, batch, checks_);
  }
  const Signature signature = plan_.SignatureOf(first);
  if (first.kind == Instruction::Kind::kCopy) return ConvertKernel::ForCpu(signature);
  return first.kernel.ForCpu(signature);
}

const Address* Executable::Locate(const std::vector<Operand>& operands) {
  const Address* first = addresses_.data() + addresses_.size();
  for (const Operand& operand : operands) addresses_.push_back(plan_.AddressOf(operand));
  return first;
}

}  // namespace plait::internal
