// The backward pass. One kernel turns a tile of dot products into their gradients. It stores them
// in the dtype of the features, so that both following products run on tensor cores for half types.
#include "plait/ops/clip_loss/kernels.h"
#include "plait/ops/clip_loss/tiles.cuh"
#include "plait/runtime/cuda/math.cuh"

namespace plait::internal {
namespace cuda {
namespace {

static_assert(ClipGradKernel::kGpuScaleTerms ==
              kLongestTile / kPatchRows * (kLongestTile / kPatchColumns) * kPatchWarps);

struct SoftmaxTerms {
  // Returns half of the pair's weight, divided by the sum of its exponentials.
  __device__ float Factor(int i) const { return 0.5F * weights[i] * Reciprocal(sums[i]); }

  const float* largest;
  const float* sums;
  const float* weights;
};

// The gradients of a large batch would underflow in f16. So they are multiplied by a power of two
// that puts the largest possible one near the top of its range, and the products undo that.
struct GradientRange {
  std::array<float, 2> product_scales;
  float gradient_scale;
};

struct RangeArguments {
  std::array<const float*, 2> weights;
  std::array<int64_t, 2> counts;
  const float* scale;
  GradientRange* range;
};

__global__ void ChooseRange(const __grid_constant__ RangeArguments a) {
  float largest = 0;
  for (int side = 0; side < 2; ++side) {
    ForEachInTeam(a.counts[side],
                  [&](int64_t i) { largest = fmaxf(largest, fabsf(a.weights[side][i])); });
  }
  int exponent = 0;
  frexpf(FoldTeam(largest, Larger()), &exponent);
  const int bits = std::min(14 - exponent, 100);
  if (threadIdx.x == 0) *a.range = {{ldexpf(*a.scale, -bits), 1}, ldexpf(1, bits)};
}

struct TileGradArguments {
  Tile tile;
  SoftmaxTerms rows;
  SoftmaxTerms columns;
  bool on_diagonal;
  const float* factor;  // The gradients are multiplied by this before they are stored.
  std::byte* gradients;
  float* dscale;  // This is null if dscale is not wanted.
};

// The gradient of logit (i, j) is (w_i P(j | row i) + w_j P(i | column j)) / 2, less w_i on the
// diagonal.
template <class T>
__global__ void __launch_bounds__(kPatchWarps* kWarp)
    DifferentiatePatches(const __grid_constant__ TileGradArguments a) {
  const Tile& tile = a.tile;
  const float scale = *tile.scale;
  const float stored = *a.factor;
  ForEachPatch(tile, [&](const Patch& patch) {
    const std::array<LaneRow, kWarpRows> dots = patch.Load(tile, 0);
    const auto column = [&](int k) { return std::min(patch.column + k, tile.columns - 1); };
    const auto largest = PackOf<kLaneColumns>([&](int k) { return a.columns.largest[column(k)]; });
    const auto factors = PackOf<kLaneColumns>([&](int k) { return a.columns.Factor(column(k)); });
    float dot_sum = 0;
    PLAIT_UNROLLED
    for (int i = 0; i < kWarpRows; ++i) {
      const int row = patch.row + i;
      if (!patch.Has(tile, i, 0)) break;
      const float row_largest = a.rows.largest[row];
      const float row_factor = a.rows.Factor(row);
      LaneRow gradients = PackOf<kLaneColumns>([&](int k) {
        const float logit = dots[i][k] * scale;
        return fmaf(row_factor, BoundedExp(logit - row_largest),
                    factors[k] * BoundedExp(logit - largest[k]));
      });
      const bool crosses = a.on_diagonal && row / kLaneColumns == patch.column / kLaneColumns;
      if (crosses || !patch.Has(tile, i, kLaneColumns - 1)) {
        const float weight = crosses ? a.rows.weights[row] : 0;
        for (int k = 0; k < kLaneColumns; ++k) {
          gradients[k] =
              patch.Has(tile, i, k) ? gradients[k] - (k == row % kLaneColumns ? weight : 0) : 0;
        }
      }
      dot_sum += Dot(gradients, dots[i]);
      *PacksAt<T, kLaneColumns>(a.gradients, row * tile.stride + patch.column) =
          PackOf<kLaneColumns>([&](int k) { return gradients[k] * stored; }).template As<T>();
    }
    dot_sum = FoldLanes(dot_sum, kWarp, Plus());
    if (a.dscale != nullptr && threadIdx.x % kWarp == 0) {
      a.dscale[patch.index * kPatchWarps + threadIdx.x / kWarp] += dot_sum;
    }
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn ClipGradKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const DType dtype = signature.inputs[kImage].dtype;
  const bool rescales = dtype == DType::kF16;
  cuda::LogitTiles tiles(signature);
  // In f32, the gradients overwrite their dot products.
  const int64_t gradients_at = IsHalf(dtype) ? tiles.TileBytes(DType::kF32) : 0;
  const int64_t range_at = gradients_at + tiles.TileBytes(dtype);
  const int64_t workspace = range_at + kGpuAlignment;

  // Each kind of tile has one product for dimage and one for dtext.
  std::array<std::array<cuda::Gemm, 2>, cuda::LogitTiles::kKinds> products;
  tiles.PrepareKinds(
      setup, workspace, [&](int kind, const Layout& image, const Layout& text, Layout tile) {
        tile.dtype = dtype;
        for (const int output : {kImage, kText}) {
          if (signature.outputs[output].size() == 0) continue;
          const Layout sums = Layout::Dense(DType::kF32, (output == kImage ? image : text).shape);
          products[kind][output] =
              cuda::PrepareGemm({.a = output == kImage ? tile : tile.Transposed(),
                                 .b = output == kImage ? text : image,
                                 .c = sums,
                                 .has_addend = true,
                                 .has_scales = rescales},
                                setup, workspace);
        }
      });

  const auto kernel =
      cuda::WithFloatType(dtype, []<class T>(T) { return &cuda::DifferentiatePatches<T>; });
  return [=, diagonal = on_diagonal, wants_dscale = signature.outputs[2].size() > 0,
          row_bytes =
              signature.inputs[kImage].shape[1] * SizeOf(DType::kF32)](const cuda::Stream& stream) {
    auto* range = stream.scratch<cuda::GradientRange>(range_at);
    if (rescales) {
      stream.Launch(cuda::ChooseRange, {1, cuda::kMostThreads, 1, cuda::kTeamBytes},
                    {{stream.input<float>(kRowWeights), stream.input<float>(kColumnWeights)},
                     {tiles.rows(), tiles.columns()},
                     stream.input<float>(kScale),
                     range});
    }
    const auto side = [&](Input fold, Input weights, int64_t first, int64_t all) {
      const float* largest = stream.input<float>(fold) + first;
      return cuda::SoftmaxTerms{largest, largest + all, stream.input<float>(weights) + first};
    };
    const auto differentiate = [&](const cuda::Tile& tile, int kind, const std::byte* image,
                                   const std::byte* text) {
      std::byte* gradients = stream.scratch(gradients_at);
      stream.Launch(kernel, tile.PatchGrid(),
                    {tile, side(kRows, kRowWeights, tile.first_row, tiles.rows()),
                     side(kColumns, kColumnWeights, tile.first_column, tiles.columns()),
                     diagonal && tile.first_row == tile.first_column,
                     rescales ? &range->gradient_scale : tile.scale, gradients,
                     wants_dscale ? stream.output<float>(2) : nullptr});
      for (const int output : {kImage, kText}) {
        if (!products[kind][output]) continue;
        std::byte* sums = stream.output(output) +
                          (output == kImage ? tile.first_row : tile.first_column) * row_bytes;
        products[kind][output](stream,
                               {gradients, output == kImage ? text : image, sums, sums, nullptr,
                                rescales ? range->product_scales.data() : nullptr});
      }
    };
    for (int64_t row = 0; row < tiles.rows(); row += tiles.tile_rows()) {
      tiles.ForEachInStrip(stream, row, differentiate);
    }
  };
}

}  // namespace plait::internal
