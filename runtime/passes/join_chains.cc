// Joins chains of CPU kernels that can be cut into the same tiles.
#include <algorithm>
#include <numeric>
#include <optional>
#include <utility>

#include "plait/runtime/cpu/chain.h"
#include "plait/runtime/passes/passes.h"

namespace plait::internal {
namespace {

using cpu::ChainKernel;

std::optional<Tiling> TilingOf(const Plan& plan, const Instruction& instruction,
                               Signature& signature) {
  // Fewer elements than this stay in the L1 cache without chaining.
  constexpr int64_t kFewestElements = 2048;
  if (instruction.kind != Instruction::Kind::kLaunch ||
      plan.topology.OnGpu(instruction.comp_node) ||
      Count(instruction.inputs) >= ChainKernel::kMaxOperands) {
    return std::nullopt;
  }
  const Operand& output = instruction.outputs[0];
  const auto updated = [&](const Operand& input) { return input.buffer == output.buffer; };
  if (output.layout.size() < kFewestElements || !output.layout.IsDense() ||
      output.layout.bytes() != plan.buffers[output.buffer].bytes ||
      std::ranges::any_of(instruction.inputs, updated)) {
    return std::nullopt;
  }
  signature = plan.SignatureOf(instruction);
  return instruction.kernel.TilingFor(signature);
}

// Builds a chain of kernels, one stage at a time.
class Chain {
 public:
  explicit Chain(Plan& plan) : plan_(plan) {}

  int length() const { return Count(stages_); }

  // Adds the instruction as the next stage if it can, and returns whether it did.
  bool Take(int index) {
    const Instruction& instruction = plan_.instructions[index];
    ChainKernel::Stage stage{instruction.kernel};
    std::optional<Tiling> tiling = TilingOf(plan_, instruction, stage.signature);
    if (!tiling || length() == ChainKernel::kMaxStages) return false;
    stage.tiling = *std::move(tiling);
    Shape units = stage.tiling.units;
    if (length() > 0 && !(Follows(instruction, stage, units) && Allows(stage, units))) return false;
    units_ = std::move(units);
    stages_.push_back(std::move(stage));
    members_.push_back(index);
    return true;
  }

  // Returns whether the instruction is independent of the chain, and so may run before it.
  bool Ignores(const Instruction& instruction) const {
    const auto made = [&](const Operand& x) { return MakerOf(x) != kNone; };
    return std::ranges::none_of(instruction.inputs, made) && !Clobbers(instruction);
  }

  // Puts the chain in the place of its last member, and marks the others as gone.
  void Commit(const std::vector<int>& uses, std::vector<bool>& gone) && {
    Instruction& last = plan_.instructions[members_.back()];
    Instruction joined{last.kind, last.comp_node, last.queue, last.label};
    for (int i = 0; i < length(); ++i) {
      const Instruction& member = plan_.instructions[members_[i]];
      std::vector<ChainKernel::Place>& places = stages_[i].places;
      for (const Operand& input : member.inputs) {
        if (const int maker = MakerOf(input); maker != kNone) {
          places.push_back(stages_[maker].places.back());
        } else {
          places.push_back({ChainKernel::Place::kInput, Count(joined.inputs)});
          joined.inputs.push_back(input);
        }
      }
      const Operand& output = member.outputs[0];
      if (plan_.buffers[output.buffer].in_arena() && uses[output.buffer] == 1 + ReadsOf(output)) {
        places.push_back({ChainKernel::Place::kScratch, i});
      } else {
        places.push_back({ChainKernel::Place::kOutput, Count(joined.outputs)});
        joined.outputs.push_back(output);
      }
      gone[members_[i]] = &member != &last;
    }
    joined.kernel = ChainKernel(std::move(stages_), units_, plan_.team);
    last = std::move(joined);
  }

 private:
  int MakerOf(const Operand& operand) const {
    for (int i = 0; i < length(); ++i) {
      if (plan_.instructions[members_[i]].outputs[0].buffer == operand.buffer) return i;
    }
    return kNone;
  }

  int64_t ReadsOf(const Operand& operand) const {
    int64_t reads = 0;
    for (const int member : members_) {
      reads +=
          std::ranges::count(plan_.instructions[member].inputs, operand.buffer, &Operand::buffer);
    }
    return reads;
  }

  bool Clobbers(const Instruction& instruction) const {
    return std::ranges::any_of(instruction.outputs, [&](const Operand& output) {
      return MakerOf(output) != kNone || ReadsOf(output) > 0;
    });
  }

  static bool Reshape(ChainKernel::Stage& stage, const Shape& shape) {
    if (!stage.tiling.reshapes || stage.signature.outputs[0].size() != ElementCount(shape)) {
      return false;
    }
    for (auto* layouts : {&stage.signature.inputs, &stage.signature.outputs}) {
      for (Layout& layout : *layouts) {
        const std::optional<Layout> reshaped = layout.Reshape(shape);
        if (!reshaped) return false;
        layout = *reshaped;
      }
    }
    stage.tiling = stage.kernel.TilingFor(stage.signature).value_or(Tiling());
    return true;
  }

  // Returns whether the stage reads the chain's results, in the layout that they were written in.
  // `units` gets the cuts that the longer chain would allow.
  bool Follows(const Instruction& instruction, ChainKernel::Stage& stage, Shape& units) const {
    bool reads = false;
    units = units_;
    for (int k = 0; k < Count(instruction.inputs); ++k) {
      const int maker = MakerOf(instruction.inputs[k]);
      if (maker == kNone) continue;
      const Shape& made = stages_[maker].signature.outputs[0].shape;
      const Layout& read = stage.signature.inputs[k];
      if (read.shape != made && (reads || !Reshape(stage, made))) return false;
      if (!read.IsDense() || Count(stage.tiling.units) != Count(units)) return false;
      for (int axis = 0; axis < Count(units); ++axis) {
        if (stage.tiling.inputs[k][axis] != axis) units[axis] = 0;
      }
      reads = true;
    }
    if (!reads) return false;
    std::ranges::transform(units, stage.tiling.units, units.begin(), std::lcm<int64_t, int64_t>);
    return !Clobbers(instruction);
  }

  // Returns whether these cuts leave good tiles, and enough for the team unless the work is small.
  bool Allows(const ChainKernel::Stage& stage, const Shape& units) const {
    const auto hampered = [&](const ChainKernel::Stage& s) {
      const Layout& output = s.signature.outputs[0];
      int64_t tiles = 1;
      for (int axis = 0; axis < Count(units); ++axis) {
        if (units[axis] > 0) tiles *= CeilDiv(output.shape[axis], units[axis]);
      }
      return (s.tiling.needs_columns && units.back() == 0) ||
             tiles < std::min<int64_t>(plan_.team, output.size() * s.tiling.work / GrainFor(1));
    };
    return !hampered(stage) && std::ranges::none_of(stages_, hampered);
  }

  Plan& plan_;
  std::vector<int> members_;
  std::vector<ChainKernel::Stage> stages_;
  Shape units_;
};

// Returns, for each instruction, the next one of its comp node, or kNone if an exchange comes
// first. Only exchanges access other comp nodes' memory.
std::vector<int> Successors(const Plan& plan) {
  std::vector<int> successors(plan.instructions.size(), kNone);
  std::vector<int> latest(plan.topology.size(), kNone);
  int exchange_at = kNone;
  for (int index = 0; index < Count(plan.instructions); ++index) {
    const Instruction& instruction = plan.instructions[index];
    if (instruction.exchange != kNone) exchange_at = index;
    const int before = std::exchange(latest[instruction.comp_node], index);
    if (before > exchange_at) successors[before] = index;
  }
  return successors;
}

}  // namespace

Plan JoinChains(Plan plan) {
  // A chain may skip, say, the copy and packing of a product's other input.
  constexpr int kMostPassed = 2;
  std::vector<int> uses(plan.buffers.size());
  for (const Instruction& instruction : plan.instructions) {
    for (const Operand& input : instruction.inputs) ++uses[input.buffer];
    for (const Operand& output : instruction.outputs) ++uses[output.buffer];
  }
  const std::vector<int> successors = Successors(plan);
  std::vector<bool> gone(plan.instructions.size());
  std::vector<int> joined_until(plan.topology.size(), kNone);
  for (int first = 0; first < Count(plan.instructions); ++first) {
    int& end = joined_until[plan.instructions[first].comp_node];
    Chain chain(plan);
    if (first <= end || !chain.Take(first)) continue;
    for (int next = successors[first], passed = 0; next != kNone; next = successors[next]) {
      if (chain.Take(next)) {
        end = next;
        passed = 0;
      } else if (++passed > kMostPassed || !chain.Ignores(plan.instructions[next])) {
        break;
      }
    }
    if (chain.length() > 1) std::move(chain).Commit(uses, gone);
  }
  std::erase_if(plan.instructions, [&](const Instruction& instruction) {
    return gone[&instruction - plan.instructions.data()];
  });
  return plan;
}

}  // namespace plait::internal
