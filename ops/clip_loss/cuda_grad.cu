// The backward pass. One kernel turns a tile of dot products into their gradients. It stores them
// in the dtype of the features, so that both following products run on tensor cores for half types.
#include "plait/ops/clip_loss/kernels.h"
#include "plait/ops/clip_loss/tiles.cuh"

namespace plait::internal {
namespace cuda::tiled::clip {
namespace {

constexpr int kWarps = kThreads / kWarp;
static_assert(ClipGradKernel::kGpuScaleTerms ==
              kLongestTile / kPatch * (kLongestTile / kPatch) * kWarps);

struct alignas(float2) Softmax {
  __device__ float WeightOf(float logit) const { return BoundedExp(logit - largest); }

  float largest;
  float factor;  // This is half of the pair's weight, divided by the sum of its exponentials.
};

struct SoftmaxTerms {
  __device__ Softmax operator[](int i) const {
    return {largest[i], 0.5F * weights[i] * Reciprocal(sums[i])};
  }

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
  LogitTile tile;
  SoftmaxTerms rows;
  SoftmaxTerms columns;
  bool on_diagonal;
  const float* factor;   // The gradients are multiplied by this before they are stored.
  std::byte* gradients;  // They have room for whole patches.
  float* dscale;         // This is null if dscale is not wanted.
};

// The gradient of logit (i, j) is (w_i P(j | row i) + w_j P(i | column j)) / 2, less w_i on the
// diagonal.
template <class T>
using PatchGradients = PaddedTile<T, kPatch, kPatch, 8>;

// Puts a patch's gradients in shared memory, and returns the thread's part of the scale's gradient.
// `kEdge` is true if the patch is on the diagonal or is partly outside the tile.
template <class T, bool kEdge>
__device__ float Differentiate(const TileGradArguments& a, int row, int column, const Softmax* rows,
                               const Softmax* columns, const Patch& dots) {
  const float scale = *a.tile.scale, stored = *a.factor;
  const int top = Patch::Row(0), left = Patch::Column(0);
  const auto out = TileMemory<PatchGradients<T>>()->From(top, left);
  Pack<float, 2> sums{};
  Patch::ForEachRow([&](int i) {
    const int down = Patch::Row(i, top);
    const Softmax of_row = rows[down];
    // These count columns from the thread's first.
    const int end = row + down < a.tile.rows ? a.tile.columns - column - left : 0;
    const int own = a.on_diagonal && row == column && end > 0 ? down - left : -1;
    const float weight = kEdge && own >= 0 ? a.rows.weights[row + down] : 0;
    Unrolled<Patch::kAcross, 2>([&](int j) {
      const auto pair = PackOf<2>([&](int k) {
        const int across = Patch::Column(j + k, 0);
        const Softmax of_column = columns[left + across];
        const float dot = dots.at[i][j + k], logit = dot * scale;
        float gradient = fmaf(of_row.factor, of_row.WeightOf(logit),
                              of_column.factor * of_column.WeightOf(logit));
        if (kEdge) gradient = across >= end ? 0 : gradient - (across == own ? weight : 0);
        sums[k] = fmaf(gradient, dot, sums[k]);
        return gradient * stored;
      });
      *PacksAt<T, 2>(&out[Patch::Row(i, 0)][Patch::Column(j, 0)]) = pair.template As<T>();
    });
  });
  return sums[0] + sums[1];
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    DifferentiatePatches(const __grid_constant__ TileGradArguments a) {
  const LogitTile& tile = a.tile;
  auto* rows = reinterpret_cast<Softmax*>(TileMemory() + kPatchBytes);
  Softmax* columns = rows + kPatch;
  tile.ForEachPatch<T>([&](int index, int row, int column) {
    const auto own = static_cast<int>(Thread());
    rows[own] = a.rows[std::min(row + own, tile.rows - 1)];
    columns[own] = a.columns[std::min(column + own, tile.columns - 1)];
    const Patch dots = tile.Dots<T>(row, column);
    AwaitTiles<false>();
    const bool edge = row + kPatch > tile.rows || column + kPatch > tile.columns ||
                      (a.on_diagonal && row == column);
    const float part = edge ? Differentiate<T, true>(a, row, column, rows, columns, dots)
                            : Differentiate<T, false>(a, row, column, rows, columns, dots);
    FenceSharedWrites();  // The next patch's features will overwrite these.
    AwaitTiles<false>();

    constexpr int kPack = kVectorBytes / sizeof(T), kAcross = kPatch / kPack;
    const int top = own / kAcross, left = own % kAcross * kPack;
    const auto from = TileMemory<PatchGradients<T>>()->From(top, left);
    Unrolled<kPatch, kThreads / kAcross>([&](int down) {
      Store(PacksAt<T, kPack>(a.gradients, (row + top + down) * tile.stride + column + left),
            Load(PacksAt<T, kPack>(from[down])));
    });
    const float sum = FoldLanes(part, kWarp, Plus());
    if (a.dscale != nullptr && Lane() == 0) a.dscale[index * kWarps + Warp()] += sum;
  });
}

KernelFn PrepareGrad(bool on_diagonal, const Signature& signature, Setup& setup) {
  using enum ClipGradKernel::Input;
  const DType dtype = signature.inputs[kImage].dtype;
  const bool rescales = dtype == DType::kF16;
  LogitTiles tiles(signature, setup);
  // The gradients start the scratch, so in f32 they overwrite their dot products.
  const int64_t range_at = tiles.TileBytes(dtype);
  const int64_t workspace = range_at + kGpuAlignment;

  // Each kind of tile has one product for dimage and one for dtext.
  std::array<std::array<Gemm, 2>, LogitTiles::kKinds> products;
  tiles.PrepareKinds(
      setup, workspace, [&](int kind, const Layout& image, const Layout& text, Layout tile) {
        tile.dtype = dtype;
        for (const int output : {kImage, kText}) {
          if (signature.outputs[output].size() == 0) continue;
          const Layout sums = Layout::Dense(DType::kF32, (output == kImage ? image : text).shape);
          products[kind][output] = PrepareGemm({.a = output == kImage ? tile : tile.Transposed(),
                                                .b = output == kImage ? text : image,
                                                .c = sums,
                                                .has_addend = true,
                                                .has_scales = rescales},
                                               setup, workspace);
        }
      });

  const auto kernel = WithFloatType(dtype, []<class T>(T) { return &DifferentiatePatches<T>; });
  return
      [=, wants_dscale = signature.outputs[2].size() > 0,
       row_bytes = signature.inputs[kImage].shape[1] * SizeOf(DType::kF32)](const Stream& stream) {
        auto* range = stream.scratch<GradientRange>(range_at);
        if (rescales) {
          stream.Launch(ChooseRange, {1, kMostThreads, 1, kTeamBytes},
                        {{stream.input<float>(kRowWeights), stream.input<float>(kColumnWeights)},
                         {tiles.rows(), tiles.columns()},
                         stream.input<float>(kScale),
                         range});
        }
        const auto side = [&](int fold, int weights, int64_t first, int64_t all) {
          const float* largest = stream.input<float>(fold) + first;
          return SoftmaxTerms{largest, largest + all, stream.input<float>(weights) + first};
        };
        const auto differentiate = [&](const LogitTile& tile, int kind, const std::byte* image,
                                       const std::byte* text) {
          std::byte* gradients = stream.scratch();
          stream.Launch(kernel, tile.PatchGrid(2 * sizeof(Softmax) * kPatch),
                        {tile, side(kRows, kRowWeights, tile.first_row, tiles.rows()),
                         side(kColumns, kColumnWeights, tile.first_column, tiles.columns()),
                         on_diagonal && tile.first_row == tile.first_column,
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

}  // namespace
}  // namespace cuda::tiled::clip

cuda::KernelFn ClipGradKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  return cuda::tiled::clip::PrepareGrad(on_diagonal, signature, setup);
}

}  // namespace plait::internal
