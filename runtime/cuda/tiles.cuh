// Moves tiles of rows from global to shared memory, for kernels whose blocks have four warps and
// work on one tile of a product at a time. fragments.cuh multiplies them.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "plait/runtime/cuda/threads.cuh"
#include "plait/runtime/cuda/wgmma.cuh"

namespace plait::internal::cuda::tiled {

inline constexpr int kThreads = 4 * kWarp;
// These kernels count along an axis with ints, and add two such counts.
inline constexpr int64_t kLongestAxis = 1 << 29;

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

__device__ inline int Clamp(int value, int least, int most) {
  return std::min(std::max(value, least), most);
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
  // Returns a copy that the compiler cannot see through, as `Thread` does, for code that seldom
  // runs.
  __device__ Corner Opaque() const {
    Corner copy = *this;
#ifdef __CUDA_ARCH__
    asm volatile("" : "+r"(copy.batch), "+r"(copy.head), "+r"(copy.row), "+r"(copy.column));
#endif
    return copy;
  }

  int batch, head, row, column;
};

// Describes an operand [B, H, L, width] in global memory. An empty one has no rows.
struct Operand {
  Operand() = default;
  explicit Operand(const Layout& view) : dtype(view.dtype) {
    if (view.size() == 0) return;
    std::copy_n(view.strides.begin(), strides.size(), strides.begin());
    rows = static_cast<int>(view.shape[2]);
    columns = static_cast<int>(view.shape[3]);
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
  int rows = 0;
  int columns = 0;
  DType dtype = DType::kF32;
  bool packed = true;  // Its rows can move 16 bytes at a time.
};

// Describes an operand whose tiles are multiplied.
struct Factor : Operand {
  Factor() = default;
  explicit Factor(const Layout& view)
      : Operand(view), batches(view.shape[0]), heads(view.shape[1]) {}

  void Bind(const Stream& stream, const std::byte* address) {
    Operand::Bind(address);
    described = stream.gpu().generation == 9 && IsHalf(dtype) && packed && rows > 0;
    if (described) {
      stream.DescribeTensor(descriptor, address, {batches, heads, rows, columns}, strides);
    }
  }

  int64_t batches = 0, heads = 0;
  bool described = false;
  TmaDescriptor descriptor{};
};

// Shared memory starts with the barriers of the rounds of fetches that may be under way at once.
inline constexpr int kRounds = 3;
inline constexpr int64_t kBarrierBytes = 1024;

// Returns the rest of shared memory.
template <class T = std::byte>
__device__ T* TileMemory() {
  return reinterpret_cast<T*>(Shared() + kBarrierBytes);
}

// A kernel calls this before it fetches any tile. Here and below, `kWgmma` is true if it multiplies
// with wgmma.
template <bool kWgmma>
__device__ void InitTiles() {
  if (!kWgmma) return;
  AsLeader([] { Unrolled<kRounds>([](int round) { InitBarrier(Shared<Mbarrier>() + round); }); });
}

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
template <class T, int kHeight, int kWidth, int kPadding = kVectorBytes / sizeof(T)>
struct alignas(kVectorBytes) PaddedTile {
  static constexpr int kRows = kHeight, kColumns = kWidth, kPitch = kColumns + kPadding;
  using Element = T;
  using Row = T[kPitch];

  __device__ T& operator()(int row, int column) { return at[row][column]; }

  // Returns the elements from this one on. A lane that starts from its own needs only one register
  // for all its addresses, since the instructions hold the constant offsets.
  __device__ Row* From(int row, int column) { return reinterpret_cast<Row*>(&at[row][column]); }
  __device__ const Row* From(int row, int column) const {
    return reinterpret_cast<const Row*>(&at[row][column]);
  }

  Row at[kRows];
};

// Holds halves in shared memory as wgmma reads them: in slabs of 64 columns, where piece p of 16
// bytes of row r is at place p ^ r % 8. That too puts eight rows in different banks.
template <class T, int kHeight, int kWidth>
struct alignas(1024) SwizzledTile {
  static constexpr int kRows = kHeight, kColumns = kWidth, kPitch = 64;
  using Element = T;

  __device__ static int Offset(unsigned row, unsigned column) {
    return static_cast<int>((column / kPitch * kRows + row) * kPitch +
                            (column % kPitch ^ row % 8 * 8));
  }

  __device__ T& operator()(int row, int column) { return at[Offset(row, column)]; }

  // Returns the address of the element that is this many rows and columns, both multiples of 16,
  // from the one at `offset`. That one is in the first 16 columns.
  __device__ const T* Moved(int offset, int rows, int columns) const {
    return at + (offset ^ columns % kPitch) + Offset(rows, columns / kPitch * kPitch);
  }

  // Describes the matrix that starts at a row and a column which are multiples of 16.
  __device__ uint64_t Describe(int row, int column) const {
    constexpr int kBytes = sizeof(T);
    return MatrixDescriptor(at, kRows * kPitch * kBytes).MovedBy(Offset(row, column) * kBytes);
  }

  T at[kRows * kColumns];
};

// Holds a factor of a product.
template <class T, int kRows, int kColumns>
using Tile = std::conditional_t<kIsHalf<T>, SwizzledTile<T, kRows, kColumns>,
                                PaddedTile<T, kRows, kColumns>>;

// Copies a tile of an operand, one element at a time. What is outside the operand becomes zero.
template <class AnyTile>
__device__ void CopyElements(AnyTile& tile, const Operand& operand, const Corner& corner) {
  using T = AnyTile::Element;
  const T* from = operand.At<T>(corner);
  PLAIT_ROLLED
  for (unsigned i = Thread(); i < AnyTile::kRows * AnyTile::kColumns; i += kThreads) {
    const auto row = static_cast<int>(i / AnyTile::kColumns),
               column = static_cast<int>(i % AnyTile::kColumns);
    const bool inside = corner.row + row < operand.rows && corner.column + column < operand.columns;
    tile(row, column) = inside ? from[row * operand.strides[2] + column * operand.strides[3]] : T{};
  }
}

// Starts to copy the same from an operand that is packed.
template <class AnyTile>
__device__ void CopyPacks(AnyTile& tile, const Operand& operand, const Corner& corner) {
  using T = AnyTile::Element;
  constexpr int kPack = kVectorBytes / sizeof(T);
  constexpr int kAcross = AnyTile::kColumns / kPack;
  constexpr int kDown = kThreads / kAcross;
  const auto top = static_cast<int>(Thread() / kAcross);
  const auto column = static_cast<int>(Thread() % kAcross * kPack);
  if (AnyTile::kRows < kDown && top >= AnyTile::kRows) return;
  const int present =
      corner.column + column < operand.columns ? operand.rows - corner.row - top : 0;
  const int64_t pitch = operand.strides[2];
  const T* from = operand.At<T>({corner.batch, corner.head, 0, 0}) +
                  ((corner.row + top) * pitch + (corner.column + column));
  T* to = &tile(top, column);
  Unrolled<AnyTile::kRows, kDown>([&](int row) {
    CopyOrZero(to + row * AnyTile::kPitch, from, row < present);
    from += kDown * pitch;
  });
}

// Starts to copy the same in the best way that the GPU and the operand allow.
template <bool kWgmma, class AnyTile>
__device__ void Fetch(AnyTile& tile, const Factor& factor, const Corner& corner, int round = 0) {
  if constexpr (kWgmma) {
    if (!factor.described) {
      CopyElements(tile, factor, corner);
      FenceSharedWrites();
      return;
    }
    AsLeader([&] {
      Unrolled<AnyTile::kColumns, TmaDescriptor::kBox>([&](int column) {
        Unrolled<AnyTile::kRows, TmaDescriptor::kBox>([&](int row) {
          CopyBox(&tile(row, column), factor.descriptor,
                  {corner.column + column, corner.row + row, corner.head, corner.batch},
                  Shared<Mbarrier>() + round);
        });
      });
    });
  } else {
    factor.packed ? CopyPacks(tile, factor, corner) : CopyElements(tile, factor, corner);
  }
}

// Is a barrier that ends a round of fetches. Afterwards, all the block's threads have the tiles of
// `round`, which is the one `kPending` before that one.
template <bool kWgmma, int kPending = 0>
__device__ void AwaitTiles(int round = 0) {
  __pipeline_commit();
  __pipeline_wait_prior(kPending);
  if (kWgmma) AsLeader([&] { AwaitBoxes(Shared<Mbarrier>() + round); });
  __syncthreads();
}

}  // namespace plait::internal::cuda::tiled
