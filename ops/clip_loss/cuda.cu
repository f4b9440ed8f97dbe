// The forward pass. One kernel folds each patch of logits along its rows and its columns at once.
// For each strip of tiles, another kernel merges those folds into the running ones.
#include "plait/ops/clip_loss/kernels.h"
#include "plait/ops/clip_loss/tiles.cuh"

namespace plait::internal {
namespace cuda::tiled::clip {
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
  LogitTile tile;
  FoldedSide rows;
  FoldedSide columns;
  float* diagonal;  // This is null unless the tile is on the diagonal.
};

// Folds `kCount` logits of each of some lanes. Four running folds take turns, so none waits for
// another.
template <int kCount, class Logit>
__device__ LogitFold FoldLogits(int lanes, const Logit& logit) {
  const Pack<float, kCount> logits = PackOf<kCount>(logit);
  Pack<float, 4> peaks{{kLowest, kLowest, kLowest, kLowest}}, sums{};
  Unrolled<kCount>([&](int k) { peaks[k % 4] = fmaxf(peaks[k % 4], logits[k]); });
  const float largest = FoldLanes(FoldPack(peaks, Larger()), lanes, Larger());
  Unrolled<kCount>([&](int k) { sums[k % 4] += BoundedExp(logits[k] - largest); });
  return {largest, FoldLanes(FoldPack(sums, Plus()), lanes, Plus())};
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    FoldPatches(const __grid_constant__ FoldArguments a) {
  const LogitTile& tile = a.tile;
  tile.ForEachPatch<T>([&](int /*index*/, int row, int column) {
    Patch logits = tile.Dots<T>(row, column);
    const float scale = *tile.scale;
    logits.ForEach([&](int, int, float& logit) { logit *= scale; });
    tile.ForEachOutside(row, column, logits, [](float& logit) { logit = -kInfinity; });

    LogitFold* row_parts = a.rows.parts + int64_t{tile.first_column + column} / kPatch * tile.rows;
    Patch::ForEachRow([&](int i) {
      const LogitFold fold =
          FoldLogits<Patch::kAcross>(kQuad, [&](int j) { return logits.at[i][j]; });
      const int own = row + Patch::Row(i);
      if (Lane() % kQuad == 0 && own < tile.rows) row_parts[own] = fold;
    });

    const auto& all = Results<kPatch, kPatch>::Of(logits, [](int) { return 0.0F; }).tile;
    const auto own = static_cast<int>(Thread());
    if (column + own >= tile.columns) return;
    a.columns.parts[row / kPatch * a.columns.count + tile.first_column + column + own] =
        FoldLogits<kPatch>(1, [&](int i) { return all.at[i][own]; });
    // The diagonal takes the same rounded logits that were folded, so no loss is negative.
    if (a.diagonal != nullptr && row == column) a.diagonal[row + own] = all.at[own][own];
  });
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

KernelFn PrepareFold(const Signature& signature, Setup& setup) {
  constexpr int64_t kFoldBytes = sizeof(LogitFold);
  LogitTiles tiles(signature, setup);
  const int64_t across = CeilDiv(tiles.columns(), kPatch);
  const int64_t row_parts = tiles.DotBytes();
  const int64_t column_parts = row_parts + across * tiles.tile_rows() * kFoldBytes;
  const int64_t end = column_parts + tiles.tile_rows() / kPatch * tiles.columns() * kFoldBytes;
  tiles.PrepareKinds(setup, RoundUp(end, kGpuAlignment), [](const auto&...) {});
  const auto kernel =
      WithFloatType(signature.inputs[0].dtype, []<class T>(T) { return &FoldPatches<T>; });
  return [=, own = signature.outputs[2].size() > 0](const Stream& stream) {
    for (int64_t row = 0; row < tiles.rows(); row += tiles.tile_rows()) {
      const int64_t rows = std::min(tiles.tile_rows(), tiles.rows() - row);
      float* row_folds = stream.output<float>(0) + row;
      auto* column_folds = stream.output<float>(1);
      FoldArguments a{.rows = {rows, across, stream.scratch<LogitFold>(row_parts), row_folds,
                               row_folds + tiles.rows()},
                      .columns = {tiles.columns(), CeilDiv(rows, kPatch),
                                  stream.scratch<LogitFold>(column_parts), column_folds,
                                  column_folds + tiles.columns()}};
      tiles.ForEachInStrip(stream, row, [&](const LogitTile& tile, const auto&...) {
        a.tile = tile;
        a.diagonal = own && row == tile.first_column ? stream.output<float>(2) + row : nullptr;
        stream.Launch(kernel, tile.PatchGrid(), a);
      });
      constexpr int kTeams = 32;
      stream.Launch(MergePatches, {CeilDiv(rows + tiles.columns(), kTeams), kMergingLanes, kTeams},
                    a);
    }
  };
}

}  // namespace
}  // namespace cuda::tiled::clip

cuda::KernelFn ClipFoldKernel::ForCuda(const Signature& signature, cuda::Setup& setup) {
  return cuda::tiled::clip::PrepareFold(signature, setup);
}

cuda::KernelFn ClipFinishKernel::ForCuda(const Signature& signature, cuda::Setup& /*setup*/) {
  return [count = signature.outputs[0].size()](const cuda::Stream& stream) {
    stream.Launch(cuda::tiled::clip::FinishPairs, cuda::GridFor(count),
                  {count,
                   {stream.input<float>(0), stream.input<float>(1)},
                   stream.input<float>(2),
                   stream.output<float>(0)});
  };
}

}  // namespace plait::internal
