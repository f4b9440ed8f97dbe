#include "plait/ops/clip_loss/tiles.h"

#include <algorithm>

#include "plait/ops/clip_loss/kernels.h"
#include "plait/runtime/cpu/machine.h"
#include "plait/runtime/cpu/wavefront.h"
#include "plait/runtime/kernel/sum_order.h"

namespace plait::internal::cpu {
namespace {

int64_t TileSize(const Layout& features) {
  return std::clamp<int64_t>(features.shape[0], 1, kLogitLeaf);
}

const std::byte* RowAt(const std::byte* first, const Layout& matrix, int64_t row) {
  return first + row * matrix.strides[0] * SizeOf(matrix.dtype);
}

}  // namespace

LogitTiles::LogitTiles(const Signature& signature, Pass pass)
    : image_(signature.inputs[0]),
      text_(signature.inputs[1]),
      multiplies_(pass == kForward || signature.inputs[ClipGradKernel::kDots].size() == 0),
      image_gradient_(pass == kBackward && signature.outputs[0].size() > 0),
      text_gradient_(pass == kBackward && signature.outputs[1].size() > 0),
      tile_rows_(TileSize(image_)),
      tile_columns_(TileSize(text_)),
      // The extra vector keeps a column's elements out of each other's cache sets.
      stride_(RoundUp(tile_columns_, kMostLanes) + kMostLanes) {}

int64_t LogitTiles::tile_bytes() const { return (tile_rows_ + 2) * stride_ * SizeOf(DType::kF32); }

LogitTiles::Problems LogitTiles::ProblemsFor(int kind) const {
  const int64_t rows = kind & 1 ? image_.shape[0] % tile_rows_ : tile_rows_;
  const int64_t columns = kind & 2 ? text_.shape[0] % tile_columns_ : tile_columns_;
  if (rows == 0 || columns == 0) return {};
  const Layout image = image_.Slice(0, 0, rows);
  const Layout text = text_.Slice(0, 0, columns);
  const Layout tile{DType::kF32, {rows, columns}, {stride_, 1}};
  Problems problems;
  if (multiplies_) problems[kDots] = {image, text.Transposed(), tile};
  if (image_gradient_) {
    problems[kImageGradient] = {tile, text, Layout::Dense(DType::kF32, image.shape),
                                /*accumulate=*/true};
  }
  if (text_gradient_) {
    problems[kTextGradient] = {tile.Transposed(), image, Layout::Dense(DType::kF32, text.shape),
                               /*accumulate=*/true};
  }
  return problems;
}

int64_t LogitTiles::ScratchBytes(const Signature& signature, Pass pass) {
  const LogitTiles tiles(signature, pass);
  int64_t most = 0;
  for (int kind = 0; kind < Count(tiles.gemms_); ++kind) {
    for (const std::optional<Gemm::Problem>& problem : tiles.ProblemsFor(kind)) {
      if (problem) most = std::max(most, Gemm::ScratchBytes(*problem));
    }
  }
  return tiles.tile_bytes() + most;
}

LogitTiles LogitTiles::Create(const Signature& signature, Pass pass) {
  LogitTiles tiles(signature, pass);
  for (int kind = 0; kind < Count(tiles.gemms_); ++kind) {
    for (int product = 0; const std::optional<Gemm::Problem>& problem : tiles.ProblemsFor(kind)) {
      if (problem) tiles.gemms_[kind][product] = Gemm(*problem);
      ++product;
    }
  }
  return tiles;
}

void LogitTiles::ForEach(const KernelContext& context,
                         absl::FunctionRef<void(const LogitTile&)> visit) const {
  Wavefront(context, 1, CeilDiv(image_.shape[0], tile_rows_),
            CeilDiv(text_.shape[0], tile_columns_), [&](const TileBlock& block, int lane) {
              for (int64_t i = block.first_row; i < block.end_row; ++i) {
                for (int64_t j = block.first_column; j < block.end_column && !context.stopped();
                     ++j) {
                  Visit(context, lane, i * tile_rows_, j * tile_columns_, visit);
                }
              }
            });
}

void LogitTiles::Visit(const KernelContext& context, int lane, int64_t first_row,
                       int64_t first_column,
                       absl::FunctionRef<void(const LogitTile&)> visit) const {
  const int64_t rows = std::min(tile_rows_, image_.shape[0] - first_row);
  const int64_t columns = std::min(tile_columns_, text_.shape[0] - first_column);
  const auto& gemms = gemms_[(rows < tile_rows_ ? 1 : 0) | (columns < tile_columns_ ? 2 : 0)];
  const std::byte* image = RowAt(context.input(0), image_, first_row);
  const std::byte* text = RowAt(context.input(1), text_, first_column);
  std::byte* tile = context.scratch(lane);
  std::byte* scratch = tile + tile_bytes();

  if (multiplies_) gemms[kDots].Run(context, {image, text, tile, scratch});
  float* dots = context.scratch<float>(lane);
  visit({first_row, rows, first_column, columns, dots, stride_, dots + tile_rows_ * stride_});

  const int64_t row_bytes = image_.shape[1] * SizeOf(DType::kF32);
  if (image_gradient_) {
    gemms[kImageGradient].Run(context,
                              {tile, text, context.output(0) + first_row * row_bytes, scratch});
  }
  if (text_gradient_) {
    gemms[kTextGradient].Run(context,
                             {tile, image, context.output(1) + first_column * row_bytes, scratch});
  }
}

}  // namespace plait::internal::cpu
