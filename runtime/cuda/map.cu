// Compiles a formula for the kernel of map.cuh.
#include <algorithm>
#include <bit>
#include <map>
#include <numeric>

#include "plait/runtime/cuda/map.cuh"

namespace plait::internal::cuda {
namespace {

// Gives each value of a formula a slot. A step may take the slot of a value that nothing reads
// later, its own argument included, if their elements have one size: a lane then overwrites only
// what it has read itself.
class MapSlots {
 public:
  MapSlots(const Formula& formula, const std::vector<Layout>& inputs) : inputs_(Count(inputs)) {
    const int steps = Count(formula.steps);
    std::vector<int> last_reader(inputs_ + steps, -1);
    for (int i = 0; i < steps; ++i) {
      for (const Formula::Value& value : formula.steps[i].arguments) last_reader[Number(value)] = i;
    }
    for (const Formula::Value& result : formula.results) last_reader[Number(result)] = steps;

    for (int i = 0; i < inputs_; ++i) {
      const bool uniform = MergeAxes(std::array{inputs[i]})[0].strides == Shape{0};
      slots_.push_back(uniform && last_reader[i] < steps ? Scalar(inputs[i].dtype)
                                                         : Tile(inputs[i].dtype));
    }
    for (int i = 0; i < steps; ++i) {
      for (int value = 0; value < Count(slots_); ++value) {
        if (last_reader[value] == i) free_[slots_[value].pitch].push_back(slots_[value].offset);
      }
      slots_.push_back(Tile(formula.steps[i].dtype));
    }
  }

  // Returns the shared memory that each element of a tile needs.
  int element_bytes() const { return element_bytes_; }
  int WarpBytes(int tile_size) const { return scalar_bytes_ + tile_size * element_bytes_; }

  MapSlot Of(const Formula::Value& value, int tile_size) const {
    MapSlot slot = slots_[Number(value)];
    if (slot.pitch > 0) slot.offset = scalar_bytes_ + slot.offset * tile_size;
    return slot;
  }

 private:
  int Number(const Formula::Value& value) const {
    return value.index + (value.source == Formula::Value::kStep ? inputs_ : 0);
  }

  MapSlot Scalar(DType dtype) {
    constexpr int kQuadBytes = kQuad * sizeof(int64_t);
    return {std::exchange(scalar_bytes_, scalar_bytes_ + kQuadBytes), 0, dtype};
  }

  // Allocates a slot, with the offset that it would have for a tile of one element.
  MapSlot Tile(DType dtype) {
    const auto pitch = static_cast<uint8_t>(SizeOf(dtype));
    std::vector<int>& offsets = free_[pitch];
    if (offsets.empty()) offsets.push_back(std::exchange(element_bytes_, element_bytes_ + pitch));
    const MapSlot slot{offsets.back(), pitch, dtype};
    offsets.pop_back();
    return slot;
  }

  int inputs_;
  int scalar_bytes_ = 0;
  int element_bytes_ = 0;
  std::vector<MapSlot> slots_;
  std::map<int, std::vector<int>> free_;  // Keyed by pitch.
};

MapOperand MapOperandOf(const Layout& view, const MapSlot& slot) {
  const Layout merged = MergeAxes(std::array{view})[0];
  const auto size = static_cast<unsigned>(SizeOf(view.dtype));
  const auto width = static_cast<int>(kVectorBytes / size);
  MapOperand operand{.slot = slot,
                     .access = MapOperand::kElements,
                     .shift = static_cast<uint8_t>(std::countr_zero(size)),
                     .offsets = Indexer<1>(std::array{merged})};
  if (slot.pitch > 0 && (merged.rank() == 1 || merged.shape.back() % width == 0)) {
    if (IsPacked(merged, width)) {
      operand.access = merged.rank() == 1 ? MapOperand::kDense : MapOperand::kVectors;
    }
    if (merged.strides.back() == 0) operand.access = MapOperand::kRepeats;
  }
  return operand;
}

// Long tiles keep more bytes in flight, and spread the cost of interpreting. Short ones leave room
// for more warps, and give a small tensor enough tiles to fill the GPU.
int MapTileSize(int64_t count, int element_bytes) {
  constexpr int64_t kWarpBytes = 8 << 10;
  constexpr int64_t kEnoughTiles = 4096;
  const int64_t longest = std::min(kWarpBytes / element_bytes, count / kEnoughTiles);
  return kRound * static_cast<int>(std::clamp<int64_t>(longest / kRound, 1, 4));
}

}  // namespace

Map::Map(Kernel kernel, const Formula& formula, const Signature& signature)
    : kernel_(kernel), input_order_(signature.inputs.size()) {
  const MapSlots slots(formula, signature.inputs);
  MapArguments& a = arguments_;
  a.count = signature.outputs[0].size();
  a.tile_size = MapTileSize(a.count, slots.element_bytes());
  a.tiles = CeilDiv(a.count, a.tile_size);
  a.warp_bytes = slots.WarpBytes(a.tile_size);
  const auto slot_of = [&](const Formula::Value& value) { return slots.Of(value, a.tile_size); };

  const auto is_scalar = [&](int i) { return slot_of({Formula::Value::kInput, i}).pitch == 0; };
  std::iota(input_order_.begin(), input_order_.end(), 0);
  a.scalars_end =
      static_cast<int>(std::stable_partition(input_order_.begin(), input_order_.end(), is_scalar) -
                       input_order_.begin());
  for (const int i : input_order_) {
    a.operands[a.inputs_end++] =
        MapOperandOf(signature.inputs[i], slot_of({Formula::Value::kInput, i}));
  }
  a.outputs_end = a.inputs_end;
  for (int i = 0; i < Count(formula.results); ++i) {
    a.operands[a.outputs_end++] = MapOperandOf(signature.outputs[i], slot_of(formula.results[i]));
  }
  for (const auto& [function, dtype, arguments] : formula.steps) {
    MapOperation& step = a.steps[a.step_count];
    step = {function, static_cast<uint8_t>(arguments.size()),
            IsFloat(slot_of(arguments.back()).dtype),
            slot_of({Formula::Value::kStep, a.step_count++})};
    std::ranges::transform(arguments, step.arguments.begin(), slot_of);
  }

  const auto warps =
      static_cast<int>(std::clamp<int64_t>(kBasicSharedBytes / a.warp_bytes, 1, kMapWarps));
  grid_ = {CeilDiv(a.tiles, warps), kWarp, warps, int64_t{warps} * a.warp_bytes};
}

void Map::Run(const Stream& stream, std::span<const std::byte* const> inputs,
              std::span<std::byte* const> outputs) const {
  MapArguments bound = arguments_;
  int next = 0;
  for (const int i : input_order_) bound.operands[next++].first = const_cast<std::byte*>(inputs[i]);
  for (std::byte* output : outputs) bound.operands[next++].first = output;
  stream.Launch(kernel_, grid_, bound);
}

void Map::operator()(const Stream& stream) const {
  std::array<const std::byte*, Formula::kMaxOperands> inputs{};
  std::array<std::byte*, Formula::kMaxOperands> outputs{};
  const int output_count = arguments_.outputs_end - arguments_.inputs_end;
  for (int i = 0; i < arguments_.inputs_end; ++i) inputs[i] = stream.input(i);
  for (int i = 0; i < output_count; ++i) outputs[i] = stream.output(i);
  Run(stream, inputs, std::span(outputs).first(output_count));
}

}  // namespace plait::internal::cuda
