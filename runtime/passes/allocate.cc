// Places buffers in arenas.
#include <algorithm>
#include <array>
#include <functional>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "plait/runtime/passes/passes.h"

namespace plait::internal {
namespace {

// Hands out ranges of an arena, from the smallest gap that fits, or else by growing it.
class ArenaSpace {
 public:
  int64_t size() const { return size_; }

  int64_t Take(int64_t bytes) {
    if (const auto fit = by_size_.lower_bound({bytes, 0}); fit != by_size_.end()) {
      const auto [gap, offset] = *fit;
      Remove(by_offset_.find(offset));
      if (gap > bytes) Insert(offset + bytes, gap - bytes);
      return offset;
    }
    const int64_t offset = AbsorbGapBefore(size_);
    size_ = offset + bytes;
    return offset;
  }

  void Release(int64_t offset, int64_t bytes) {
    int64_t end = offset + bytes;
    if (const auto after = by_offset_.find(end); after != by_offset_.end()) {
      end += after->second;
      Remove(after);
    }
    offset = AbsorbGapBefore(offset);
    Insert(offset, end - offset);
  }

 private:
  using Gaps = std::map<int64_t, int64_t>;

  // Removes the gap that ends at `offset`, if one does, and returns where it began.
  int64_t AbsorbGapBefore(int64_t offset) {
    auto gap = by_offset_.lower_bound(offset);
    if (gap == by_offset_.begin()) return offset;
    const auto [begin, bytes] = *--gap;
    if (begin + bytes != offset) return offset;
    Remove(gap);
    return begin;
  }

  void Insert(int64_t offset, int64_t bytes) {
    by_offset_.emplace(offset, bytes);
    by_size_.emplace(bytes, offset);
  }

  void Remove(Gaps::iterator gap) {
    by_size_.erase({gap->second, gap->first});
    by_offset_.erase(gap);
  }

  int64_t size_ = 0;
  Gaps by_offset_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
};

// A buffer needs `bytes` of its arena from instruction `first` to instruction `last`.
struct Lifetime {
  int buffer;
  int64_t bytes;
  int first;
  int last;
  int64_t offset = 0;
};

// This many instructions seldom take less time than the one by which a comp node lags.
constexpr int kLingering = 48;

// Returns the lifetimes in each arena, in the order in which they begin.
std::vector<std::vector<Lifetime>> LifetimesOf(const Plan& plan) {
  std::vector<std::vector<Lifetime>> arenas(plan.topology.size());
  std::vector<int> lifetime_of(plan.buffers.size(), kNone);
  for (int index = 0, now = 0; index < Count(plan.instructions); ++index) {
    const Instruction& instruction = plan.instructions[index];
    // The copies of an exchange would no longer be independent if one took another's bytes.
    if (instruction.exchange == kNone || instruction.exchange != plan.instructions[now].exchange) {
      now = index;
    }
    for (const auto* operands : {&instruction.inputs, &instruction.outputs}) {
      for (const Operand& operand : *operands) {
        const Buffer& buffer = plan.buffers[operand.buffer];
        if (!buffer.in_arena() || buffer.bytes == 0) continue;
        std::vector<Lifetime>& lifetimes = arenas[buffer.comp_node];
        if (lifetime_of[operand.buffer] == kNone) {
          lifetime_of[operand.buffer] = Count(lifetimes);
          const int64_t alignment = plan.topology.devices[buffer.comp_node].alignment();
          lifetimes.push_back({operand.buffer, RoundUp(buffer.bytes, alignment), now});
        }
        const bool leaves = instruction.exchange != kNone && operands == &instruction.inputs;
        int& last = lifetimes[lifetime_of[operand.buffer]].last;
        last = std::max(last, buffer.lingers && leaves ? now + kLingering : now);
      }
    }
  }
  return arenas;
}

struct Packing {
  int64_t size;
  int64_t most_live;  // No packing is smaller.
};

// Places the buffers in the order in which their lifetimes begin.
Packing PackInOrder(std::vector<Lifetime>& lifetimes) {
  std::vector<int> endings(lifetimes.size());
  std::iota(endings.begin(), endings.end(), 0);
  std::ranges::sort(endings, {}, [&](int index) { return lifetimes[index].last; });
  ArenaSpace arena;
  int64_t live = 0;
  int64_t most_live = 0;
  auto ending = endings.begin();
  for (Lifetime& lifetime : lifetimes) {
    for (; lifetimes[*ending].last < lifetime.first; ++ending) {
      arena.Release(lifetimes[*ending].offset, lifetimes[*ending].bytes);
      live -= lifetimes[*ending].bytes;
    }
    lifetime.offset = arena.Take(lifetime.bytes);
    most_live = std::max(most_live, live += lifetime.bytes);
  }
  return {arena.size(), most_live};
}

// No one order packs best, so these are tried in turn.
using Weight = double (*)(const Lifetime&);
constexpr std::array<Weight, 3> kWeights = {
    [](const Lifetime& lifetime) { return static_cast<double>(lifetime.bytes); },
    [](const Lifetime& lifetime) {
      return static_cast<double>(lifetime.bytes) * (lifetime.last - lifetime.first + 1);
    },
    [](const Lifetime& lifetime) { return static_cast<double>(lifetime.last - lifetime.first); }};

// Places the buffers of greatest weight first, each at the lowest offset that is free for all its
// lifetime. That wastes less, but takes quadratic time. Returns the arena's size.
int64_t PackByWeight(std::vector<Lifetime>& lifetimes, Weight weight) {
  std::ranges::stable_sort(lifetimes, std::greater(), weight);
  int64_t size = 0;
  // The lifetimes before `next` are placed, and stay sorted by offset.
  for (auto next = lifetimes.begin(); next != lifetimes.end(); ++next) {
    int64_t offset = 0;
    for (const Lifetime& placed : std::span(lifetimes.begin(), next)) {
      if (placed.offset >= offset + next->bytes) break;
      if (placed.first <= next->last && next->first <= placed.last) {
        offset = std::max(offset, placed.offset + placed.bytes);
      }
    }
    next->offset = offset;
    size = std::max(size, offset + next->bytes);
    std::rotate(std::ranges::upper_bound(lifetimes.begin(), next, offset, {}, &Lifetime::offset),
                next, next + 1);
  }
  return size;
}

}  // namespace

Plan Allocate(Plan plan) {
  constexpr int kMostToRepack = 4096;
  for (std::vector<Lifetime>& lifetimes : LifetimesOf(plan)) {
    auto [size, most_live] = PackInOrder(lifetimes);
    for (const Weight weight : kWeights) {
      if (size - most_live <= most_live / 20 || Count(lifetimes) > kMostToRepack) break;
      std::vector<Lifetime> repacked = lifetimes;
      if (const int64_t tighter = PackByWeight(repacked, weight); tighter < size) {
        size = tighter;
        lifetimes = std::move(repacked);
      }
    }
    for (const Lifetime& lifetime : lifetimes) {
      plan.buffers[lifetime.buffer].offset = lifetime.offset;
    }
    plan.arena_bytes.push_back(size);
  }
  return plan;
}

}  // namespace plait::internal
