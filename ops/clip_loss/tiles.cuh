// A GPU takes the logits a tile at a time, and each block takes one patch of the tile. In a half
// type the block multiplies the features itself, so the dot products never leave its registers. In
// f32, cuBLASLt writes the tile's to the scratch buffer.
#pragma once

#include <array>

#include "plait/runtime/cuda/fragments.cuh"
#include "plait/runtime/cuda/gemm.h"

namespace plait::internal::cuda::tiled::clip {

// At these sizes a tile takes 32 MiB in a half type and 16 MiB in f32, and so fits in the L2 cache.
inline constexpr int64_t kLongestTile = 4096, kLongestF32Tile = 2048;
inline constexpr int kPatch = 128;
static_assert(kPatch == kThreads, "a thread may take a row or a column of the patch");

template <class T>
inline constexpr bool kWgmma = kHasWgmma && kIsHalf<T>;

using Patch = Fragment<kPatch, kPatch>;

// Holds 64 features of a patch's rows and columns. One stage is multiplied while two arrive.
template <class T>
struct Stage {
  SwizzledTile<T, kPatch, 64> image, text;
};

// The stages take this much shared memory. A patch's `Results` take their place.
inline constexpr int64_t kPatchBytes = kRounds * sizeof(Stage<__half>);
static_assert(sizeof(Results<kPatch, kPatch>) <= kPatchBytes);

struct LogitTile {
  Grid PatchGrid(int64_t more_bytes = 0) const {
    return {CeilDiv(rows, kPatch) * CeilDiv(columns, kPatch), kThreads, 1,
            kBarrierBytes + kPatchBytes + more_bytes};
  }

  // Calls `visit(index, row, column)` with each of this block's patches, and its corner in the
  // tile.
  template <class T, class Visit>
  __device__ void ForEachPatch(const Visit& visit) const {
    InitTiles<kWgmma<T>>();
    const int across = (columns + kPatch - 1) / kPatch;
    ForEachBlockTask(int64_t{(rows + kPatch - 1) / kPatch} * across, [&](int64_t task) {
      const auto index = static_cast<int>(task);
      AwaitTiles<false>();  // The last patch's results may still be in use.
      visit(index, index / across * kPatch, index % across * kPatch);
    });
  }

  // Returns a patch's dot products. Those outside the tile are 0.
  template <class T>
  __device__ Patch Dots(int row, int column) const {
    Patch patch;
    if constexpr (kIsHalf<T>) {
      auto* stages = TileMemory<Stage<T>>();
      const auto fetch = [&](int feature, int stage) {
        if (feature >= image.columns) return;
        Fetch<kWgmma<T>>(stages[stage].image, image, {0, 0, first_row + row, feature}, stage);
        Fetch<kWgmma<T>>(stages[stage].text, text, {0, 0, first_column + column, feature}, stage);
      };
      fetch(0, 0);
      __pipeline_commit();
      fetch(64, 1);
      PLAIT_ROLLED
      for (int feature = 0, stage = 0; feature < image.columns; feature += 64) {
        AwaitTiles<kWgmma<T>, 1>(stage);
        AddDots<kWgmma<T>>(stages[stage].image, stages[stage].text, patch,
                           [&] { fetch(feature + 128, stage == 0 ? kRounds - 1 : stage - 1); });
        stage = stage == kRounds - 1 ? 0 : stage + 1;
      }
    } else {
      const int top = row + Patch::Row(0), left = column + Patch::Column(0);
      const float* first = dots + (top * stride + left);
      patch.ForEach([&](int i, int j, float& dot) {
        const int down = Patch::Row(i, 0), across = Patch::Column(j, 0);
        if (top + down < rows && left + across < columns) dot = first[down * stride + across];
      });
    }
    return patch;
  }

  // Calls `visit(value)` for the thread's entries of a patch that are outside the tile.
  template <class Visit>
  __device__ void ForEachOutside(int row, int column, Patch& patch, const Visit& visit) const {
    if (row + kPatch <= rows && column + kPatch <= columns) return;
    const int down = rows - row - Patch::Row(0), across = columns - column - Patch::Column(0);
    patch.ForEach([&](int i, int j, float& value) {
      if (Patch::Row(i, 0) >= down || Patch::Column(j, 0) >= across) visit(value);
    });
  }

  Factor image, text;  // These are whole, and not only the tile's rows.
  int first_row, first_column;
  int rows, columns;
  int stride;
  const float* dots;
  const float* scale;
};

inline Layout AsOperand(const Layout& matrix) {
  return matrix.Broadcast({1, 1, matrix.shape[0], matrix.shape[1]});
}

// The tiles of the product of a stream's first two inputs, image and text.
class LogitTiles {
 public:
  // All tiles of one kind have the same shape.
  static constexpr int kKinds = 4;

  LogitTiles(const Signature& signature, Setup& setup)
      : image_(signature.inputs[0]),
        text_(signature.inputs[1]),
        whole_{Factor(AsOperand(image_)), Factor(AsOperand(text_))},
        tile_rows_(TileSize(rows())),
        tile_columns_(TileSize(columns())) {
    setup.LimitAxes(signature, kLongestAxis);
  }

  int64_t rows() const { return image_.shape[0]; }
  int64_t columns() const { return text_.shape[0]; }
  int64_t tile_rows() const { return tile_rows_; }
  int64_t TileBytes(DType dtype) const { return tile_rows_ * tile_columns_ * SizeOf(dtype); }
  int64_t DotBytes() const { return IsHalf(image_.dtype) ? 0 : TileBytes(DType::kF32); }

  // Prepares any GEMMs of the dot products. Those take `DotBytes` at the start of the scratch
  // buffer, and their workspace is at offset `workspace`. It also calls `prepare(kind, image, text,
  // dots)` with the layouts of each kind of tile.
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
      if (DotBytes() > 0) {
        dots_[kind] = PrepareGemm({image, text.Transposed(), dots}, setup, workspace);
      }
      prepare(kind, image, text, dots);
    }
  }

  // Computes the tiles of the strip that starts at `row`, and calls `visit(tile, kind, image,
  // text)` after each.
  template <class Visit>
  void ForEachInStrip(const Stream& stream, int64_t row, const Visit& visit) const {
    LogitTile tile{.image = whole_[0],
                   .text = whole_[1],
                   .first_row = static_cast<int>(row),
                   .rows = static_cast<int>(std::min(tile_rows_, rows() - row)),
                   .stride = static_cast<int>(tile_columns_),
                   .dots = stream.scratch<float>(),
                   .scale = stream.input<float>(2)};
    tile.image.Bind(stream, stream.input(0));
    tile.text.Bind(stream, stream.input(1));
    for (int64_t column = 0; column < columns() && !stream.stopped(); column += tile_columns_) {
      const int64_t width = std::min(tile_columns_, columns() - column);
      tile.first_column = static_cast<int>(column);
      tile.columns = static_cast<int>(width);
      const int kind = (tile.rows < tile_rows_ ? 1 : 0) | (width < tile_columns_ ? 2 : 0);
      const std::byte* image = stream.input(0) + row * image_.strides[0] * SizeOf(image_.dtype);
      const std::byte* text = stream.input(1) + column * text_.strides[0] * SizeOf(text_.dtype);
      if (dots_[kind]) dots_[kind](stream, {image, text, stream.scratch()});
      visit(tile, kind, image, text);
    }
  }

 private:
  // The tiles are about equal. Their size is a multiple of the alignment, so each is as aligned as
  // the first.
  int64_t TileSize(int64_t count) const {
    static_assert(kGpuAlignment % kPatch == 0);
    const int64_t longest = IsHalf(image_.dtype) ? kLongestTile : kLongestF32Tile;
    return RoundUp(count == 0 ? 1 : CeilDiv(count, CeilDiv(count, longest)), kGpuAlignment);
  }

  Layout image_;
  Layout text_;
  std::array<Factor, 2> whole_;
  int64_t tile_rows_;
  int64_t tile_columns_;
  // The index has bit 0 set for a tile with fewer rows than the others, and bit 1 for one with
  // fewer columns.
  std::array<Gemm, kKinds> dots_;
};

}  // namespace plait::internal::cuda::tiled::clip
