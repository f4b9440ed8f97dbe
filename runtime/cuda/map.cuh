// Defines the one kernel behind all elementwise work on a GPU. It interprets a Formula.
//
// A warp takes a tile of elements. It copies each input's tile to a slot of shared memory, 16 bytes
// at a time and with all those loads in flight at once. Each step then reads slots and writes one,
// choosing its types and its function once for 16 elements of a thread. Last, the results' slots
// are copied out in the same way.
#pragma once

#include <cuda_pipeline_primitives.h>

#include <vector>

#include "plait/runtime/cuda/formula.h"
#include "plait/runtime/cuda/indexer.cuh"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal::cuda {

// A lane has the same quads (runs of 4 elements) of every slot, whatever its type, so steps need no
// barrier between them. The warp takes a row of quads in each access, and a few rows in each round
// of a step.
inline constexpr int kQuad = 4;
inline constexpr int kQuadRow = kQuad * kWarp;
inline constexpr int kRowsInRound = 4;
inline constexpr int kRound = kRowsInRound * kQuadRow;
inline constexpr int kMapWarps = 4;
inline constexpr int kMapBlocks = 6;  // This many share a multiprocessor, which bounds registers.

struct MapSlot {
  int offset;     // It is in bytes, within the warp's shared memory.
  uint8_t pitch;  // It is the bytes from one element to the next, or 0 for a scalar.
  DType dtype;
};

struct MapOperand {
  enum Access : uint8_t {
    kElements,
    kDense,    // The whole tile is contiguous in memory, and aligned.
    kVectors,  // Each 16 bytes of the tile are contiguous in memory, and aligned.
    kRepeats,  // Each 16 bytes of the tile repeat one element.
  };

  std::byte* first;
  MapSlot slot;
  Access access;
  uint8_t shift;  // An element has 1 << shift bytes.
  Indexer<1> offsets;
};

struct MapOperation {
  uint8_t function;
  uint8_t arity;
  bool in_floats;
  MapSlot result;
  std::array<MapSlot, 3> arguments;
};

struct MapArguments {
  int64_t count;
  int64_t tiles;
  int tile_size;
  int warp_bytes;
  // The operands are the scalars, then the other inputs, and then the outputs.
  int scalars_end, inputs_end, outputs_end;
  int step_count;
  std::array<MapOperand, Formula::kMaxOperands> operands;
  std::array<MapOperation, Formula::kMaxSteps> steps;
};

// Calls `visit` with an unsigned integer of the operand's size.
template <class Visit>
__device__ void WithBits(const MapOperand& operand, const Visit& visit) {
  if (operand.shift == 1) return visit(uint16_t());
  if (operand.shift == 2) return visit(uint32_t());
  if (operand.shift == 0) return visit(uint8_t());
  return visit(uint64_t());
}

// Distributes a tile's `count` elements over the lanes, as calls of `move(in_slot, in_memory)`.
// Each call of `move_vector` takes 16 bytes of the slot, and `move_element` takes the rest.
template <class MoveVector, class MoveElement>
__device__ void MoveTile(const MapOperand& operand, std::byte* slots, int64_t first, int count,
                         const MoveVector& move_vector, const MoveElement& move_element) {
  constexpr int kUnrolled = 4;
  const int width = kVectorBytes >> operand.shift;
  const int in_vectors = operand.access == MapOperand::kElements ? 0 : count & -width;
  const auto lane = static_cast<int>(threadIdx.x);
  std::byte* slot = slots + operand.slot.offset;
  if (operand.access == MapOperand::kDense) {
    auto* in_slot = reinterpret_cast<uint4*>(slot) + lane;
    auto* in_memory = reinterpret_cast<uint4*>(operand.first + (first << operand.shift)) + lane;
    PLAIT_ROLLED
    for (int left = in_vectors - lane * width; left > 0; left -= kUnrolled * kWarp * width) {
      PLAIT_UNROLLED
      for (int j = 0; j < kUnrolled; ++j, in_slot += kWarp, in_memory += kWarp) {
        if (left > j * kWarp * width) move_vector(in_slot, reinterpret_cast<std::byte*>(in_memory));
      }
    }
  } else {
    PLAIT_ROLLED
    for (int i = lane * width; i < in_vectors; i += kWarp * width) {
      move_vector(reinterpret_cast<uint4*>(slot + (i << operand.shift)),
                  operand.first + (operand.offsets(first + i)[0] << operand.shift));
    }
  }
  if (in_vectors == count) return;
  WithBits(operand, [&]<class Bits>(Bits) {
    for (int i = in_vectors + lane; i < count; i += kWarp) {
      move_element(reinterpret_cast<Bits*>(slot) + i,
                   reinterpret_cast<Bits*>(operand.first) + operand.offsets(first + i)[0]);
    }
  });
}

__device__ inline void LoadTile(const MapOperand& input, std::byte* slots, int64_t first,
                                int count) {
  const auto load = [](auto* to, const auto* from) { *to = *from; };
  const auto repeat = [&](uint4* to, const std::byte* from) {
    WithBits(input, [&]<class Bits>(Bits) {
      constexpr uint64_t kEveryElement = ~uint64_t{0} / static_cast<Bits>(~Bits{0});
      const uint64_t bits = *reinterpret_cast<const Bits*>(from) * kEveryElement;
      *reinterpret_cast<Pack<uint64_t, 2>*>(to) = {{bits, bits}};
    });
  };
  const auto fetch = [](uint4* to, const std::byte* from) {
    __pipeline_memcpy_async(to, from, kVectorBytes);
  };
  if (input.access == MapOperand::kRepeats) {
    return MoveTile(input, slots, first, count, repeat, load);
  }
  MoveTile(input, slots, first, count, fetch, load);
}

__device__ inline void StoreTile(const MapOperand& output, std::byte* slots, int64_t first,
                                 int count) {
  MoveTile(
      output, slots, first, count,
      [](const uint4* from, std::byte* to) { *reinterpret_cast<uint4*>(to) = *from; },
      [](const auto* from, auto* to) { *to = *from; });
}

// Calls `visit(quad, row)` for this lane's quad in each of `kRows` rows, from the element `first`.
template <int kRows, class Visit>
__device__ void ForEachQuad(const MapSlot& slot, std::byte* slots, int first, const Visit& visit) {
  std::byte* start = slots + (slot.offset + first * slot.pitch);
  WithType(slot.dtype, [&]<class T>(T) {
    PLAIT_UNROLLED
    for (int row = 0; row < kRows; ++row) {
      const int offset = row * kQuadRow * slot.pitch;
      visit(*PacksAt<T, kQuad>(start + offset), row);
    }
  });
}

// Casts saturate. Other integer results wrap as they are stored.
template <int kWidth>
__device__ void Saturate(DType dtype, Pack<int64_t, kWidth>& values) {
  if (dtype != DType::kU8 && dtype != DType::kI32) return;
  const int64_t high = dtype == DType::kU8 ? UINT8_MAX : INT32_MAX;
  const int64_t low = dtype == DType::kU8 ? 0 : INT32_MIN;
  for (int k = 0; k < kWidth; ++k) values[k] = std::min(std::max(values[k], low), high);
}

template <class Functions, class Value, int kRows>
__device__ void RunStep(const MapOperation& step, std::byte* slots, int count) {
  using Values = Pack<Value, kRows * kQuad>;
  PLAIT_ROLLED
  for (int first = static_cast<int>(threadIdx.x) * kQuad; first < count;
       first += kRows * kQuadRow) {
    const auto read = [&](int argument) {
      Values values;
      ForEachQuad<kRows>(step.arguments[argument], slots, first, [&](const auto& quad, int row) {
        const Pack<Value, kQuad> converted = quad.template As<Value>();
        for (int k = 0; k < kQuad; ++k) values[row * kQuad + k] = converted[k];
      });
      return values;
    };
    Values x = read(0);
    if (step.arity > 1) {
      const Values y = read(1);
      if (step.arity == 2) {
        Functions::Apply(step.function, x, y);
      } else {
        Functions::Apply(step.function, x, y, read(2));
      }
    } else if (step.function != Formula::kCast) {
      Functions::Apply(step.function, x);
    } else if constexpr (std::is_integral_v<Value>) {
      Saturate(step.result.dtype, x);
    }
    ForEachQuad<kRows>(step.result, slots, first, [&]<class T>(Pack<T, kQuad>& quad, int row) {
      quad = PackOf<kQuad>([&](int k) { return x[row * kQuad + k]; }).template As<T>();
    });
  }
}

// `Functions::Apply(function, x, others...)` replaces a pack of floats or i64s by the results.
template <class Functions>
__global__ void __launch_bounds__(kMapWarps* kWarp, kMapBlocks)
    MapTiles(const __grid_constant__ MapArguments a) {
  std::byte* slots = Shared() + size_t{threadIdx.y} * a.warp_bytes;
  PLAIT_ROLLED
  for (int k = 0; k < a.scalars_end; ++k) LoadTile(a.operands[k], slots, 0, kQuad);
  ForEachTask(a.tiles, [&](int64_t tile, bool real) {
    if (!real) return;
    const int64_t first = tile * a.tile_size;
    const auto count = static_cast<int>(std::min<int64_t>(a.count - first, a.tile_size));
    PLAIT_ROLLED
    for (int k = a.scalars_end; k < a.inputs_end; ++k) LoadTile(a.operands[k], slots, first, count);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncwarp();
    PLAIT_ROLLED
    for (int k = 0; k < a.step_count; ++k) {
      if (a.steps[k].in_floats) {
        RunStep<Functions, float, kRowsInRound>(a.steps[k], slots, count);
      } else {
        RunStep<Functions, int64_t, 1>(a.steps[k], slots, count);
      }
    }
    __syncwarp();
    PLAIT_ROLLED
    for (int k = a.inputs_end; k < a.outputs_end; ++k) {
      StoreTile(a.operands[k], slots, first, count);
    }
    __syncwarp();
  });
}

// Holds a formula compiled for operands of any types and strides. An output may be an input.
class Map {
 public:
  using Kernel = void (*)(MapArguments);

  // `kernel` is an instance of MapTiles that has the formula's functions.
  Map(Kernel kernel, const Formula& formula, const Signature& signature);

  void Run(const Stream& stream, std::span<const std::byte* const> inputs,
           std::span<std::byte* const> outputs) const;

  // Runs as a KernelFn, on the operands of its instruction.
  void operator()(const Stream& stream) const;

 private:
  Kernel kernel_;
  Grid grid_;
  MapArguments arguments_{};
  std::vector<int> input_order_;  // It maps each of the kernel's inputs to one of the caller's.
};

}  // namespace plait::internal::cuda
