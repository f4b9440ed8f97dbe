// Copies between layouts that have different fastest axes. Each tile is read along one axis,
// transposed in shared memory, and written along the other.
#include "plait/runtime/cuda/convert.h"
#include "plait/runtime/cuda/indexer.cuh"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal::cuda {
namespace {

constexpr int kTransposeSide = 64;
constexpr int kTransposeThreads = 256;

// The source has `rows` of contiguous `columns`, and the target the reverse.
struct TransposeArguments {
  int64_t rows, columns;
  int64_t from_pitch, to_pitch;
  int64_t tiles, down, across;
  Divisor by_down, by_across;
  Indexer<2> matrices;
  const std::byte* from;
  std::byte* to;
};

// A word of padding spreads each column over the banks.
template <class Bits>
constexpr int kTransposePitch = kTransposeSide + (sizeof(Bits) < 4 ? 4 / sizeof(Bits) : 1);

template <class Bits, int kWidth>
__global__ void __launch_bounds__(kTransposeThreads)
    TransposeTiles(const __grid_constant__ TransposeArguments a) {
  constexpr int kPacksInLine = kTransposeSide / kWidth;
  constexpr int kLinesAtOnce = kTransposeThreads / kPacksInLine;
  constexpr int kPasses = kTransposeSide / kLinesAtOnce;
  constexpr int kPitch = kTransposePitch<Bits>;
  const int line = static_cast<int>(threadIdx.x) / kPacksInLine;
  const int along = static_cast<int>(threadIdx.x) % kPacksInLine * kWidth;
  Bits* tile = Shared<Bits>();

  ForEachTask(a.tiles, [&](int64_t task, bool /*real*/) {
    const int64_t band = task / a.by_across;
    const int64_t matrix = band / a.by_down;
    const int64_t row = (band - matrix * a.down) * kTransposeSide;
    const int64_t column = (task - band * a.across) * kTransposeSide;
    const auto rows = static_cast<int>(std::min<int64_t>(a.rows - row, kTransposeSide));
    const auto columns = static_cast<int>(std::min<int64_t>(a.columns - column, kTransposeSide));
    const auto starts = a.matrices(matrix);

    std::array<Pack<Bits, kWidth>, kPasses> loaded{};
    PLAIT_UNROLLED
    for (int pass = 0; pass < kPasses; ++pass) {
      if (const int i = line + pass * kLinesAtOnce; i < rows && along < columns) {
        loaded[pass] = Load(
            PacksAt<Bits, kWidth>(a.from, starts[0] + (row + i) * a.from_pitch + column + along));
      }
    }
    PLAIT_UNROLLED
    for (int pass = 0; pass < kPasses; ++pass) {
      for (int k = 0; k < kWidth; ++k) {
        tile[(line + pass * kLinesAtOnce) * kPitch + along + k] = loaded[pass][k];
      }
    }
    __syncthreads();
    PLAIT_UNROLLED
    for (int pass = 0; pass < kPasses; ++pass) {
      if (const int j = line + pass * kLinesAtOnce; j < columns && along < rows) {
        Store(PacksAt<Bits, kWidth>(a.to, starts[1] + (column + j) * a.to_pitch + row + along),
              PackOf<kWidth>([&](int k) { return tile[(along + k) * kPitch + j]; }));
      }
    }
    __syncthreads();
  });
}

// `from` and `to` are batches of matrices, each with dense rows.
template <class Bits>
Conversion TransposingAs(const Layout& from, const Layout& to) {
  constexpr int kWidth = kVectorBytes / sizeof(Bits);
  TransposeArguments a{.rows = to.shape.back(),
                       .columns = from.shape.back(),
                       .from_pitch = from.strides.end()[-2],
                       .to_pitch = to.strides.end()[-2]};
  const std::array batches = {from.Leading(from.rank() - 2), to.Leading(to.rank() - 2)};
  a.matrices = Indexer<2>(batches);
  a.by_down = Divisor(a.down = CeilDiv(a.rows, kTransposeSide));
  a.by_across = Divisor(a.across = CeilDiv(a.columns, kTransposeSide));
  a.tiles = batches[0].size() * a.down * a.across;
  const bool packed = a.rows % kWidth == 0 && a.columns % kWidth == 0 && IsPacked(from, kWidth) &&
                      IsPacked(to, kWidth);
  return [a, kernel = packed ? TransposeTiles<Bits, kWidth> : TransposeTiles<Bits, 1>](
             const Stream& stream, const std::byte* source, std::byte* target) {
    TransposeArguments bound = a;
    bound.from = source;
    bound.to = target;
    stream.Launch(
        kernel,
        {a.tiles, kTransposeThreads, 1, sizeof(Bits) * kTransposeSide * kTransposePitch<Bits>},
        bound);
  };
}

}  // namespace

Conversion Transposing(const Layout& from, const Layout& to) {
  constexpr int64_t kShortestSide = 8;  // With fewer, nearly all of a tile would be empty.
  const std::vector<Layout> sides = MergeAxes(std::array{from, to});
  const auto fastest = [](const Layout& side) {
    return static_cast<int>(std::ranges::find(side.strides, 1) - side.strides.begin());
  };
  const int rank = sides[0].rank();
  const int read = fastest(sides[0]);
  const int written = fastest(sides[1]);
  if (from.dtype != to.dtype || read == written || std::max(read, written) == rank ||
      sides[0].strides[written] == 0 ||
      std::min(sides[0].shape[read], sides[0].shape[written]) < kShortestSide) {
    return nullptr;
  }
  std::vector<int> axes;
  for (int axis = 0; axis < rank; ++axis) {
    if (axis != read && axis != written) axes.push_back(axis);
  }
  axes.insert(axes.end(), {written, read});
  return WithBits(SizeOf(to.dtype), [&]<class Bits>(Bits) {
    return TransposingAs<Bits>(sides[0].Permute(axes), sides[1].Permute(axes).Transposed());
  });
}

}  // namespace plait::internal::cuda
