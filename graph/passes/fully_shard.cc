// Full sharding keeps each param in pieces, and whole only while a block of nodes reads it.
#include "plait/graph/passes/fully_shard.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/ir/dims.h"
#include "plait/graph/passes/passes.h"

namespace plait::internal {
namespace {

constexpr char kMeshAxis[] = "dp";

double BytesOf(DType dtype, const Shape& shape) {
  return static_cast<double>(ElementCount(shape)) * static_cast<double>(SizeOf(dtype));
}

// Returns the first axis that nothing splits yet and that divides nearly evenly, or else the one
// that divides best. Pieces of the first axis are dense, so their gather needs no second copy. A
// table prefers its last axis, since each piece then serves all the ids.
std::optional<int> AxisToSplit(const Declaration& param, const Shape& shape, int64_t pieces,
                               bool is_table) {
  if (param.placement.device || param.placement.axes.contains(kMeshAxis)) return std::nullopt;
  std::vector<int> axes = Consecutive(Count(shape));
  for (const auto& [mesh_axis, how] : param.placement.axes) {
    const auto* shard = std::get_if<Shard>(&how);
    if (shard != nullptr) std::erase(axes, ResolveAxis(shard->axis, Count(shape)).value_or(kNone));
  }
  std::erase_if(axes, [&](int axis) { return shape[axis] < 2; });
  if (axes.empty()) return std::nullopt;
  if (is_table) std::ranges::reverse(axes);
  return std::ranges::min(axes, {}, [&](int axis) {
    const auto padded = static_cast<double>(RoundUp(shape[axis], pieces));
    return std::max(padded / static_cast<double>(shape[axis]), 1.0625);
  });
}

// Gives each block of readers its own copies of the params that it reads whole. A *copy* is a
// gathered param, or what a transpose, a cast or the like makes of such copies alone.
class Prefetcher {
 public:
  explicit Prefetcher(Program& program)
      : program_(program),
        nodes_(std::exchange(program.nodes, {})),
        producers_(program.vars.size(), kNone),
        gathers_(program.vars.size()) {}

  void Run(const std::vector<int>& reads) {
    for (int index = 0; index < Count(nodes_); ++index) Classify(index);
    std::vector<Block> blocks = FindBlocks(reads);
    auto next = blocks.begin();
    Block* block = nullptr;
    for (int index = 0; index < Count(nodes_); ++index) {
      Node node = nodes_[index];
      if (next != blocks.end() && next->first == index) {
        Gather(*(block = &*next++));
        if (next != blocks.end() && !next->starts_stage) Gather(*next);
      }
      if (node.IsComputed(reads) && !IsCopy(node.outputs[0])) ReadCopies(node, block);
      program_.nodes.push_back(std::move(node));
    }
    const std::vector<int> left = CountReadsWithLosses(program_);
    std::erase_if(program_.nodes, [&](const Node& node) {
      return IsCopy(node.outputs[0]) && !node.IsComputed(left);
    });
  }

 private:
  struct Block {
    int first;  // This is the index of its first reader.
    int loop;
    bool starts_stage;  // No block comes before it in its loop, or since the last loop.
    std::set<VarId> gathers;
    std::map<VarId, VarId> copies;
  };

  bool IsCopy(VarId var) const { return var < Count(gathers_) && !gathers_[var].empty(); }
  int64_t ElementsOf(VarId var) const { return ElementCount(program_.vars[var].shape); }

  double BytesOf(const std::set<VarId>& vars) const {
    double bytes = 0;
    for (const VarId var : vars) {
      bytes += internal::BytesOf(program_.vars[var].dtype, program_.vars[var].shape);
    }
    return bytes;
  }

  // Returns the gathers that the node's inputs come from.
  std::set<VarId> GathersFor(const Node& node) const {
    std::set<VarId> all;
    for (int i = 0; const VarId input : node.inputs) {
      if (node.op->info().Reads(i++)) all.insert(gathers_[input].begin(), gathers_[input].end());
    }
    return all;
  }

  // A node that reduces a copy is a reader, since its result is cheaper to keep than the copy.
  void Classify(int index) {
    const Node& node = nodes_[index];
    const VarId result = node.outputs[0];
    producers_[result] = index;
    if (IsReshard(node) && program_.fully_sharded.contains(node.inputs[0])) {
      gathers_[result] = {result};
      return;
    }
    const auto is_constant = [&](VarId var) {
      const int producer = producers_[var];
      return producer == kNone ? program_.params.Has(var)
                               : nodes_[producer].op->info().kind == Kind::kLiteral;
    };
    const bool is_slice = node.op->info().kind == Kind::kSlice;
    const auto fits = [&](VarId var) {
      return IsCopy(var) ? is_slice || ElementsOf(var) <= ElementsOf(result)
                         : ElementsOf(var) == 1 && is_constant(var);
    };
    if (node.outputs.size() == 1 && std::ranges::all_of(node.inputs, fits)) {
      gathers_[result] = GathersFor(node);
    }
  }

  // Two blocks are whole at a time, and together they are about half of a position's shards. A
  // small param starts no block, because a gather would then part a product from its bias.
  std::vector<Block> FindBlocks(const std::vector<int>& reads) const {
    double enough = 0;
    for (const auto& [param, placement] : program_.fully_sharded) {
      const VarNode& var = program_.vars[param];
      Shape piece;
      for (const Split& split : var.distribution.splits) piece.push_back(split.SizeOf(0));
      enough += internal::BytesOf(var.dtype, piece) / 4;
    }
    std::vector<Block> blocks;
    bool starts_stage = true;
    for (int index = 0, loop = 0; index < Count(nodes_); ++index) {
      const Node& node = nodes_[index];
      starts_stage |= std::exchange(loop, node.loop) != node.loop;
      if (!node.IsComputed(reads) || IsCopy(node.outputs[0])) continue;
      std::set<VarId> gathers = GathersFor(node);
      if (gathers.empty()) continue;
      const auto is_new = [&](VarId var) {
        return !blocks.back().gathers.contains(var) && 16 * BytesOf({var}) >= enough;
      };
      if (starts_stage ||
          (BytesOf(blocks.back().gathers) >= enough && std::ranges::any_of(gathers, is_new))) {
        blocks.push_back({index, loop, std::exchange(starts_stage, false)});
      }
      blocks.back().gathers.merge(gathers);
    }
    return blocks;
  }

  void Gather(Block& block) {
    for (const VarId var : block.gathers) CopyFor(block, var);
  }

  void ReadCopies(Node& node, Block* block) {
    for (int i = 0; VarId& input : node.inputs) {
      if (node.op->info().Reads(i++) && IsCopy(input)) input = CopyFor(*block, input);
    }
  }

  // Repeats the nodes that lead from the shards to `wanted`, unless the block has them already.
  VarId CopyFor(Block& block, VarId wanted) {
    std::set<int> repeated;
    for (std::vector<VarId> pending = {wanted}; !pending.empty();) {
      const VarId var = pending.back();
      pending.pop_back();
      if (!IsCopy(var) || !block.copies.try_emplace(var, Count(program_.vars)).second) continue;
      program_.vars.push_back(program_.vars[var]);
      const Node& producer = nodes_[*repeated.insert(producers_[var]).first];
      pending.insert(pending.end(), producer.inputs.begin(), producer.inputs.end());
    }
    for (const int index : repeated) {
      Node& again = program_.nodes.emplace_back(nodes_[index]);
      const bool gathers = gathers_[again.outputs[0]].contains(again.outputs[0]);
      again.purpose = std::make_shared<const std::string>(
          gathers ? "gathering " + program_.NameOf(again.inputs[0]) : program_.Label(again));
      again.loop = block.loop;
      for (std::vector<VarId>* vars : {&again.inputs, &again.outputs}) {
        for (VarId& var : *vars) var = IsCopy(var) ? block.copies.at(var) : var;
      }
    }
    return block.copies.at(wanted);
  }

  Program& program_;
  const std::vector<Node> nodes_;
  std::vector<int> producers_;            // These two are indexed by var.
  std::vector<std::set<VarId>> gathers_;  // A copy comes from these gathered params.
};

}  // namespace

absl::StatusOr<Program> FullyShard(Program program) {
  const auto axis = std::ranges::find(program.mesh, kMeshAxis, &MeshAxis::name);
  if (axis == program.mesh.end()) {
    return BadInput("full sharding splits the params over the mesh axis \"", kMeshAxis,
                    "\", which the mesh lacks");
  }
  if (program.params.vars.empty()) {
    return BadInput("full sharding splits the params, but the graph has none");
  }
  if (axis->size == 1) return program;
  std::set<VarId> tables;
  for (const Node& node : program.nodes) {
    if (node.op->info().kind == Kind::kGather) tables.insert(node.inputs[0]);
  }
  double total = 0;
  for (const Declaration& param : program.params.declared) {
    total += BytesOf(param.dtype, *ShapeOf(param.shape, {}));
  }
  // Each gather has a latency. All the params that stay whole add at most a sixteenth to a shard.
  const double tiny = total / Count(program.params.vars) / static_cast<double>(16 * axis->size);
  for (int i = 0; Declaration& param : program.params.declared) {
    const VarId var = program.params.vars[i++];
    const Shape shape = *ShapeOf(param.shape, {});
    const std::optional<int> along = AxisToSplit(param, shape, axis->size, tables.contains(var));
    if (!along || BytesOf(param.dtype, shape) <= tiny) continue;
    program.fully_sharded[var] = param.placement;
    param.placement.axes[kMeshAxis] = Shard{*along};
  }
  return program;
}

std::vector<bool> ScatteringNodes(const Program& program) {
  std::vector<bool> scatters(program.nodes.size());
  if (program.fully_sharded.empty()) return scatters;
  const std::vector<int> reads = program.CountReads(program.Results());
  std::vector<bool> is_term(program.vars.size());
  for (int index = Count(program.nodes) - 1; index >= 0; --index) {
    const Node& node = program.nodes[index];
    const VarId result = node.outputs[0];
    const bool adds = AsGradientSum(node) != nullptr;
    const auto terms = std::span(node.inputs).subspan(adds ? 1 : 0);
    const auto size = [&](VarId var) { return ElementCount(program.vars[var].shape); };
    scatters[index] = is_term[result] && reads[result] == 1 && node.outputs.size() == 1 &&
                      (adds || (terms.size() == 1 && size(terms[0]) == size(result)));
    if (!scatters[index] && !(adds && program.fully_sharded.contains(node.inputs[0]))) continue;
    for (const VarId term : terms) is_term[term] = true;
  }
  return scatters;
}

Program ScatterEarly(Program program) {
  if (program.fully_sharded.empty()) return program;
  const std::vector<bool> scatters = ScatteringNodes(program);
  // A node goes behind the one whose index its results have here.
  std::vector<int> places(program.vars.size(), kNone);
  for (int index = 0; index < Count(program.nodes); ++index) {
    const Node& node = program.nodes[index];
    int place = scatters[index] ? kNone : index;
    for (const VarId input : node.inputs) place = std::max(place, places[input]);
    for (const VarId output : node.outputs) places[output] = place;
  }
  std::ranges::stable_sort(program.nodes, {}, [&](auto& node) { return places[node.outputs[0]]; });
  return program;
}

Program GatherAhead(Program program) {
  if (program.fully_sharded.empty()) return program;
  const std::vector<int> reads = CountReadsWithLosses(program);
  Prefetcher(program).Run(reads);
  return program;
}

}  // namespace plait::internal
