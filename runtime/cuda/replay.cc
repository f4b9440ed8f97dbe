#include "plait/runtime/cuda/replay.h"

#include <algorithm>
#include <ranges>

namespace plait::internal::cuda {

void CudaGraphCache::Select(const Executable& executable) {
  constexpr size_t kMostPlans = 32;
  constexpr size_t kSetsPerPlan = 8;
  if (capture_ == Capture::kNever) return;
  captured_slots_ = executable.captured_slots();
  const auto found = std::ranges::find(plans_, executable.id(), &CachedPlan::executable);
  if (found != plans_.end()) return plans_.splice(plans_.begin(), plans_, found);

  std::vector<AddressSet> sets(kSetsPerPlan);
  for (AddressSet& set : sets) {
    set.addresses.resize(captured_slots_.size());
    set.graphs.resize(executable.segments().size());
  }
  plans_.push_front({.executable = executable.id(), .sets = std::move(sets)});
  if (plans_.size() > kMostPlans) plans_.pop_back();
}

// A capture costs more than a run, so addresses must recur before they are captured. The first few
// sets are assumed to recur: a training loop has its initial params, and then two sets that
// alternate.
std::span<CudaGraphCache::Graph> CudaGraphCache::Lookup(std::span<std::byte* const> slots) {
  constexpr int kTrustedSets = 3;
  if (capture_ == Capture::kNever) return {};
  CachedPlan& plan = plans_.front();
  const auto addresses =
      captured_slots_ | std::views::transform([&](int slot) { return slots[slot]; });
  ++plan.runs;
  for (AddressSet& set : plan.sets) {
    if (set.last_run == 0 || !std::ranges::equal(set.addresses, addresses)) continue;
    set.last_run = plan.runs;
    return set.graphs;
  }

  AddressSet& oldest = *std::ranges::min_element(plan.sets, {}, &AddressSet::last_run);
  oldest.last_run = plan.runs;
  std::ranges::copy(addresses, oldest.addresses.begin());
  for (Graph& graph : oldest.graphs) graph = {};
  if (plan.new_sets == kTrustedSets) return {};
  ++plan.new_sets;
  if (plan.runs == 1 && capture_ == Capture::kWhenWarm) return {};
  return oldest.graphs;
}

}  // namespace plait::internal::cuda
