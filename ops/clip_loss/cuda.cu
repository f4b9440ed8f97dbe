// The forward pass. One kernel folds each patch of logits along its rows and its columns at once.
// For each strip of tiles, another kernel merges those folds into the running ones.
#include "plait/ops/clip_loss/kernels.h"
#include "plait/ops/clip_loss/tiles.cuh"
#include "plait/runtime/cuda/math.cuh"

namespace plait::internal {
namespace cuda {
namespace {

// A log-sum-exp is held as its largest term and the sum of exp(logit - largest).
struct alignas(float2) LogitFold {
  float largest;
  float sum;
};

// The folds of the patches for a strip's rows or columns, and the running folds into which they are
// merged.
struct FoldedSide {
  int64_t count;
  int64_t patches;
  LogitFold* parts;  // [patches, count]
  float* largest;
  float* sums;
};

struct FoldArguments {
  Tile tile;
  FoldedSide rows;
  FoldedSide columns;
  float* diagonal;  // This is null unless the tile is on the diagonal.
};

template <int kCount, class Logit>
__device__ LogitFold FoldLogits(int lanes, const Logit& logit) {
  const Pack<float, kCount> logits = PackOf<kCount>(logit);
  const float largest = FoldLanes(fmaxf(FoldPack(logits, Larger()), kLowest), lanes, Larger());
  const auto weights = PackOf<kCount>([&](int k) { return BoundedExp(logits[k] - largest); });
  return {largest, FoldLanes(FoldPack(weights, Plus()), lanes, Plus())};
}

__device__ void FoldPatch(const FoldArguments& a, const Patch& patch) {
  const Tile& tile = a.tile;
  const float scale = *tile.scale;
  const int lane = static_cast<int>(threadIdx.x) % kWarp;
  std::array<LaneRow, kWarpRows> logits = patch.Load(tile, 0);
  const bool whole = patch.Has(tile, kWarpRows - 1, kLaneColumns - 1);
  PLAIT_UNROLLED
  for (int i = 0; i < kWarpRows; ++i) {
    for (int k = 0; k < kLaneColumns; ++k) logits[i][k] *= scale;
    if (whole) continue;
    for (int k = 0; k < kLaneColumns; ++k) {
      logits[i][k] = patch.Has(tile, i, k) ? logits[i][k] : -kInfinity;
    }
  }

  LogitFold* row_parts =
      a.rows.parts + (tile.first_column / kPatchColumns + patch.across) * tile.rows + patch.row;
  PLAIT_UNROLLED
  for (int i = 0; i < kWarpRows; ++i) {
    const LogitFold fold = FoldLogits<kLaneColumns>(kWarp, [&](int k) { return logits[i][k]; });
    if (lane == 0 && patch.row + i < tile.rows) row_parts[i] = fold;
  }
  // The diagonal takes the same rounded logits that were folded, so no loss is negative.
  if (a.diagonal != nullptr && patch.row / kLaneColumns == patch.column / kLaneColumns) {
    PLAIT_UNROLLED
    for (int i = 0; i < kWarpRows; ++i) {
      const float own = patch.row == patch.column ? logits[i][i] : logits[i][kWarpRows + i];
      if (patch.row + i < tile.rows) a.diagonal[patch.row + i] = own;
    }
  }

  // The warps' folds of each column are merged in shared memory, with one thread for each column.
  static_assert(kLaneColumns == 2 * kWarpRows && kPatchWarps == kLaneColumns);
  constexpr int kPitch = kWarp + 2;
  auto* by_warp = Shared<LogitFold>();
  const int warp = static_cast<int>(threadIdx.x) / kWarp;
  PLAIT_UNROLLED
  for (int k = 0; k < kLaneColumns; ++k) {
    by_warp[(warp * kLaneColumns + k) * kPitch + lane] =
        FoldLogits<kWarpRows>(1, [&](int i) { return logits[i][k]; });
  }
  __syncthreads();
  const auto own = static_cast<int>(threadIdx.x);
  const auto folds = PackOf<kPatchWarps>([&](int w) {
    return by_warp[(w * kLaneColumns + own % kLaneColumns) * kPitch + own / kLaneColumns];
  });
  __syncthreads();
  LogitFold fold{kLowest, 0};
  for (int w = 0; w < kPatchWarps; ++w) fold.largest = fmaxf(fold.largest, folds[w].largest);
  for (int w = 0; w < kPatchWarps; ++w) {
    fold.sum = fmaf(folds[w].sum, BoundedExp(folds[w].largest - fold.largest), fold.sum);
  }
  if (const int column = patch.across * kPatchColumns + own; column < tile.columns) {
    a.columns.parts[patch.down * a.columns.count + tile.first_column + column] = fold;
  }
}

constexpr int64_t kFoldSharedBytes = sizeof(LogitFold) * kPatchWarps * kLaneColumns * (kWarp + 2);

__global__ void __launch_bounds__(kPatchWarps* kWarp)
    FoldPatches(const __grid_constant__ FoldArguments a) {
  ForEachPatch(a.tile, [&](const Patch& patch) { FoldPatch(a, patch); });
}

constexpr int kMergingLanes = 8;

__global__ void MergePatches(const __grid_constant__ FoldArguments a) {
  ForEachTask(a.rows.count + a.columns.count, [&](int64_t task, bool active) {
    const FoldedSide& side = task < a.rows.count ? a.rows : a.columns;
    const int64_t i = task < a.rows.count ? task : task - a.rows.count;
    const int64_t patches = active ? side.patches : 0;
    const float before = active ? side.largest[i] : 0;
    float largest = before;
    ForEachInTeam(patches, [&](int64_t p) {
      largest = fmaxf(largest, side.parts[p * side.count + i].largest);
    });
    largest = FoldLanes(largest, kMergingLanes, Larger());
    float sum = 0;
    ForEachInTeam(patches, [&](int64_t p) {
      const LogitFold part = side.parts[p * side.count + i];
      sum = fmaf(part.sum, BoundedExp(part.largest - largest), sum);
    });
    sum = FoldLanes(sum, kMergingLanes, Plus());
    if (!active || threadIdx.x != 0) return;
    side.sums[i] = fmaf(side.sums[i], BoundedExp(before - largest), sum);
    side.largest[i] = largest;
  });
}

struct PairLossArguments {
  int64_t count;
  std::array<const float*, 2> sides;
  const float* diagonal;
  float* losses;
};

__global__ void FinishPairs(const __grid_constant__ PairLossArguments a) {
  ForEachItem(a.count, [&](int64_t i) {
    double loss = 0;
    for (const float* side : a.sides) {
      loss += double{side[i]} - a.diagonal[i] + log(double{side[a.count + i]});
    }
    a.losses[i] = static_cast<float>(loss / 2);
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn ClipFoldKernel::ForCuda(const Signature& signature, cuda::Setup& setup) {
  constexpr int64_t kFoldBytes = sizeof(cuda::LogitFold);
  cuda::LogitTiles tiles(signature);
  const int64_t across = CeilDiv(tiles.columns(), cuda::kPatchColumns);
  const int64_t row_parts = tiles.TileBytes(DType::kF32);
  const int64_t column_parts = row_parts + across * tiles.tile_rows() * kFoldBytes;
  const int64_t end =
      column_parts + tiles.tile_rows() / cuda::kPatchRows * tiles.columns() * kFoldBytes;
  tiles.PrepareKinds(setup, RoundUp(end, kGpuAlignment), [](const auto&...) {});
  return [=, own = signature.outputs[2].size() > 0](const cuda::Stream& stream) {
    for (int64_t row = 0; row < tiles.rows(); row += tiles.tile_rows()) {
      const int64_t rows = std::min(tiles.tile_rows(), tiles.rows() - row);
      float* row_folds = stream.output<float>(0) + row;
      auto* column_folds = stream.output<float>(1);
      cuda::FoldArguments a{.rows = {rows, across, stream.scratch<cuda::LogitFold>(row_parts),
                                     row_folds, row_folds + tiles.rows()},
                            .columns = {tiles.columns(), CeilDiv(rows, cuda::kPatchRows),
                                        stream.scratch<cuda::LogitFold>(column_parts), column_folds,
                                        column_folds + tiles.columns()}};
      tiles.ForEachInStrip(stream, row, [&](const cuda::Tile& tile, const auto&...) {
        a.tile = tile;
        a.diagonal = own && row == tile.first_column ? stream.output<float>(2) + row : nullptr;
        stream.Launch(cuda::FoldPatches, tile.PatchGrid(cuda::kFoldSharedBytes), a);
      });
      constexpr int kTeams = 32;
      stream.Launch(cuda::MergePatches,
                    {CeilDiv(rows + tiles.columns(), kTeams), cuda::kMergingLanes, kTeams}, a);
    }
  };
}

cuda::KernelFn ClipFinishKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) {
  return [count = signature.outputs[0].size()](const cuda::Stream& stream) {
    stream.Launch(cuda::FinishPairs, cuda::GridFor(count),
                  {count,
                   {stream.input<float>(0), stream.input<float>(1)},
                   stream.input<float>(2),
                   stream.output<float>(0)});
  };
}

}  // namespace plait::internal
