// Computes the products that cuBLASLt does not have, or would need many calls for, and those
// of a reproducible run.
#include <utility>

#include "plait/runtime/cuda/gemm.h"
#include "plait/runtime/cuda/indexer.cuh"
#include "plait/runtime/cuda/math.cuh"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"
#include "plait/runtime/kernel/sum_order.h"

namespace plait::internal::cuda {
namespace {

// A block computes a square of results, and each of its threads a smaller square.
constexpr int kBlockSide = 64;
constexpr int kThreadSide = 4;
constexpr int kThreadsAcross = kBlockSide / kThreadSide;
constexpr int kGemmThreads = kThreadsAcross * kThreadsAcross;
// Shared memory holds this much of the depth for both factors, in lines that are padded.
constexpr int kSlabDepth = 16;
constexpr int kSlabPitch = kBlockSide + kThreadSide;

// Describes the rows of a, or the columns of b.
struct GemmSide {
  int64_t count, step, depth_step;
  int64_t blocks;
  Divisor by_blocks;
  const std::byte* first;
};

struct TiledGemmArguments {
  GemmSide a, b;
  int64_t depth;
  int64_t tasks;
  int64_t c_pitch, start_pitch;
  Indexer<4> matrices;
  AnyRows c, addend, bias;
  bool has_addend, has_bias;
  const float* scales;
  const float* start;  // A running sum goes on from these two, either of which may be null.
  const float* total;
};

// Neighbouring threads read along whichever axis is the faster. Elements out of range are `zero`.
template <class T, class Value>
__device__ void LoadSlab(const GemmSide& side, const T* corner, int64_t lines, int64_t depth,
                         Value zero, Value* slab) {
  const bool along_depth = side.depth_step < side.step;
  PLAIT_UNROLLED
  for (int pass = 0; pass < kSlabDepth * kBlockSide / kGemmThreads; ++pass) {
    const int element = pass * kGemmThreads + static_cast<int>(threadIdx.x);
    const int line = along_depth ? element / kSlabDepth : element % kBlockSide;
    const int k = along_depth ? element % kSlabDepth : element / kBlockSide;
    slab[k * kSlabPitch + line] =
        line < lines && k < depth ? Convert<Value>(corner[line * side.step + k * side.depth_step])
                                  : zero;
  }
}

template <class Value>
__device__ void FinishResults(const TiledGemmArguments& p, int64_t offset, int64_t column,
                              Pack<Value, kThreadSide> sums) {
  const int64_t count = p.b.count - column;
  if constexpr (std::is_floating_point_v<Value>) {
    const auto add = [&](const AnyRows& rows, int64_t at, float factor) {
      const Pack<float, kThreadSide> terms = rows.Read<float, kThreadSide>(at, count);
      for (int j = 0; j < kThreadSide; ++j) sums[j] = fmaf(terms[j], factor, sums[j]);
    };
    for (int j = 0; j < kThreadSide && p.scales != nullptr; ++j) sums[j] *= p.scales[0];
    if (p.has_bias) add(p.bias, column, 1);
    if (p.has_addend) add(p.addend, offset + column, p.scales == nullptr ? 1 : p.scales[1]);
  }
  p.c.Write(offset + column, count, sums);
}

template <class T>
using GemmValue = std::conditional_t<std::is_integral_v<T>, uint64_t, float>;

template <class Value>
using Square = std::array<Pack<Value, kThreadSide>, kThreadSide>;

// Returns a thread's part of a matrix that is shaped like the result, and may be null.
__device__ Square<float> ReadSquare(const TiledGemmArguments& p, const float* matrix, int64_t pitch,
                                    int64_t row, int64_t column, float otherwise) {
  Square<float> square;
  PLAIT_UNROLLED
  for (int i = 0; i < kThreadSide; ++i) {
    square[i] = PackOf<kThreadSide>([&](int j) {
      const bool has = matrix != nullptr && row + i < p.a.count && column + j < p.b.count;
      return has ? matrix[(row + i) * pitch + column + j] : otherwise;
    });
  }
  return square;
}

template <class T>
__global__ void __launch_bounds__(kGemmThreads, 2)
    MultiplyTiles(const __grid_constant__ TiledGemmArguments p) {
  using Value = GemmValue<T>;
  Value* left = Shared<Value>();
  Value* right = left + kSlabDepth * kSlabPitch;
  const int own_row = static_cast<int>(threadIdx.x) / kThreadsAcross * kThreadSide;
  const int own_column = static_cast<int>(threadIdx.x) % kThreadsAcross * kThreadSide;

  ForEachTask(p.tasks, [&](int64_t task, bool /*real*/) {
    const int64_t band = task / p.b.by_blocks;
    const int64_t matrix = band / p.a.by_blocks;
    const int64_t row = (band - matrix * p.a.blocks) * kBlockSide;
    const int64_t column = (task - band * p.b.blocks) * kBlockSide;
    const auto starts = p.matrices(matrix);
    const T* a = reinterpret_cast<const T*>(p.a.first) + starts[0] + row * p.a.step;
    const T* b = reinterpret_cast<const T*>(p.b.first) + starts[1] + column * p.b.step;
    const bool works = row + own_row < p.a.count && column + own_column < p.b.count;

    // Integers need no leaves, and their totals would not fit in the registers.
    constexpr bool kInLeaves = !std::is_integral_v<T>;
    Square<Value> sums{};
    Square<float> totals;
    if constexpr (kInLeaves) {
      const auto read = [&](const float* first, int64_t pitch, float otherwise) {
        return ReadSquare(p, first, pitch, row + own_row, column + own_column, otherwise);
      };
      sums = read(p.start == nullptr ? nullptr : p.start + starts[3], p.start_pitch, 0);
      totals = read(p.total == nullptr ? nullptr : p.total + starts[2], p.c_pitch, -0.0F);
    }
    for (int64_t done = 0; done == 0 || done < p.depth; done += kSlabDepth) {
      // The product of these zeros is -0, which changes no sum.
      LoadSlab(p.a, a + done * p.a.depth_step, p.a.count - row, p.depth - done, -Value{}, left);
      LoadSlab(p.b, b + done * p.b.depth_step, p.b.count - column, p.depth - done, Value{}, right);
      __syncthreads();
      for (int k = 0; k < kSlabDepth && works; ++k) {
        const auto x = *PacksAt<Value, kThreadSide>(left, k * kSlabPitch + own_row);
        const auto y = *PacksAt<Value, kThreadSide>(right, k * kSlabPitch + own_column);
        for (int i = 0; i < kThreadSide; ++i) {
          for (int j = 0; j < kThreadSide; ++j) sums[i][j] = MulAdd(x[i], y[j], sums[i][j]);
        }
      }
      __syncthreads();
      if constexpr (kInLeaves) {
        if (done + kSlabDepth < p.depth && (done + kSlabDepth) % kProductLeaf != 0) continue;
        for (int i = 0; i < kThreadSide; ++i) {
          for (int j = 0; j < kThreadSide; ++j) totals[i][j] += std::exchange(sums[i][j], 0.0F);
        }
      }
    }
    if constexpr (kInLeaves) sums = totals;
    PLAIT_UNROLLED
    for (int i = 0; i < kThreadSide; ++i) {
      if (const int64_t at = row + own_row + i; works && at < p.a.count) {
        using Stored = std::conditional_t<std::is_integral_v<T>, int64_t, float>;
        FinishResults(p, starts[2] + at * p.c_pitch, column + own_column,
                      PackOf<kThreadSide>([&](int j) { return static_cast<Stored>(sums[i][j]); }));
      }
    }
  });
}

GemmSide SideOf(const Layout& matrices) {
  const int64_t count = matrices.shape.end()[-2];
  const int64_t blocks = CeilDiv(count, kBlockSide);
  return {count, matrices.strides.end()[-2], matrices.strides.back(), blocks, Divisor(blocks)};
}

}  // namespace

Gemm TiledGemm(const Product& product) {
  const Layout& c = product.c;
  const Layout start = product.start.value_or(c);
  const int batch = c.rank() - 2;
  TiledGemmArguments p{
      .a = SideOf(product.a),
      .b = SideOf(product.b.Transposed()),
      .depth = product.a.shape.back(),
      .c_pitch = c.strides[batch],
      .start_pitch = start.strides[batch],
      .matrices = Indexer<4>(std::array{product.a.Leading(batch), product.b.Leading(batch),
                                        c.Leading(batch), start.Leading(batch)}),
      .c = AnyRows(c),
      .addend = AnyRows(c),
      .bias = AnyRows(Layout::Dense(product.bias.value_or(c.dtype), {c.shape.back()})),
      .has_addend = product.has_addend && !product.accumulates,
      .has_bias = product.bias.has_value()};
  p.tasks = c.Leading(batch).size() * p.a.blocks * p.b.blocks;
  const bool floats = IsFloat(product.a.dtype);
  const auto kernel =
      floats ? WithFloatType(product.a.dtype, []<class T>(T) { return &MultiplyTiles<T>; })
             : MultiplyTiles<int64_t>;
  const Grid grid{p.tasks, kGemmThreads, 1,
                  SizeOf(floats ? DType::kF32 : DType::kI64) * 2 * kSlabDepth * kSlabPitch};
  return [=, accumulates = product.accumulates](const Stream& stream,
                                                const ProductOperands& operands) {
    TiledGemmArguments bound = p;
    bound.a.first = operands.a;
    bound.b.first = operands.b;
    bound.c.Bind(operands.c);
    bound.addend.Bind(operands.addend);
    bound.bias.Bind(operands.bias);
    bound.scales = operands.scales;
    bound.start = reinterpret_cast<const float*>(operands.start);
    bound.total = accumulates ? reinterpret_cast<const float*>(operands.addend) : nullptr;
    stream.Launch(kernel, grid, bound);
  };
}

}  // namespace plait::internal::cuda
