#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "plait/ops/clip_loss/kernels.h"
#include "plait/ops/clip_loss/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/clip_loss/cpu.cc"
#include <hwy/foreach_target.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

// Nothing reads the copy until the backward pass, so it bypasses the cache.
void KeepTile(const LogitTile& tile, float* kept, int64_t stride) {
  for (int64_t i = 0; i < tile.rows; ++i) {
    Generate(kept + i * stride, tile.columns, /*stream=*/true,
             [dots = tile.dots + i * tile.stride](int64_t j, auto lanes)
                 PLAIT_SIMD { return Read(dots + j, lanes); });
  }
  hwy::FlushStream();
}

// Each pointer is at the tile's first row or column.
void FoldTile(const LogitTile& tile, float scale, float* row_max, float* row_sum, float* column_max,
              float* column_sum) {
  float* new_max = tile.spare;
  float* new_sum = tile.spare + tile.stride;
  std::copy_n(column_max, tile.columns, new_max);
  std::fill_n(new_sum, tile.columns, 0.0F);

  for (int64_t i = 0; i < tile.rows; ++i) {
    float* logits = tile.dots + i * tile.stride;
    Vec largest = Splat(row_max[i]);
    ForEachVector(0, tile.columns, [&](int64_t j, auto lanes) PLAIT_SIMD {
      const Vec logit = hn::Mul(Read(logits + j, lanes), Splat(scale));
      Write(logit, logits + j, lanes);
      Write(hn::Max(Read(new_max + j, lanes), logit), new_max + j, lanes);
      largest = hn::Max(largest, Keep(logit, largest, lanes));
    });
    const float before = std::exchange(row_max[i], hn::ReduceMax(kFloats, largest));
    row_sum[i] *= hn::GetLane(ExpBelow(Splat(before), Splat(row_max[i])));
  }

  for (int64_t i = 0; i < tile.rows; ++i) {
    const float* logits = tile.dots + i * tile.stride;
    const Vec largest = Splat(row_max[i]);
    row_sum[i] += static_cast<float>(SumOf(tile.columns, [&](int64_t j, auto lanes) PLAIT_SIMD {
      const Vec logit = Read(logits + j, lanes);
      const Vec in_column = ExpBelow(logit, Read(new_max + j, lanes));
      Write(hn::Add(Read(new_sum + j, lanes), in_column), new_sum + j, lanes);
      return Keep(ExpBelow(logit, largest), hn::Zero(kFloats), lanes);
    }));
  }

  ForEachVector(0, tile.columns, [&](int64_t j, auto lanes) PLAIT_SIMD {
    const Vec largest = Read(new_max + j, lanes);
    const Vec rescale = ExpBelow(Read(column_max + j, lanes), largest);
    Write(hn::MulAdd(Read(column_sum + j, lanes), rescale, Read(new_sum + j, lanes)),
          column_sum + j, lanes);
    Write(largest, column_max + j, lanes);
  });
}

// Returns exp(logit - largest), flushed to 0 below 1e-20 because subnormals would slow the products
// down.
HWY_INLINE Vec FlushedExp(Vec logit, Vec largest) {
  return hn::IfThenZeroElse(hn::Lt(hn::Sub(logit, largest), Splat(-46)), ExpBelow(logit, largest));
}

// The gradient of logit (i, j) is (w_i P(j | row i) + w_j P(i | column j)) / 2, less w_i on the
// diagonal. This fills the tile with the gradients of `products`, which may be the tile itself, and
// adds each row's dscale.
void DifferentiateTile(const LogitTile& tile, const float* products, int64_t stride, float scale,
                       const SoftmaxTerms& rows, const SoftmaxTerms& columns, bool on_diagonal,
                       float* dscale) {
  const int64_t ahead = 2 * stride * SizeOf(DType::kF32);
  float* column_factor = tile.spare;
  for (int64_t j = 0; j < tile.columns; ++j) {
    column_factor[j] = columns.weights[j] / columns.sums[j];
  }
  for (int64_t i = 0; i < tile.rows; ++i) {
    const float* dots = products + i * stride;
    float* gradients = tile.dots + i * tile.stride;
    const int64_t pair = on_diagonal ? tile.first_row + i - tile.first_column : -1;
    const Vec row_max = Splat(rows.largest[i]);
    const Vec row_factor = Splat(rows.weights[i] / rows.sums[i]);
    const Vec weight = Splat(rows.weights[i]);
    const double dot_sum =
        SumOf(tile.columns, [=, column_max = columns.largest](int64_t j, auto lanes) PLAIT_SIMD {
          PrefetchAt(dots + j, ahead);
          const Vec dot = Read(dots + j, lanes);
          const Vec logit = hn::Mul(dot, Splat(scale));
          const Vec by_column = hn::Mul(Read(column_factor + j, lanes),
                                        FlushedExp(logit, Read(column_max + j, lanes)));
          const Vec both = hn::MulAdd(row_factor, FlushedExp(logit, row_max), by_column);
          const Mask is_pair = hn::Eq(hn::Iota(kFloats, 0), Splat(static_cast<float>(pair - j)));
          const Vec gradient = hn::MulSub(both, Splat(0.5F), hn::IfThenElseZero(is_pair, weight));
          Write(hn::Mul(gradient, Splat(scale)), gradients + j, lanes);
          return Keep(hn::Mul(gradient, dot), hn::Zero(kFloats), lanes);
        });
    if (dscale != nullptr) dscale[i] += static_cast<float>(dot_sum);
  }
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {
namespace cpu {
namespace {

HWY_EXPORT(KeepTile);
HWY_EXPORT(FoldTile);
HWY_EXPORT(DifferentiateTile);

// What the tiles of one launch have in common.
struct LogitBlock {
  LogitBlock(const Signature& signature, const Layout& dots, bool has_diagonal)
      : rows(signature.inputs[0].shape[0]),
        columns(signature.inputs[1].shape[0]),
        kept_stride(dots.size() == 0 ? std::nullopt : std::optional(dots.strides[0])),
        on_diagonal(has_diagonal) {}

  int64_t rows;
  int64_t columns;
  std::optional<int64_t> kept_stride;
  bool on_diagonal;
};

void Fold(const KernelContext& context, const LogitBlock& block, const LogitTile& tile) {
  using K = ClipFoldKernel;
  if (const std::optional<int64_t> stride = block.kept_stride) {
    float* kept = context.output<float>(K::kDots) + tile.first_row * *stride + tile.first_column;
    HWY_DYNAMIC_DISPATCH(KeepTile)(tile, kept, *stride);
  }
  float* by_row = context.output<float>(K::kRows) + tile.first_row;
  float* by_column = context.output<float>(K::kColumns) + tile.first_column;
  HWY_DYNAMIC_DISPATCH(FoldTile)(tile, *context.input<float>(2), by_row, by_row + block.rows,
                                 by_column, by_column + block.columns);
  // The diagonal takes the same rounded logits that were folded, so no loss is negative.
  for (int64_t i = 0; block.on_diagonal && i < tile.rows; ++i) {
    const int64_t j = tile.first_row + i - tile.first_column;
    if (j >= 0 && j < tile.columns) {
      context.output<float>(K::kDiagonal)[tile.first_row + i] = tile.dots[i * tile.stride + j];
    }
  }
}

void Differentiate(const KernelContext& context, const LogitBlock& block, const LogitTile& tile,
                   bool wants_dscale) {
  using K = ClipGradKernel;
  const auto side = [&](K::Input fold, K::Input weights, int64_t first, int64_t count) {
    return SoftmaxTerms{context.input<float>(fold) + first,
                        context.input<float>(fold) + count + first,
                        context.input<float>(weights) + first};
  };
  const int64_t stride = block.kept_stride.value_or(tile.stride);
  const float* dots = block.kept_stride ? context.input<float>(K::kDots) + tile.first_row * stride +
                                              tile.first_column
                                        : tile.dots;
  HWY_DYNAMIC_DISPATCH(DifferentiateTile)(
      tile, dots, stride, *context.input<float>(K::kScale),
      side(K::kRows, K::kRowWeights, tile.first_row, block.rows),
      side(K::kColumns, K::kColumnWeights, tile.first_column, block.columns), block.on_diagonal,
      wants_dscale ? context.output<float>(2) + tile.first_row : nullptr);
}

}  // namespace
}  // namespace cpu

using cpu::LogitTile;
using cpu::LogitTiles;

int64_t ClipFoldKernel::ScratchBytes(const Signature& signature) {
  return LogitTiles::ScratchBytes(signature, LogitTiles::kForward);
}

KernelFn ClipFoldKernel::ForCpu(const Signature& signature) {
  const LogitTiles tiles = LogitTiles::Create(signature, LogitTiles::kForward);
  const cpu::LogitBlock block(signature, signature.outputs[kDots],
                              signature.outputs[kDiagonal].size() > 0);
  return [tiles, block](const KernelContext& context) {
    tiles.ForEach(context, [&](const LogitTile& tile) { cpu::Fold(context, block, tile); });
  };
}

KernelFn ClipFinishKernel::ForCpu(const Signature& signature) {
  return [count = signature.outputs[0].size()](const KernelContext& context) {
    for (int64_t i = 0; i < count; ++i) {
      double loss = 0;
      for (const int side : {0, 1}) {
        const double largest = context.input<float>(side)[i];
        const double log_sum = std::log(double{context.input<float>(side)[count + i]});
        loss += largest - context.input<float>(2)[i] + log_sum;
      }
      context.output<float>(0)[i] = static_cast<float>(loss / 2);
    }
  };
}

int64_t ClipGradKernel::ScratchBytes(const Signature& signature) {
  return LogitTiles::ScratchBytes(signature, LogitTiles::kBackward);
}

KernelFn ClipGradKernel::ForCpu(const Signature& signature) const {
  const LogitTiles tiles = LogitTiles::Create(signature, LogitTiles::kBackward);
  const cpu::LogitBlock block(signature, signature.inputs[kDots], on_diagonal);
  return
      [tiles, block, wants_dscale = signature.outputs[2].size() > 0](const KernelContext& context) {
        tiles.ForEach(context, [&](const LogitTile& tile) {
          cpu::Differentiate(context, block, tile, wants_dscale);
        });
      };
}

}  // namespace plait::internal
#endif
