// Moves tiles of rows between global memory, shared memory and registers, and multiplies them: on
// tensor cores for half types, and with scalar multiply-adds in the same layout for f32.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "plait/runtime/cuda/math.cuh"
#include "plait/runtime/cuda/mma.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal::cuda::attention {

inline constexpr int kThreads = 4 * kWarp;
inline constexpr int kQuad = 4;

// Returns threadIdx.x. The compiler cannot see that it is the same at each call, so it does not
// compute all that follows from it ahead of the loops, in registers that the sums need.
__device__ inline unsigned Thread() {
  unsigned index = threadIdx.x;
#ifdef __CUDA_ARCH__
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < kThreads);
#endif
  return index;
}

__device__ inline int Lane() { return static_cast<int>(Thread() % kWarp); }
__device__ inline int Warp() { return static_cast<int>(Thread() / kWarp); }

__device__ inline int Clamp(int64_t value, int least, int most) {
  return value < least ? least : value > most ? most : static_cast<int>(value);
}

// Calls `visit(i)` for i from 0 below `kEnd`, unrolled, so that i may index registers.
template <int kEnd, int kStep = 1, class Visit>
__device__ void Unrolled(const Visit& visit) {
  PLAIT_UNROLLED
  for (int i = 0; i < kEnd; i += kStep) visit(i);
}

// Gives each task to a whole block. Unlike `ForEachTask`, this lets the compiler see that all the
// threads have the same task, and keep what follows from it in uniform registers.
template <class Visit>
__device__ void ForEachBlockTask(int64_t count, const Visit& visit) {
  PLAIT_ROLLED
  for (int64_t task = blockIdx.x; task < count; task += gridDim.x) visit(task);
}

// Is a barrier, and returns whether any thread of the block voted true. The warp's own vote only
// shows the compiler that a branch on the result is uniform.
__device__ inline bool AnyInBlock(bool vote) {
  return __any_sync(kAllLanes, __syncthreads_or(vote));
}

// Names an element of an operand [B, H, L, width], which is the corner of a tile.
struct Corner {
  int64_t batch, head, row, column;
};

// Describes an operand [B, H, L, width] in global memory. An empty one has no rows.
struct Operand {
  Operand() = default;
  explicit Operand(const Layout& view) : dtype(view.dtype) {
    if (view.size() == 0) return;
    std::copy_n(view.strides.begin(), strides.size(), strides.begin());
    rows = view.shape[2];
    columns = view.shape[3];
    const auto width = static_cast<int>(kVectorBytes / SizeOf(dtype));
    packed = IsPacked(view, width) && columns % width == 0;
  }

  void Bind(const std::byte* address) { first = const_cast<std::byte*>(address); }

  __device__ int64_t Offset(const Corner& at) const {
    return at.batch * strides[0] + at.head * strides[1] + at.row * strides[2] +
           at.column * strides[3];
  }

  template <class T>
  __device__ T* At(const Corner& at) const {
    return reinterpret_cast<T*>(first) + Offset(at);
  }

  std::byte* first = nullptr;
  std::array<int64_t, 4> strides{};
  int64_t rows = 0;
  int64_t columns = 0;
  DType dtype = DType::kF32;
  bool packed = true;  // Its rows can move 16 bytes at a time.
};

// Starts to copy 16 bytes to shared memory, or to write zeros there without reading anything.
__device__ inline void CopyOrZero(void* to, const void* from, bool copies) {
#ifdef __CUDA_ARCH__
  asm volatile(
      "{ .reg .pred p; setp.eq.u32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }"
      :
      : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(to))), "l"(from),
        "r"(static_cast<uint32_t>(copies))
      : "memory");
#else
  static constexpr uint4 kZeros{};
  __pipeline_memcpy_async(to, copies ? from : &kZeros, kVectorBytes);
#endif
}

// Holds rows in shared memory. The default padding puts eight rows in different banks.
template <class T, int kRows, int kColumns, int kPadding = kVectorBytes / sizeof(T)>
struct alignas(kVectorBytes) Tile {
  using Row = T[kColumns + kPadding];

  // Starts to copy part of an operand with dense rows. What is outside the operand becomes zero.
  __device__ void Fetch(const Operand& operand, const Corner& corner) {
    Fetch(operand, operand.At<T>(corner), Clamp(operand.rows - corner.row, 0, kRows),
          Clamp(operand.columns - corner.column, 0, kColumns));
  }

  // `from` is the corner, and the operand has this many rows and columns from there on.
  __device__ void Fetch(const Operand& operand, const T* from, int rows, int columns) {
    constexpr int kPack = kVectorBytes / sizeof(T);
    constexpr int kAcross = kColumns / kPack;
    constexpr int kDown = kThreads / kAcross;
    const int64_t pitch = operand.strides[2];
    if (!operand.packed) {
      PLAIT_ROLLED
      for (unsigned i = Thread(); i < kRows * kColumns; i += kThreads) {
        const auto row = static_cast<int>(i / kColumns), column = static_cast<int>(i % kColumns);
        at[row][column] = row < rows && column < columns ? from[row * pitch + column] : T{};
      }
      return;
    }
    const auto top = static_cast<int>(Thread() / kAcross);
    const auto column = static_cast<int>(Thread() % kAcross * kPack);
    if (kRows < kDown && top >= kRows) return;
    const int present = column < columns ? rows - top : 0;
    from += top * pitch + column;
    Unrolled<kRows, kDown>([&](int row) {
      CopyOrZero(&at[top + row][column], from, row < present);
      from += kDown * pitch;
    });
  }

  // Returns the elements from this one on. A lane that starts from its own needs only one register
  // for all its addresses, since the instructions hold the constant offsets.
  __device__ Row* From(int row, int column) { return reinterpret_cast<Row*>(&at[row][column]); }
  __device__ const Row* From(int row, int column) const {
    return reinterpret_cast<const Row*>(&at[row][column]);
  }

  Row at[kRows];
};

// Waits until the tiles that the block has fetched are there for all its threads.
__device__ inline void AwaitTiles() {
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
}

// Holds a thread's part of a matrix of f32 that the block keeps in registers. Each warp has a band
// of rows. A quad has every eighth row of the band, and its lanes take pairs of columns in turn.
template <int kRows, int kColumns>
struct Fragment {
  static constexpr int kBand = kRows / (kThreads / kWarp);
  static constexpr int kDown = kBand / 8;
  static constexpr int kAcross = kColumns / kQuad;

  __device__ static int Row(int i) { return Warp() * kBand + 8 * i + Lane() / kQuad; }
  __device__ static int Column(int j, int lane = Lane() % kQuad) {
    return j / 2 * 8 + 2 * lane + j % 2;
  }

  template <class Visit>
  __device__ static void ForEachRow(const Visit& visit) {
    Unrolled<kDown>(visit);
  }

  // Calls `visit(i, j, value)`.
  template <class Visit>
  __device__ void ForEach(const Visit& visit) {
    Unrolled<kAcross>([&](int j) { ForEachRow([&](int i) { visit(i, j, at[i][j]); }); });
  }

  // Calls `visit(value)`.
  template <class Visit>
  __device__ void ForEachIn(int i, const Visit& visit) {
    Unrolled<kAcross>([&](int j) { visit(at[i][j]); });
  }

  __device__ bool IsFinite() {
    float zero = 0;
    ForEach([&](int, int, float value) { zero = fmaf(value, 0, zero); });
    return zero == 0;
  }

  float at[kDown][kAcross] = {};
};

// Adds 16 columns to a warp's band of the sums, from column pair `j` on.
template <class T, class Sums>
__device__ void AddOnTensorCores(const FourMatrices* left, const FourMatrices& right, int j,
                                 Sums& sums) {
  Unrolled<Sums::kDown, 2>([&](int i) {
    Unrolled<4, 2>([&](int n) {
      MultiplyMatrices<T>(left[i / 2], {right[n], right[n + 1]}, &sums.at[i][j + n],
                          &sums.at[i + 1][j + n]);
    });
  });
}

// Adds a bᵀ to the sums, in the order of the columns of a and b.
template <class T, int kRows, int kOthers, int kWidth>
__device__ void AddDots(const Tile<T, kRows, kWidth>& a, const Tile<T, kOthers, kWidth>& b,
                        Fragment<kRows, kOthers>& sums) {
  using Sums = Fragment<kRows, kOthers>;
  if constexpr (kIsHalf<T>) {
    const auto of_a = a.From(Warp() * Sums::kBand + Lane() % 16, Lane() / 16 * 8);
    const auto of_b = b.From(Lane() / 16 * 8 + Lane() % 8, Lane() / 8 % 2 * 8);
    Unrolled<kWidth, 16>([&](int k) {
      FourMatrices left[Sums::kDown / 2];
      Unrolled<Sums::kDown, 2>([&](int i) { left[i / 2] = LoadMatrices<false>(&of_a[8 * i][k]); });
      Unrolled<Sums::kAcross, 4>(
          [&](int j) { AddOnTensorCores<T>(left, LoadMatrices<false>(&of_b[4 * j][k]), j, sums); });
    });
  } else {
    PLAIT_ROLLED
    for (int k = 0; k < kWidth; k += 4) {
      const auto of_a = a.From(Sums::Row(0), k), of_b = b.From(Sums::Column(0), k);
      sums.ForEach([&](int i, int j, float& sum) {
        const Pack<float, 4> left = *PacksAt<float, 4>(of_a[8 * i]);
        const Pack<float, 4> right = *PacksAt<float, 4>(of_b[Sums::Column(j, 0)]);
        Unrolled<4>([&](int n) { sum = fmaf(left[n], right[n], sum); });
      });
    }
  }
}

// Adds the product of the weights and b to the sums, in the order of the rows of b. The weights are
// rounded to b's type.
template <class T, int kRows, int kOthers, int kWidth>
__device__ void AddProduct(const Fragment<kRows, kOthers>& weights,
                           const Tile<T, kOthers, kWidth>& b, Fragment<kRows, kWidth>& sums) {
  using Weights = Fragment<kRows, kOthers>;
  using Sums = Fragment<kRows, kWidth>;
  if constexpr (kIsHalf<T>) {
    const auto of_b = b.From(Lane() % 16, Lane() / 16 * 8);
    Unrolled<Weights::kAcross, 4>([&](int k) {
      FourMatrices left[Sums::kDown / 2];
      Sums::ForEachRow([&](int i) {
        left[i / 2][i % 2] = PairOf<T>(&weights.at[i][k]);
        left[i / 2][i % 2 + 2] = PairOf<T>(&weights.at[i][k + 2]);
      });
      Unrolled<Sums::kAcross, 4>([&](int j) {
        AddOnTensorCores<T>(left, LoadMatrices<true>(&of_b[4 * k][4 * j]), j, sums);
      });
    });
  } else {
    const auto add_row = [&](int k, int lane) {
      const float* row = b.From(Weights::Column(0, lane), Sums::Column(0))[Weights::Column(k, 0)];
      Sums::ForEachRow([&](int i) {
        const float weight = __shfl_sync(kAllLanes, weights.at[i][k], lane, kQuad);
        Unrolled<Sums::kAcross>([&](int j) {
          const Pack<float, 2> pair = *PacksAt<float, 2>(row, Sums::Column(j & ~1, 0));
          sums.at[i][j] = fmaf(weight, pair[j % 2], sums.at[i][j]);
        });
      });
    };
    Unrolled<Weights::kAcross, 2>([&](int k) {
      PLAIT_ROLLED
      for (int lane = 0; lane < kQuad; ++lane) Unrolled<2>([&](int n) { add_row(k + n, lane); });
    });
  }
}

// Prepares for an `AddProduct` in which a weight of 0 cancels even a NaN or an infinity. It adds
// the other terms that have such an element of b, and then replaces those elements with 0. A sum
// that has no such term therefore gets the same bits as if b were finite. The whole block calls it.
template <class T, int kRows, int kOthers, int kWidth>
__device__ void ExtractNonFinite(const Fragment<kRows, kOthers>& weights,
                                 Tile<T, kOthers, kWidth>& b, Fragment<kRows, kWidth>& sums) {
  using Weights = Fragment<kRows, kOthers>;
  using Sums = Fragment<kRows, kWidth>;
  const auto is_finite = [](float value) { return fabsf(value) < kInfinity; };
  const auto for_each_non_finite = [&](const auto& visit) {
    PLAIT_ROLLED
    for (unsigned i = Thread(); i < kOthers * kWidth; i += kThreads) {
      if (T& element = b.at[i / kWidth][i % kWidth]; !is_finite(element)) visit(element);
    }
  };
  bool found = false;
  for_each_non_finite([&](T&) { found = true; });
  if (!AnyInBlock(found)) return;
  PLAIT_ROLLED
  for (int k = 0; k < kOthers; ++k) {
    float column[Sums::kDown] = {};
    Sums::ForEachRow([&](int i) {
      Unrolled<Weights::kAcross>(
          [&](int j) { column[i] = j == k / kQuad ? weights.at[i][j] : column[i]; });
      column[i] = __shfl_sync(kAllLanes, column[i], k % kQuad, kQuad);
    });
    const T* row = *b.From(Weights::Column(k / kQuad, k % kQuad), Sums::Column(0));
    sums.ForEach([&](int i, int j, float& sum) {
      const float element = row[Sums::Column(j, 0)];
      if (column[i] != 0 && !is_finite(element)) sum = fmaf(column[i], element, sum);
    });
  }
  __syncthreads();
  for_each_non_finite([](T& element) { element = T{}; });
  __syncthreads();
}

// Holds a fragment on its way out, with a factor for each row. It takes the place of all else in
// shared memory.
template <int kRows, int kColumns>
struct Results {
  using Sums = Fragment<kRows, kColumns>;

  // The whole block calls this. `factor(i)` is for the fragment's row i.
  template <class Factor>
  __device__ static const Results& Of(Sums& sums, const Factor& factor) {
    Results& results = *Shared<Results>();
    __syncthreads();
    const auto own = results.tile.From(Sums::Row(0), Sums::Column(0));
    sums.ForEach([&](int i, int j, float sum) { own[8 * i][Sums::Column(j, 0)] = sum; });
    if (Lane() % kQuad == 0) {
      Sums::ForEachRow([&](int i) { results.factors[Sums::Row(i)] = factor(i); });
    }
    __syncthreads();
    return results;
  }

  // Writes the results to `out`, which is f32 or has the type T. If a row's factor is not 0, this
  // adds that multiple of the row of `earlier`, which is f32 and may be `out` or empty.
  template <class T>
  __device__ void Write(const Operand& out, const Operand& earlier, const Corner& corner) const {
    const int rows = Clamp(out.rows - corner.row, 0, kRows);
    const int columns = Clamp(out.columns - corner.column, 0, kColumns);
    const int64_t start = out.Offset(corner);
    const float* from = earlier.At<float>(corner);
    const auto write = [&]<int kPack>() {
      constexpr int kAcross = kColumns / kPack;
      const auto column = static_cast<int>(Thread() % kAcross * kPack);
      if (column >= columns) return;
      PLAIT_ROLLED
      for (auto row = static_cast<int>(Thread() / kAcross); row < rows; row += kThreads / kAcross) {
        Pack<float, kPack> values = *PacksAt<float, kPack>(&tile.at[row][column]);
        if (const float factor = factors[row]; earlier.rows > 0 && factor != 0) {
          const auto terms = *PacksAt<float, kPack>(from, row * earlier.strides[2] + column);
          Unrolled<kPack>([&](int k) { values[k] = fmaf(terms[k], factor, values[k]); });
        }
        const int64_t offset = start + row * out.strides[2] + column;
        if (kIsHalf<T> && out.dtype == DType::kF32) {
          Store(PacksAt<float, kPack>(out.first, offset), values);
        } else {
          Store(PacksAt<T, kPack>(out.first, offset), values.template As<T>());
        }
      }
    };
    constexpr int kPack = kVectorBytes / sizeof(T);
    if (out.packed && earlier.packed && columns % kPack == 0) {
      return write.template operator()<kPack>();
    }
    write.template operator()<1>();
  }

  Tile<float, kRows, kColumns, 8> tile;
  float factors[kRows];
};

}  // namespace plait::internal::cuda::attention
