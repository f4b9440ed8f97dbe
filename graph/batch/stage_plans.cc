#include "plait/graph/batch/stage_plans.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// A GPU's kernels rely on aligned slots, and a request's slot may start at any row.
ValuePiece JoinedPiece(Device device, Layout layout) {
  const int64_t size = SizeOf(layout.dtype);
  const int64_t width = layout.shape.back() * size;
  const int64_t pitch = device.is_gpu() ? RoundUp(width, device.alignment()) : width;
  int64_t rows = 1;
  for (int axis = layout.rank() - 2; axis >= 0; --axis) {
    if (pitch > width) layout.strides[axis] = rows * pitch / size;
    rows *= layout.shape[axis];
  }
  return {ValuePiece::Place::kJoined, kNone, std::move(layout), {}, rows, rows * pitch};
}

ValuePiece PieceOf(const Target& target, const StageValue& value, int position) {
  using enum ValuePiece::Place;
  using Role = StageValue::Role;
  const Distribution& placed = value.distribution;
  if (!placed.Includes(position)) return {};
  const Device device = target.topology.devices[position];
  const Box box = placed.BoxAt(target.mesh, position);
  const Layout layout = Layout::Dense(placed.StorageOf(value.dtype), box.shape);
  if (value.role == Role::kJoined) return JoinedPiece(device, layout);
  if (value.role == Role::kState) return {kInState, value.index, layout};
  ValuePiece piece{kOwn, value.index, layout};
  piece.bytes = RoundUp(layout.bytes(), device.alignment());
  const bool fed = value.role == Role::kInput;
  const bool replica = !placed.device && target.mesh.RankIn(~placed.sharded(), position) > 0;
  if (value.role == Role::kOwn || piece.bytes == 0 || (replica && !fed)) return piece;
  piece.in_whole = Layout::Dense(value.dtype, value.shape).Slice(box);
  if (device.is_gpu() || !piece.in_whole.IsDense()) {
    piece.place = fed ? kFed : kFetched;
  } else {
    piece.place = fed ? kInInput : kInOutput;
    piece.bytes = 0;
  }
  return piece;
}

IoLayouts LayoutsOf(const Stage& stage, std::span<const ValuePiece> pieces, size_t positions) {
  const auto layout_of = [&](int value) {
    IoLayout layout{.kind = IoLayout::Kind::kPieces};
    for (const ValuePiece& piece : pieces.subspan(value * positions, positions)) {
      layout.views.push_back(piece.layout);
    }
    return layout;
  };
  IoLayouts::ByName inputs, outputs;
  for (int i = 0; const VarId input : stage.program.inputs.vars) {
    inputs[stage.program.vars[input].name] = layout_of(stage.inputs[i++]);
  }
  for (int i = 0; const Program::Output& output : stage.program.outputs) {
    outputs[output.name] = layout_of(stage.outputs[i++]);
  }
  return {std::move(inputs), std::move(outputs)};
}

void ListPorts(const Port& port, int index, std::vector<StagePlans::Step::Port>& list) {
  for (int position = 0; position < Count(port.slots); ++position) {
    if (port.slots[position] != kNone) list.push_back({port.slots[position], index, position});
  }
}

}  // namespace

StagePlans::StagePlans(const Target& target, std::span<const StageValue> values)
    : arena_bytes(target.mesh.size()) {
  for (const StageValue& value : values) {
    for (int position = 0; position < target.mesh.size(); ++position) {
      pieces.push_back(PieceOf(target, value, position));
    }
  }
  constexpr int64_t kBytesPerPiece = 256;
  plan_bytes = Count(pieces) * kBytesPerPiece;
}

absl::Status StagePlans::Add(Engine& engine, const Stage& stage, const Program& program,
                             bool spend_memory) {
  const Target& target = engine.target();
  const int positions = target.mesh.size();
  Optimisations optimisations = target.optimisations;
  optimisations.spend_memory = spend_memory;
  ABSL_ASSIGN_OR_RETURN(Scheduled scheduled,
                        Schedule(program, target.mesh, target.topology, target.threads,
                                 LayoutsOf(stage, pieces, positions), optimisations));
  // All plans share the packed copies by the numbers that the weights have in the whole program.
  for (Buffer& buffer : scheduled.plan.buffers) {
    if (buffer.weight == kNone) continue;
    buffer.weight = stage.params[buffer.weight / positions] * positions + buffer.weight % positions;
  }
  const ParamStore::Snapshot snapshot(engine.params());
  ParamStore::Params params;
  for (const int param : stage.params) params.push_back(snapshot.params()[param]);
  ABSL_RETURN_IF_ERROR(engine.prepacked().Supply(scheduled, params, engine.threads()));

  for (int i = 0; i < positions; ++i) {
    const int64_t alignment = target.topology.devices[i].alignment();
    arena_bytes[i] = std::max(arena_bytes[i], RoundUp(scheduled.plan.arena_bytes[i], alignment));
  }
  plan_bytes += BytesOf(scheduled.plan);
  const Ports& ports = scheduled.ports;
  const auto weights = AddressesOfWeights(scheduled, params);
  Step step{.prepacked = ports.prepacked};
  ABSL_ASSIGN_OR_RETURN(step.executable,
                        Executable::Create(std::move(scheduled.plan), engine.comp_nodes()));
  step.slots = step.executable->slots();
  for (const auto& [slot, address] : weights) step.slots[slot] = address;
  for (const Program::Update& update : program.updates) {
    ListPorts(ports.params[update.param], stage.params[update.param], step.updated_params);
  }
  for (const auto& [group, values] : {std::pair{&ports.inputs, &stage.inputs},
                                      {&ports.states, &stage.states},
                                      {&ports.outputs, &stage.outputs}}) {
    for (int i = 0; const Port& port : *group) ListPorts(port, (*values)[i++], step.values);
  }
  steps.push_back(std::move(step));
  return absl::OkStatus();
}

SharedPlans::SharedPlans(const Target& target, std::span<const StageValue> joined)
    : StagePlans(target, joined), offsets(pieces.size()), value_bytes(target.mesh.size()) {
  struct Block {
    int64_t offset;
    int64_t bytes;
    int last;
  };
  std::vector<int> order(joined.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int i) { return joined[i].first; });
  for (int position = 0; int64_t& end : value_bytes) {
    std::vector<Block> blocks;
    for (const int i : order) {
      const int piece = i * target.mesh.size() + position;
      const int64_t bytes = RoundUp(pieces[piece].bytes, kAlignment);
      auto block = std::ranges::find_if(blocks, [&](const Block& one) {
        return one.bytes == bytes && one.last < joined[i].first;
      });
      if (block == blocks.end()) {
        block = blocks.insert(block, {std::exchange(end, end + bytes), bytes});
      }
      block->last = joined[i].last;
      offsets[piece] = block->offset;
    }
    ++position;
  }
}

}  // namespace plait::internal
