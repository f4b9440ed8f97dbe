#include "plait/graph/params/prepacked_weights.h"

#include <set>

#include "plait/runtime/base/status.h"
#include "plait/runtime/kernel/run_status.h"

namespace plait::internal {
namespace {

int64_t RoomFor(const Plan::Derived& derived) {
  return RoundUp(derived.layout.bytes(), kAlignment);
}

// Runs the kernel, on slots that have the params and its result.
absl::Status Derive(const Plan& plan, const Plan::Derived& derived,
                    const std::vector<std::byte*>& slots, ThreadPool& threads) {
  ABSL_ASSIGN_OR_RETURN(
      const Routine routine,
      derived.kernel.ForCpu({{derived.source.layout}, {derived.layout}, plan.team}));
  const Address source = plan.AddressOf(derived.source);
  const Address result{derived.slot, 0};
  Outcome outcome;
  routine({.slots = slots.data(),
           .inputs = &source,
           .outputs = &result,
           .team = plan.team,
           .pool = &threads,
           .outcome = &outcome});
  return outcome.status();
}

}  // namespace

DerivedWeights::Key DerivedWeights::KeyOf(const Plan& plan, const Plan::Derived& derived) {
  return {plan.buffers[derived.source.buffer].weight, std::string(derived.kernel.name()),
          derived.source.layout};
}

int64_t DerivedWeights::Bytes(const Plan& plan) {
  std::set<Key> seen;
  int64_t bytes = 0;
  for (const Plan::Derived& derived : plan.derived) {
    if (seen.insert(KeyOf(plan, derived)).second) bytes += RoomFor(derived);
  }
  return bytes;
}

absl::Status DerivedWeights::Supply(Scheduled& scheduled, const std::vector<DevicePieces>& params,
                                    ThreadPool& threads) {
  auto& [plan, ports] = scheduled;
  if (plan.derived.empty()) return absl::OkStatus();
  const std::scoped_lock lock(mutex_);
  std::erase_if(made_, [](const auto& entry) { return entry.second.expired(); });

  // What is missing shares one block, which can then have huge pages.
  std::map<Key, Memory> values;
  int64_t missing = 0;
  for (const Plan::Derived& derived : plan.derived) {
    const auto [value, added] = values.try_emplace(KeyOf(plan, derived));
    if (added) value->second = made_[value->first].lock();
    if (added && value->second == nullptr) missing += RoomFor(derived);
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
  for (const Plan::Derived& derived : plan.derived) {
    const Key key = KeyOf(plan, derived);
    Memory& value = values[key];
    if (value == nullptr) {
      slots[derived.slot] = std::exchange(next, next + RoomFor(derived));
      ABSL_RETURN_IF_ERROR(Derive(plan, derived, slots, threads));
      made_[key] = value = Memory(block, slots[derived.slot]);
    }
    ports.derived.push_back(value);
  }
  return absl::OkStatus();
}

}  // namespace plait::internal
