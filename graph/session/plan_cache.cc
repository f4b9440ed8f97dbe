#include "plait/graph/session/plan_cache.h"

#include <algorithm>
#include <utility>

namespace plait::internal {
namespace {

// Estimates a plan's size, allowing for the shapes, kernels and labels that each entry owns.
int64_t BytesOf(const Plan& plan) {
  constexpr int64_t kPerInstruction = 2048;
  constexpr int64_t kPerBuffer = 256;
  int64_t bytes = Count(plan.instructions) * kPerInstruction + Count(plan.buffers) * kPerBuffer;
  for (const Plan::Constant& constant : plan.constants) bytes += constant.value.layout().bytes();
  return bytes;
}

}  // namespace

std::shared_ptr<const Compiled> PlanCache::Find(const PlanKey& key) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(entries_, key, &Entry::key);
  if (found == entries_.end()) return nullptr;
  entries_.splice(entries_.begin(), entries_, found);
  return found->compiled;
}

void PlanCache::Add(PlanKey key, std::shared_ptr<const Compiled> compiled) {
  int64_t bytes = BytesOf(compiled->executable->plan());
  for (const auto* ports : {&compiled->ports.inputs, &compiled->ports.outputs}) {
    for (const Port& port : *ports) {
      if (port.host && port.host->executable) bytes += BytesOf(port.host->executable->plan());
    }
  }
  std::list<Entry> dropped;  // Destroying a plan may wait for a GPU, so these outlive the lock.
  const std::scoped_lock lock(mutex_);
  if (bytes > most_bytes_ || std::ranges::count(entries_, key, &Entry::key) > 0) return;
  entries_.push_front({std::move(key), std::move(compiled), bytes});
  for (bytes_ += bytes; bytes_ > most_bytes_ || Count(entries_) > kMostPlans;) {
    bytes_ -= entries_.back().bytes;
    dropped.splice(dropped.end(), entries_, std::prev(entries_.end()));
  }
}

int PlanCache::count() const {
  const std::scoped_lock lock(mutex_);
  return Count(entries_);
}

int64_t PlanCache::bytes() const {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

}  // namespace plait::internal
