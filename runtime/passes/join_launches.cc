// Joins pairs of launches. This pass decides which may be joined, and their kernels say which can.
#include "plait/runtime/passes/join_launches.h"

#include <algorithm>
#include <functional>
#include <set>
#include <utility>

#include <absl/strings/str_cat.h>

#include "plait/runtime/passes/passes.h"

namespace plait::internal {
namespace {

// Moves each producer down the plan to its consumer, and joins the two.
class LaunchJoiner {
 public:
  explicit LaunchJoiner(Plan& plan)
      : plan_(plan),
        buffers_(plan.buffers.size()),
        gone_(plan.instructions.size()),
        ordinals_(plan.instructions.size()) {
    for (const Instruction& instruction : plan.instructions) Tally(instruction, 1);
  }

  void Run() {
    std::vector<int> next_ordinal(plan_.topology.size());
    for (int index = 0; Instruction& instruction : plan_.instructions) {
      ordinals_[index] = next_ordinal[instruction.comp_node]++;
      if (instruction.exchange != kNone) {
        last_exchange_ = index;
      } else {
        while (AbsorbOne(index)) continue;
      }
      for (const Operand& input : instruction.inputs) buffers_[input.buffer].last_read = index;
      for (const Operand& output : instruction.outputs) buffers_[output.buffer].last_write = index;
      ++index;
    }
    std::erase_if(plan_.instructions, [&](const Instruction& instruction) {
      return gone_[&instruction - plan_.instructions.data()];
    });
  }

 private:
  struct Uses {
    int reads = 0;  // These two count over the whole plan.
    int writes = 0;
    int last_read = kNone;  // These two are among the instructions before the consumer.
    int last_write = kNone;
  };

  void Tally(const Instruction& instruction, int change) {
    for (const Operand& input : instruction.inputs) buffers_[input.buffer].reads += change;
    for (const Operand& output : instruction.outputs) buffers_[output.buffer].writes += change;
  }

  bool MayMove(int from, int to) const {
    // Moving a producer makes its inputs live longer, so the distance is limited.
    constexpr int kFurthest = 48;
    const Instruction& producer = plan_.instructions[from];
    const Instruction& consumer = plan_.instructions[to];
    const auto unchanged = [&](const Operand& input) {
      return buffers_[input.buffer].last_write < from &&
             std::ranges::count(consumer.outputs, input.buffer, &Operand::buffer) == 0;
    };
    const auto untouched = [&](const Operand& output) {
      return buffers_[output.buffer].writes == 1 && buffers_[output.buffer].last_read < from;
    };
    return from > last_exchange_ && ordinals_[to] - ordinals_[from] <= kFurthest &&
           producer.kind == Instruction::Kind::kLaunch && producer.queue == consumer.queue &&
           std::ranges::all_of(producer.inputs, unchanged) &&
           std::ranges::all_of(producer.outputs, untouched);
  }

  bool AbsorbOne(int index) {
    Instruction& consumer = plan_.instructions[index];
    std::set<int, std::greater<>> producers;
    for (const Operand& input : consumer.inputs) {
      producers.insert(buffers_[input.buffer].last_write);
    }
    const auto needed = [&](const Operand& output) {
      return !plan_.buffers[output.buffer].in_arena() ||
             buffers_[output.buffer].reads >
                 std::ranges::count(consumer.inputs, output.buffer, &Operand::buffer);
    };
    const bool on_gpu = plan_.topology.OnGpu(consumer.comp_node);
    for (const int from : producers) {
      if (from == kNone || !MayMove(from, index)) continue;
      const Instruction& producer = plan_.instructions[from];
      for (const Kernel* kernel : {&producer.kernel, &std::as_const(consumer).kernel}) {
        Instruction joined{Instruction::Kind::kLaunch, consumer.comp_node, consumer.queue,
                           consumer.label};
        if (!kernel->Join({producer, consumer, needed, on_gpu}, joined)) continue;
        Tally(producer, -1);
        Tally(consumer, -1);
        Tally(joined, 1);
        gone_[from] = true;
        consumer = std::move(joined);
        return true;
      }
    }
    return false;
  }

  Plan& plan_;
  std::vector<Uses> buffers_;
  std::vector<bool> gone_;     // Indexed by instruction.
  std::vector<int> ordinals_;  // Each instruction has this index among those of its comp node.
  int last_exchange_ = kNone;
};

}  // namespace

int KernelPair::OutputUnder(const Operand& input) const {
  const auto found = std::ranges::find(producer.outputs, input.buffer, &Operand::buffer);
  return found == producer.outputs.end() ? kNone
                                         : static_cast<int>(found - producer.outputs.begin());
}

std::string KernelPair::name() const { return absl::StrCat(producer.name(), "+", consumer.name()); }

bool InSameOrder(const Operand& written, const Operand& read) {
  return written.buffer == read.buffer && written.layout.IsDense() && read.layout.IsDense() &&
         written.layout.offset == read.layout.offset && written.layout.size() == read.layout.size();
}

Plan JoinLaunches(Plan plan) {
  LaunchJoiner(plan).Run();
  return plan;
}

}  // namespace plait::internal
