#include "plait/graph/passes/forecast.h"

#include <algorithm>
#include <utility>

#include "plait/graph/ir/operator.h"

namespace plait::internal {
namespace {

// At worst, each input takes a transfer between every two positions, and one for every output.
bool SurelyFits(const Program& program, const Mesh& mesh) {
  constexpr int64_t kMostPerPair = 8;
  const int64_t positions = mesh.size();
  int64_t pairs = 0;
  for (const Node& node : program.nodes) {
    pairs += Count(node.inputs) * (positions * positions + Count(node.outputs) - 1);
  }
  return pairs * kMostPerPair <= PlanBuilder::kMaxInstructions;
}

// Returns the number of positions whose piece is not empty.
int64_t Holders(const Distribution& sharding, const Mesh& mesh) {
  int64_t count = sharding.device ? 1 : mesh.SizeOf(~sharding.sharded());
  for (const Split& split : sharding.splits) {
    int pieces = 0;
    for (int piece = 0; piece < split.pieces(); ++piece) pieces += split.SizeOf(piece) > 0 ? 1 : 0;
    count *= pieces;
  }
  return count;
}

}  // namespace

PlanBuilder LowerAlone(const Program& program, const Node& node, const Mesh& mesh,
                       std::vector<bool> needed) {
  PlanBuilder plan = PlanBuilder::Counting({std::vector<Device>(mesh.size())});
  std::map<VarId, Pieces> values;
  const auto declare = [&](VarId id) -> Pieces& {
    const VarNode& var = program.vars[id];
    Pieces& value = values[id] = {var.dtype, var.distribution, std::vector<Operand>(mesh.size())};
    if (var.distribution.device && mesh.size() == 1) value.distribution.device = 0;
    return value;
  };
  Lowering lowering{.plan = plan, .mesh = mesh, .needed = std::move(needed)};
  for (const VarId id : node.inputs) {
    Pieces& value = declare(id);
    const Distribution& sharding = value.distribution;
    for (int position = 0; position < mesh.size(); ++position) {
      if (!sharding.Includes(position)) continue;
      value.at[position] =
          plan.New(position, sharding.StorageOf(value.dtype), sharding.BoxAt(mesh, position).shape);
    }
    lowering.inputs.push_back(&value);
  }
  for (const VarId id : node.outputs) lowering.outputs.push_back(&declare(id));
  node.op->Lower(lowering);
  return plan;
}

Forecast::Forecast(const Program& program, const Mesh& mesh) : program_(program), mesh_(mesh) {
  if (!SurelyFits(program, mesh)) reads_ = program.CountReads(program.Results());
}

absl::Status Forecast::Add(std::span<const Node> nodes) {
  if (reads_.empty() || !nodes.back().IsComputed(reads_)) return absl::OkStatus();
  for (const Node& node : nodes) {
    if (node.inputs.empty()) continue;  // A constant needs no instruction.
    const auto [count, is_new] = counts_.try_emplace(KeyOf(node));
    if (is_new) count->second = CountInstructions(node);
    instructions_ += count->second;
  }
  return PlanBuilder::CheckCount(instructions_);
}

std::string Forecast::KeyOf(const Node& node) const {
  std::string key = absl::StrCat(node.op->info().name, FormatAttributes(*node.op));
  for (const auto* vars : {&node.inputs, &node.outputs}) {
    for (const VarId var : *vars) {
      const Distribution& sharding = program_.vars[var].distribution;
      absl::StrAppend(&key, IsRead(var) ? ";" : "!", Holders(sharding, mesh_), " ",
                      sharding.partial);
      for (const Split& split : sharding.splits) absl::StrAppend(&key, " ", split.over);
    }
  }
  return key;
}

int64_t Forecast::CountInstructions(const Node& node) const {
  // If all the vars are pinned, the size of the mesh makes little difference.
  const auto pinned = [&](VarId var) { return program_.vars[var].distribution.device.has_value(); };
  const bool alone =
      std::ranges::all_of(node.inputs, pinned) && std::ranges::all_of(node.outputs, pinned);
  const Mesh mesh = alone ? Mesh() : mesh_;
  // Only concatenations and sums have very many inputs, and take an instruction for each piece.
  constexpr int kMostPieces = 1 << 16;
  if (!alone && std::ssize(node.inputs) * mesh.size() > kMostPieces) {
    int64_t pieces = 0;
    for (const VarId var : node.inputs) pieces += Holders(program_.vars[var].distribution, mesh);
    return pieces;
  }

  std::vector<bool> needed(node.outputs.size());
  for (int i = 0; i < Count(needed); ++i) needed[i] = IsRead(node.outputs[i]);
  return LowerAlone(program_, node, mesh, std::move(needed)).count();
}

}  // namespace plait::internal
