#include "plait/graph/params/prepacked_weights.h"

#include <set>

#include "plait/runtime/base/status.h"
#include "plait/runtime/kernel/run_status.h"

namespace plait::internal {
namespace {

int64_t RoomFor(const Plan::PrepackedWeight& prepacked) {
  return RoundUp(prepacked.layout.bytes(), kAlignment);
}

// Runs the kernel, on slots that have the params and its result.
absl::Status Prepack(const Plan& plan, const Plan::PrepackedWeight& prepacked,
                     const std::vector<std::byte*>& slots, ThreadPool& threads) {
  ABSL_ASSIGN_OR_RETURN(
      const KernelFn fn,
      prepacked.kernel.ForCpu({{prepacked.source.layout}, {prepacked.layout}, plan.team}));
  const Address source = plan.AddressOf(prepacked.source);
  const Address result{prepacked.slot, 0};
  RunStatus run_status;
  fn({.slots = slots.data(),
      .inputs = &source,
      .outputs = &result,
      .team = plan.team,
      .pool = &threads,
      .run_status = &run_status});
  return run_status.status();
}

}  // namespace

PrepackedWeights::Key PrepackedWeights::KeyOf(const Plan& plan,
                                              const Plan::PrepackedWeight& prepacked) {
  return {plan.buffers[prepacked.source.buffer].weight, std::string(prepacked.kernel.name()),
          prepacked.source.layout};
}

int64_t PrepackedWeights::Bytes(const Plan& plan) {
  std::set<Key> seen;
  int64_t bytes = 0;
  for (const Plan::PrepackedWeight& prepacked : plan.prepacked) {
    if (seen.insert(KeyOf(plan, prepacked)).second) bytes += RoomFor(prepacked);
  }
  return bytes;
}

absl::Status PrepackedWeights::Supply(Scheduled& scheduled, const std::vector<DevicePieces>& params,
                                      ThreadPool& threads) {
  auto& [plan, ports] = scheduled;
  if (plan.prepacked.empty()) return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  std::erase_if(made_, [](const auto& entry) { return entry.second.expired(); });

  // The missing values share one block, which can then have huge pages.
  std::map<Key, Memory> values;
  int64_t missing = 0;
  for (const Plan::PrepackedWeight& prepacked : plan.prepacked) {
    const auto [value, added] = values.try_emplace(KeyOf(plan, prepacked));
    if (added) value->second = made_[value->first].lock();
    if (added && value->second == nullptr) missing += RoomFor(prepacked);
  }
  ABSL_ASSIGN_OR_RETURN(const Memory block, AllocateHost(missing));

  std::vector<std::byte*> slots(plan.slots);
  for (size_t i = 0; i < params.size(); ++i) {
    for (size_t position = 0; const int slot : ports.params[i].slots) {
      if (slot != kNone) slots[slot] = params[i][position].get();
      ++position;
    }
  }
  std::byte* next = block.get();
  for (const Plan::PrepackedWeight& prepacked : plan.prepacked) {
    const Key key = KeyOf(plan, prepacked);
    Memory& value = values[key];
    if (value == nullptr) {
      slots[prepacked.slot] = std::exchange(next, next + RoomFor(prepacked));
      ABSL_RETURN_IF_ERROR(Prepack(plan, prepacked, slots, threads));
      made_[key] = value = Memory(block, slots[prepacked.slot]);
    }
    ports.prepacked.push_back(value);
  }
  return absl::OkStatus();
}

}  // namespace plait::internal
