#include "plait/runtime/synchronise.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

namespace plait::internal {
namespace {

// Instruction `waiter` must not start before instruction `awaited` has finished.
struct Dependency {
  int waiter;
  int awaited;
};

// The box of a dense buffer of `shape` that a view is, or else all of the buffer. Collectives read
// and write boxes side by side; any other view is of a buffer that is complete.
Box RegionOf(const Layout& view, const Shape& shape) {
  if (view.strides != Layout::Dense(view.dtype, shape).strides) return Box::Whole(shape);
  Box box{{}, view.shape};
  int64_t rest = view.offset;
  for (int axis = 0; axis < view.rank(); ++axis) {
    box.begin.push_back(rest / view.strides[axis]);
    rest %= view.strides[axis];
    if (box.begin[axis] + box.shape[axis] > shape[axis]) return Box::Whole(shape);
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

class DependencyFinder {
 public:
  explicit DependencyFinder(const Plan& plan)
      : plan_(plan),
        writes_(plan.buffers.size()),
        remote_reads_(plan.buffers.size()),
        unsettled_(plan.comp_nodes),
        awaited_(plan.comp_nodes, std::vector<int>(plan.comp_nodes, kNone)) {}

  // In the order of their waiters.
  std::vector<Dependency> Find() && {
    for (int index = 0; index < Count(plan_.instructions); ++index) {
      const Instruction& instruction = plan_.instructions[index];
      for (const Operand& input : instruction.inputs) Read(index, input);
      for (const Operand& output : instruction.outputs) Write(index, output);
    }
    return std::move(found_);
  }

 private:
  struct Access {
    int instruction;
    Box region;
  };

  int CompNodeOf(int instruction) const { return plan_.instructions[instruction].comp_node; }

  void Read(int index, const Operand& operand) {
    const Buffer& buffer = plan_.buffers[operand.buffer];
    if (buffer.comp_node == CompNodeOf(index) || operand.layout.size() == 0) return;
    Box region = RegionOf(operand.layout, buffer.shape);
    for (const Access& write : std::views::reverse(writes_[operand.buffer])) {
      if (Ordered(index, write.instruction)) break;
      if (Overlap(write.region, region)) Order(index, write.instruction);
    }
    remote_reads_[operand.buffer].push_back({index, std::move(region)});
    if (buffer.in_arena()) unsettled_[buffer.comp_node][buffer.offset] = operand.buffer;
  }

  void Write(int index, const Operand& operand) {
    if (operand.layout.size() == 0) return;
    if (writes_[operand.buffer].empty()) Evict(index, plan_.buffers[operand.buffer]);
    Box region = RegionOf(operand.layout, plan_.buffers[operand.buffer].shape);
    for (const Access& read : std::views::reverse(remote_reads_[operand.buffer])) {
      if (!Ordered(index, read.instruction) && Overlap(read.region, region)) {
        Order(index, read.instruction);
      }
    }
    writes_[operand.buffer].push_back({index, std::move(region)});
  }

  // Waits for the remote readers of the dead buffers whose bytes `tenant` takes over.
  void Evict(int index, const Buffer& tenant) {
    if (!tenant.in_arena()) return;
    std::map<int64_t, int>& unsettled = unsettled_[tenant.comp_node];
    auto after = unsettled.lower_bound(tenant.offset + tenant.bytes);
    while (after != unsettled.begin()) {
      const auto [offset, buffer] = *std::prev(after);
      if (offset + plan_.buffers[buffer].bytes <= tenant.offset) break;
      for (const Access& read : std::views::reverse(remote_reads_[buffer])) {
        if (!Ordered(index, read.instruction)) Order(index, read.instruction);
      }
      after = unsettled.erase(std::prev(after));
    }
  }

  bool Ordered(int waiter, int awaited) const {
    return awaited_[CompNodeOf(waiter)][CompNodeOf(awaited)] >= awaited;
  }

  void Order(int waiter, int awaited) {
    awaited_[CompNodeOf(waiter)][CompNodeOf(awaited)] = awaited;
    found_.push_back({waiter, awaited});
  }

  const Plan& plan_;
  std::vector<std::vector<Access>> writes_;        // By buffer.
  std::vector<std::vector<Access>> remote_reads_;  // By buffer.
  // By arena, then offset: the buffers with remote readers that their owner has not waited for.
  std::vector<std::map<int64_t, int>> unsettled_;
  // [a][b] is the latest instruction of comp node b that comp node a has waited for.
  std::vector<std::vector<int>> awaited_;
  std::vector<Dependency> found_;
};

}  // namespace

Plan Synchronise(Plan plan) {
  const std::vector<Dependency> dependencies = DependencyFinder(plan).Find();
  if (dependencies.empty()) return plan;

  std::vector<bool> awaited(plan.instructions.size());
  for (const Dependency& dependency : dependencies) awaited[dependency.awaited] = true;

  std::vector<Instruction> work = std::exchange(plan.instructions, {});
  std::vector<int> records(plan.comp_nodes);
  std::vector<int> count_after(work.size());
  auto next = dependencies.begin();
  for (int index = 0; index < Count(work); ++index) {
    const int comp_node = work[index].comp_node;
    for (; next != dependencies.end() && next->waiter == index; ++next) {
      plan.instructions.push_back({.kind = Instruction::Kind::kWait,
                                   .comp_node = comp_node,
                                   .peer = work[next->awaited].comp_node,
                                   .count = count_after[next->awaited]});
    }
    plan.instructions.push_back(std::move(work[index]));
    if (!awaited[index]) continue;
    count_after[index] = ++records[comp_node];
    plan.instructions.push_back(
        {.kind = Instruction::Kind::kRecord, .comp_node = comp_node, .count = count_after[index]});
  }
  return plan;
}

}  // namespace plait::internal
