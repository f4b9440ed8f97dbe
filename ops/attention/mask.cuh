// Reads attention's mask. A launch of its own first summarises each cell of 64 queries by 64 keys,
// so that a sweep skips the tiles that are hidden, and reads the mask only in those that it
// changes.
#pragma once

#include "plait/runtime/cuda/fragments.cuh"
#include "plait/runtime/cuda/indexer.cuh"

namespace plait::internal::cuda::tiled::attention {

inline constexpr int kCell = 64;

// A cell's summary is a set of these.
inline constexpr unsigned kShows = 1, kChanges = 2;

// Calls `visit(bias_of)`, where `bias_of(address)` returns what an element of the mask adds to its
// score.
template <class Visit>
__device__ void WithBias(DType dtype, const Visit& visit) {
  if (dtype == DType::kF32) {
    visit([](const std::byte* at) { return *reinterpret_cast<const float*>(at); });
  } else if (dtype == DType::kF16 || dtype == DType::kBF16) {
    visit([=](const std::byte* at) {
      const uint16_t bits = *reinterpret_cast<const uint16_t*>(at);
      const float from_f16 = __half(__half_raw{bits});
      return dtype == DType::kF16 ? from_f16 : __uint_as_float(uint32_t{bits} << 16);
    });
  } else {
    visit([](const std::byte* at) { return *at == std::byte{} ? 0 : -kInfinity; });
  }
}

struct Mask {
  // The summaries go at this offset of the scratch.
  Mask(const Layout& view, Setup& setup, int64_t offset) : elements(view), scratch_offset(offset) {
    for (int64_t& stride : elements.strides) stride *= SizeOf(view.dtype);
    // The launch would take longer than reading a short mask in every tile.
    if (view.size() == 0 || view.shape[3] <= int64_t{2} * kCell) return;
    const Layout distinct = view.WithoutRepeats(4);
    const Shape& n = distinct.shape;
    const Layout dense =
        Layout::Dense(DType::kU8, {n[0], n[1], CeilDiv(n[2], kCell), CeilDiv(n[3], kCell)});
    setup.NeedScratch(offset + dense.bytes());
    for (int axis = 0; axis < 4; ++axis) cell_counts[axis] = static_cast<int>(dense.shape[axis]);
    cells = Operand(dense.Broadcast({view.shape[0], view.shape[1], CeilDiv(view.shape[2], kCell),
                                     CeilDiv(view.shape[3], kCell)}));
  }

  // Queues the launch that finds the summaries.
  void Start(const Stream& stream, const std::byte* address);

  // Returns the summary of the tile whose corner is at a query and a key.
  template <int kQueries, int kKeys>
  __device__ unsigned Summary(const Corner& corner) const {
    if (cells.rows == 0) return elements.rows == 0 ? kShows : kShows | kChanges;
    unsigned summary = 0;
    Unrolled<kQueries, kCell>([&](int down) {
      Unrolled<kKeys, kCell>([&](int across) {
        const Corner cell{corner.batch, corner.head, corner.row / kCell + down / kCell,
                          corner.column / kCell + across / kCell};
        if (cell.row < cells.rows && cell.column < cells.columns) {
          summary |= *cells.At<uint8_t>(cell);
        }
      });
    });
    // The votes only show the compiler that the result is uniform.
    return (__any_sync(kAllLanes, (summary & kShows) != 0) ? kShows : 0) |
           (__any_sync(kAllLanes, (summary & kChanges) != 0) ? kChanges : 0);
  }

  // Replaces each dot product of a tile by its multiple of `scale` plus its bias. The fragment's
  // rows are keys if `kOwnsKeys`, and otherwise queries. Entries outside the mask get any bias.
  template <bool kOwnsKeys, int kRows, int kColumns>
  __device__ void Apply(const Corner& corner, float scale,
                        Fragment<kRows, kColumns>& scores) const {
    using Scores = Fragment<kRows, kColumns>;
    constexpr int kInFlight = 8;
    const int queries = elements.rows - corner.row, keys = elements.columns - corner.column;
    const int last_row = Clamp(kOwnsKeys ? keys : queries, 1, kRows) - 1;
    const int last_column = Clamp(kOwnsKeys ? queries : keys, 1, kColumns) - 1;
    const int64_t down = elements.strides[kOwnsKeys ? 3 : 2],
                  across = elements.strides[kOwnsKeys ? 2 : 3];
    const std::byte* first = elements.At<std::byte>(corner);
    Unrolled<Scores::kAcross, kInFlight>([&](int j) {
      float biases[kInFlight];
      Scores::ForEachRow([&](int i) {
        if (i == 0 || down != 0) {
          const int column = Scores::Column(j);
          const std::byte* at = first + std::min(Scores::Row(i), last_row) * down +
                                std::min(column, last_column) * across;
          WithBias(elements.dtype, [&](const auto& bias_of) {
            Unrolled<kInFlight>([&](int n) {
              biases[n] = bias_of(at);
              const int step = Scores::Column(n + 1, 0) - Scores::Column(n, 0);
              if (Scores::Column(n + 1, 0) <= last_column - column) at += step * across;
            });
          });
        }
        Unrolled<kInFlight>([&](int n) {
          float& score = scores.at[i][j + n];
          score = fmaf(biases[n] == -kInfinity ? 0 : score, scale, biases[n]);
        });
      });
    });
  }

  Operand elements;                  // Its strides are in bytes.
  Operand cells;                     // It is empty if there are no summaries.
  std::array<int, 4> cell_counts{};  // This is the shape of the cells, without any broadcast.
  int64_t scratch_offset;
};

}  // namespace plait::internal::cuda::tiled::attention
