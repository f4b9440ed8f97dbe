// A GPU computes the logits in tiles. cuBLASLt writes a tile of dot products to the scratch buffer,
// and a kernel then reads it from the L2 cache. Each thread block takes one patch of the tile.
#pragma once

#include <array>

#include "plait/runtime/cuda/gemm.h"
#include "plait/runtime/cuda/indexer.cuh"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal::cuda {

// At this size, the dot products and their gradients take 24 MiB of L2 cache. An A100 has 40 MiB,
// and an H100 has 50.
inline constexpr int64_t kLongestTile = 2048;

// Each warp of a block has a few rows of its patch, and each lane a few columns of those.
inline constexpr int kPatchWarps = 8;
inline constexpr int kWarpRows = 4;
inline constexpr int kLaneColumns = 8;
inline constexpr int kPatchRows = kPatchWarps * kWarpRows;
inline constexpr int kPatchColumns = kWarp * kLaneColumns;

using LaneRow = Pack<float, kLaneColumns>;

struct Tile {
  Grid PatchGrid(int64_t shared_bytes = 0) const {
    return {CeilDiv(rows, kPatchRows) * across, kPatchWarps * kWarp, 1, shared_bytes};
  }

  int64_t first_row, first_column;
  int rows, columns;
  int stride;
  int across;  // This is the width of the tile in patches.
  Divisor by_across;
  float* dots;
  const float* scale;
};

// A thread's part of a patch.
struct Patch {
  // Returns the dot products, with `outside` for the positions outside the tile.
  __device__ std::array<LaneRow, kWarpRows> Load(const Tile& tile, float outside) const {
    const float* first = tile.dots + (row * tile.stride + column);
    std::array<LaneRow, kWarpRows> dots;
    if (row + kWarpRows <= tile.rows && column + kLaneColumns <= tile.columns) {
      PLAIT_UNROLLED
      for (int i = 0; i < kWarpRows; ++i) {
        dots[i] = *PacksAt<float, kLaneColumns>(first, int64_t{i} * tile.stride);
      }
      return dots;
    }
    PLAIT_UNROLLED
    for (int i = 0; i < kWarpRows; ++i) {
      dots[i] = PackOf<kLaneColumns>(
          [&](int k) { return Has(tile, i, k) ? first[i * tile.stride + k] : outside; });
    }
    return dots;
  }

  __device__ bool Has(const Tile& tile, int i, int k) const {
    return row + i < tile.rows && column + k < tile.columns;
  }

  int index, down, across;
  int row, column;  // These are the thread's first row and column within the tile.
};

template <class Visit>
__device__ void ForEachPatch(const Tile& tile, const Visit& visit) {
  const int patches = (tile.rows + kPatchRows - 1) / kPatchRows * tile.across;
  const auto thread = static_cast<int>(threadIdx.x);
  ForEachTask(patches, [&](int64_t task, bool /*active*/) {
    const auto down = static_cast<int>(task / tile.by_across);
    const int across = static_cast<int>(task) - down * tile.across;
    visit(Patch{static_cast<int>(task), down, across,
                down * kPatchRows + thread / kWarp * kWarpRows,
                across * kPatchColumns + thread % kWarp * kLaneColumns});
  });
}

// The tiles of the product of a stream's first two inputs, image and text.
class LogitTiles {
 public:
  // All tiles of one kind have the same shape.
  static constexpr int kKinds = 4;

  explicit LogitTiles(const Signature& signature)
      : image_(signature.inputs[0]),
        text_(signature.inputs[1]),
        tile_rows_(TileSize(rows())),
        tile_columns_(TileSize(columns())) {}

  int64_t rows() const { return image_.shape[0]; }
  int64_t columns() const { return text_.shape[0]; }
  int64_t tile_rows() const { return tile_rows_; }
  int64_t TileBytes(DType dtype) const { return tile_rows_ * tile_columns_ * SizeOf(dtype); }

  // Prepares the GEMMs of the dot products. The tile is at the start of the scratch buffer, and
  // their workspace is at offset `workspace`. It also calls `prepare(kind, image, text, dots)` with
  // the layouts of each kind of tile.
  template <class Prepare>
  void PrepareKinds(Setup& setup, int64_t workspace, const Prepare& prepare) {
    setup.NeedScratch(workspace);
    for (int kind = 0; kind < kKinds; ++kind) {
      const Layout image = image_.Slice(0, 0,
                                        kind & 1              ? rows() % tile_rows_
                                        : rows() < tile_rows_ ? 0
                                                              : tile_rows_);
      const Layout text = text_.Slice(0, 0,
                                      kind & 2                    ? columns() % tile_columns_
                                      : columns() < tile_columns_ ? 0
                                                                  : tile_columns_);
      const Layout dots{DType::kF32, {image.shape[0], text.shape[0]}, {tile_columns_, 1}};
      if (dots.size() == 0) continue;
      dots_[kind] = PrepareGemm({image, text.Transposed(), dots}, setup, workspace);
      prepare(kind, image, text, dots);
    }
  }

  // Computes the tiles of the strip that starts at `row`, and calls `visit(tile, kind, image,
  // text)` after each.
  template <class Visit>
  void ForEachInStrip(const Stream& stream, int64_t row, const Visit& visit) const {
    for (int64_t column = 0; column < columns() && !stream.stopped(); column += tile_columns_) {
      const int64_t width = std::min(tile_columns_, columns() - column);
      const int64_t across = CeilDiv(width, kPatchColumns);
      const Tile tile{row,
                      column,
                      static_cast<int>(std::min(tile_rows_, rows() - row)),
                      static_cast<int>(width),
                      static_cast<int>(tile_columns_),
                      static_cast<int>(across),
                      Divisor(across),
                      stream.scratch<float>(),
                      stream.input<float>(2)};
      const int kind = (tile.rows < tile_rows_ ? 1 : 0) | (width < tile_columns_ ? 2 : 0);
      const std::byte* image = stream.input(0) + row * image_.strides[0] * SizeOf(image_.dtype);
      const std::byte* text = stream.input(1) + column * text_.strides[0] * SizeOf(text_.dtype);
      dots_[kind](stream, {image, text, stream.scratch()});
      visit(tile, kind, image, text);
    }
  }

 private:
  // The tiles are about equal. Their size is a multiple of the alignment, so each is as aligned as
  // the first.
  static int64_t TileSize(int64_t count) {
    static_assert(kGpuAlignment % kPatchColumns == 0);
    return RoundUp(count == 0 ? 1 : CeilDiv(count, CeilDiv(count, kLongestTile)), kGpuAlignment);
  }

  Layout image_;
  Layout text_;
  int64_t tile_rows_;
  int64_t tile_columns_;
  // The index has bit 0 set for a tile with fewer rows than the others, and bit 1 for one with
  // fewer columns.
  std::array<Gemm, kKinds> dots_;
};

}  // namespace plait::internal::cuda
