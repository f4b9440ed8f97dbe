// Derives all the events of a plan.
#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include <absl/container/inlined_vector.h>

#include "plait/runtime/passes/passes.h"

namespace plait::internal {
namespace {

// Instruction `waiter` must not start before instruction `awaited` has finished.
struct Dependency {
  int waiter;
  int awaited;
};

// Returns the box that a view covers in a dense buffer of `shape`, or nothing for the whole buffer.
// Collectives read and write adjacent boxes; any other view is of a buffer that is fully written.
std::optional<Box> RegionOf(const Layout& view, const Shape& shape) {
  if (view.shape == shape || view.strides != Layout::Dense(view.dtype, shape).strides) return {};
  Box box{Shape(shape.size()), view.shape};
  int64_t rest = view.offset;
  for (int axis = 0; axis < view.rank(); ++axis) {
    box.begin[axis] = rest / view.strides[axis];
    rest %= view.strides[axis];
    if (box.begin[axis] + box.shape[axis] > shape[axis]) return {};
  }
  return box;
}

bool Overlap(const Box& a, const Box& b) {
  for (int axis = 0; axis < Count(a.shape); ++axis) {
    if (a.begin[axis] >= b.begin[axis] + b.shape[axis]) return false;
    if (b.begin[axis] >= a.begin[axis] + a.shape[axis]) return false;
  }
  return true;
}

// Tracks which buffer last held each byte of an arena.
class Occupancy {
 public:
  using Buffers = absl::InlinedVector<int, 4>;

  // Gives the bytes to `buffer`, and returns the buffers that held any of them.
  Buffers Take(int buffer, int64_t begin, int64_t end) {
    holders_.try_emplace(end, std::prev(holders_.upper_bound(end))->second);
    Buffers former;
    for (auto range = std::prev(holders_.upper_bound(begin)); range->first < end; ++range) {
      if (range->second != kNone) former.push_back(range->second);
    }
    holders_.erase(holders_.lower_bound(begin), holders_.find(end));
    holders_[begin] = buffer;
    return former;
  }

 private:
  // Each buffer holds the bytes up to the next key.
  std::map<int64_t, int> holders_ = {{0, kNone}};
};

class DependencyFinder {
 public:
  explicit DependencyFinder(const Plan& plan)
      : plan_(plan),
        uses_(plan.buffers.size()),
        arenas_(plan.topology.size()),
        awaited_(plan.topology.queues(), std::vector<int>(plan.topology.queues(), kNone)) {}

  // Returns the dependencies, in the order of their waiters.
  std::vector<Dependency> Find() && {
    for (now_ = 0; now_ < Count(plan_.instructions); ++now_) {
      const Instruction& instruction = plan_.instructions[now_];
      if (!SameCall(now_ - 1, now_)) found_before_call_ = found_.size();
      for (const Operand& input : instruction.inputs) Touch(input, /*writes=*/false);
      for (const Operand& output : instruction.outputs) Touch(output, /*writes=*/true);
    }
    return std::move(found_);
  }

 private:
  struct Access {
    int instruction;
    int region;    // It indexes `regions_`, or is kNone for the whole buffer.
    int previous;  // It is the queue's previous access of this kind to this buffer.
  };

  // Holds the latest accesses of one queue to a buffer.
  struct LastAccesses {
    int queue;
    int read = kNone;
    int write = kNone;
  };

  struct Uses {
    absl::InlinedVector<LastAccesses, 2> by_queue;  // They are sorted by queue.
    Occupancy::Buffers predecessors;  // This buffer reuses the bytes of these dead buffers.
  };

  void Touch(const Operand& operand, bool writes) {
    const Buffer& buffer = plan_.buffers[operand.buffer];
    if (buffer.given || operand.layout.size() == 0) return;
    Uses& uses = uses_[operand.buffer];
    int region = kNone;
    if (std::optional<Box> box = RegionOf(operand.layout, buffer.shape)) {
      region = Count(regions_);
      regions_.push_back(*std::move(box));
    }
    if (writes) {
      if (uses.by_queue.empty() && buffer.in_arena()) {
        uses.predecessors = arenas_[buffer.comp_node].Take(operand.buffer, buffer.offset,
                                                           buffer.offset + buffer.bytes);
      }
      for (const int dead : uses.predecessors) {
        Follow(uses_[dead], &LastAccesses::read, kNone);
        Follow(uses_[dead], &LastAccesses::write, kNone);
      }
      Follow(uses, &LastAccesses::read, region);
    }
    Follow(uses, &LastAccesses::write, region);

    const int queue = plan_.instructions[now_].queue;
    auto* latest = std::ranges::lower_bound(uses.by_queue, queue, {}, &LastAccesses::queue);
    if (latest == uses.by_queue.end() || latest->queue != queue) {
      latest = uses.by_queue.insert(latest, {queue});
    }
    const int previous = std::exchange(writes ? latest->write : latest->read, Count(accesses_));
    accesses_.push_back({now_, region, previous});
  }

  // Waits for the last access of that kind, by each other queue, that overlaps the region.
  void Follow(const Uses& uses, int LastAccesses::* kind, int region) {
    const int own = plan_.instructions[now_].queue;
    for (const LastAccesses& latest : uses.by_queue) {
      if (latest.queue == own) continue;
      int& awaited = awaited_[own][latest.queue];
      for (int at = latest.*kind; at != kNone && accesses_[at].instruction > awaited;
           at = accesses_[at].previous) {
        const int other = accesses_[at].region;
        if (region == kNone || other == kNone || Overlap(regions_[other], regions_[region])) {
          Add({now_, awaited = LastOfCall(accesses_[at].instruction)});
        }
      }
    }
  }

  // A transport carries a queue's part of an exchange in one call, which starts and ends as a
  // whole. So the call needs one wait for each other queue and one record, however many peers it
  // has.
  bool SameCall(int earlier, int later) const {
    const std::span all = plan_.instructions;
    return earlier >= 0 && later < Count(all) && all[earlier].route == Route::kTransport &&
           all[later].route == Route::kTransport && all[earlier].exchange == all[later].exchange;
  }

  int LastOfCall(int instruction) const {
    int last = instruction;
    for (int next = instruction + 1; SameCall(instruction, next); ++next) {
      if (QueueOf(next) == QueueOf(instruction)) last = next;
    }
    return last;
  }

  void Add(const Dependency& dependency) {
    if (plan_.instructions[now_].route != Route::kTransport) return found_.push_back(dependency);
    for (Dependency& weaker : std::span(found_).subspan(found_before_call_)) {
      if (QueueOf(weaker.waiter) == QueueOf(dependency.waiter) &&
          QueueOf(weaker.awaited) == QueueOf(dependency.awaited)) {
        weaker.awaited = dependency.awaited;
        return;
      }
    }
    found_.push_back(dependency);
  }

  int QueueOf(int instruction) const { return plan_.instructions[instruction].queue; }

  const Plan& plan_;
  int now_ = 0;
  std::vector<Uses> uses_;  // Indexed by buffer.
  std::vector<Access> accesses_;
  std::vector<Box> regions_;
  std::vector<Occupancy> arenas_;
  // [a][b] is the latest instruction of queue b that queue a has waited for.
  std::vector<std::vector<int>> awaited_;
  std::vector<Dependency> found_;
  size_t found_before_call_ = 0;
};

}  // namespace

Plan Synchronise(Plan plan) {
  if (plan.topology.size() == 1) return plan;
  const std::vector<Dependency> dependencies = DependencyFinder(plan).Find();
  std::vector<bool> awaited(plan.instructions.size());
  for (const Dependency& dependency : dependencies) awaited[dependency.awaited] = true;

  std::vector<Instruction> work = std::exchange(plan.instructions, {});
  plan.instructions.reserve(work.size() + 2 * dependencies.size());
  std::vector<int> records(plan.topology.queues());
  std::vector<int> count_after(work.size());
  auto next = dependencies.begin();
  // An instruction keeps its queue and comp node when its operands are moved out.
  const auto beside = [&](int index, Instruction::Kind kind) -> Instruction& {
    plan.instructions.push_back(
        {.kind = kind, .comp_node = work[index].comp_node, .queue = work[index].queue});
    return plan.instructions.back();
  };
  for (int begin = 0, end = 0; begin < Count(work); begin = end) {
    end = begin + BatchSize(std::span(work).subspan(begin));
    for (; next != dependencies.end() && next->waiter < end; ++next) {
      Instruction& wait = beside(next->waiter, Instruction::Kind::kWait);
      wait.peer = work[next->awaited].queue;
      wait.count = count_after[next->awaited];
    }
    std::move(work.begin() + begin, work.begin() + end, std::back_inserter(plan.instructions));
    for (int index = begin; index < end; ++index) {
      if (!awaited[index]) continue;
      count_after[index] = ++records[work[index].queue];
      beside(index, Instruction::Kind::kRecord).count = count_after[index];
    }
  }
  return plan;
}

}  // namespace plait::internal
