#include "plait/ops/quantize/kernels.h"
#include "plait/runtime/cuda/gemm.h"
#include "plait/runtime/cuda/indexer.cuh"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda::quantized {
namespace {

// A thread takes the bytes of a word together, and the words of this many rows.
constexpr int kQuad = 4;

template <int kCount>
__device__ Pack<float, kCount> ScalesAt(const QuantizedMatrix& w, int64_t index) {
  const auto read = [&]<class T>(T) {
    return PacksAt<T, kCount>(w.scales, index)->template As<float>();
  };
  if (w.scale_type == DType::kBF16) return read(__nv_bfloat16());
  return w.scale_type == DType::kF32 ? read(float()) : read(__half());
}

// Returns 2^23 plus byte k of a word, without a conversion, which is a slow instruction.
__device__ float Lifted(uint32_t word, int k = 0) {
  return __uint_as_float(__byte_perm(word, 0x4B000000U, 0x7440 + k));
}

__device__ float LiftedZeroPoint(const QuantizedMatrix& w, int64_t index) {
  return Lifted(w.zero_points[w.one_zero_point ? 0 : index]);
}

// Returns four values less their zero point. With 4 bits, `half` says which four of the word.
__device__ Pack<float, kQuad> Centred(uint32_t word, int bits, int half, float zero_point) {
  const uint32_t bytes = bits == 8 ? word : word >> 4 * half & 0x0F0F0F0FU;
  return PackOf<kQuad>([&](int k) { return Lifted(bytes, k) - zero_point; });
}

struct WidenArguments {
  QuantizedMatrix w;
  TablePiece piece;
  Divisor by_tiles, by_block;
  int64_t rows;
  AnyRows to;
  const int64_t* ids;
  DeviceError* error;
};

// Neighbouring threads take one tile, so that they read whole lines and write whole sectors.
__global__ void WidenTiles(const __grid_constant__ WidenArguments a) {
  constexpr int64_t kQuads = kTileColumns / kQuad;
  const QuantizedMatrix& w = a.w;
  ForEachItem(RoundUp(a.rows, kTileRows) * w.tiles() * kQuads, [&](int64_t item) {
    const int64_t tile = item / (kTileRows * kQuads);
    const int64_t band = tile / a.by_tiles;
    const int64_t target = band * kTileRows + item / kQuads % kTileRows;
    const int64_t quad = (tile - band * w.tiles()) * kQuads + item % kQuads;
    if (target >= a.rows) return;
    if (a.ids != nullptr && !a.piece.Accepts(a.ids[target])) return a.error->Raise(a.ids[target]);
    const int64_t row = a.ids != nullptr ? a.piece.RowOf(a.ids[target]) : target;
    auto elements = PackOf<kQuad>([](int) { return -0.0F; });
    if (row >= 0 && row < w.rows) {
      const int64_t line = w.bits == 8 ? quad : quad / 2;
      const int64_t scale = w.ScaleOf(row) + quad * kQuad / a.by_block * kTileRows;
      const uint32_t word =
          (*PacksAt<uint32_t, 1>(w.values + w.WordOf(row) + line * kLineBytes))[0];
      const float factor = ScalesAt<1>(w, scale)[0];
      const auto centred =
          Centred(word, w.bits, static_cast<int>(quad % 2), LiftedZeroPoint(w, scale));
      elements = PackOf<kQuad>([&](int k) { return centred[k] * factor; });
    }
    a.to.Write(target * w.columns + quad * kQuad, kQuad, elements);
  });
}

WidenArguments WideningOf(const QuantizedMatrix& w, const TablePiece& piece, const Layout& to) {
  return {w, piece, Divisor(w.tiles()), Divisor(w.columns / w.blocks), to.shape[0], AnyRows(to)};
}

void Widen(const Stream& stream, WidenArguments a, int first_input, std::byte* to) {
  a.w = a.w.At(stream, first_input);
  a.to.Bind(to);
  stream.Launch(WidenTiles, GridFor(RoundUp(a.rows, kTileRows) * a.w.columns / kQuad), a);
}

struct RoundArguments {
  Rounding rounding;
  int64_t count;
  AnyRows from, to;
  const float* scale;
  const uint8_t* zero_point;
};

// Replaces each element of x by the float that its integer stands for. A warp takes a block.
__global__ void RoundElements(const __grid_constant__ RoundArguments a) {
  static_assert(kTileColumns == kWarp);
  ForEachItem(a.count, [&](int64_t i) {
    float x = a.from.Read<float, 1>(i, 1)[0];
    if (a.rounding == Rounding::kByBlock) {
      const float largest = FoldLanes(fmaxf(fabsf(x), kLeastMagnitude), kWarp, Larger());
      x = rintf(x * (127 / largest)) * (largest * (1.0F / 127));
    } else if (a.rounding == Rounding::kGiven) {
      const auto zero = static_cast<float>(*a.zero_point);
      const float steps = rintf(x / *a.scale);
      x = (steps < -zero ? -zero : steps > 255 - zero ? 255 - zero : steps) * *a.scale;
    }
    a.to.Write(i, x);
  });
}

struct FewRowsArguments {
  QuantizedMatrix w;
  Divisor by_block, by_groups;
  int64_t rows;
  AnyRows y;
  const float* x;
};

constexpr int kBandThreads = 128;

// Adds the products of one tile of four rows of the matrix, from `row` on. All its loads are in
// flight at once, and it finds the scales once for each half, which is the shortest block.
template <int kBits, int kRows>
__device__ void AddTile(const FewRowsArguments& a, int64_t tile, int64_t row, int64_t first_x,
                        Pack<float, kQuad> (&sums)[kRows]) {
  constexpr int kQuadsInWord = 8 / kBits, kQuadsInHalf = kTileColumns / 2 / kQuad;
  const uint8_t* values = a.w.values + a.w.WordOf(row) + tile * kBits * kLineBytes;
  const auto lines =
      PackOf<kBits>([&](int i) { return Load(PacksAt<uint32_t, kQuad>(values + i * kLineBytes)); });
  int64_t scale = a.w.ScaleOf(row) + tile * kTileColumns / a.by_block * kTileRows;
  Pack<float, kQuad> factors, zero_points;
  PLAIT_UNROLLED
  for (int half = 0; half < 2; ++half, scale += kTileRows) {
    if (half == 0 || a.w.blocks > a.w.tiles()) {
      factors = ScalesAt<kQuad>(a.w, scale);
      zero_points = PackOf<kQuad>([&](int j) { return LiftedZeroPoint(a.w, scale + j); });
    }
    Pack<float, kQuad> dots[kRows] = {};
    PLAIT_UNROLLED
    for (int quad = half * kQuadsInHalf; quad < (half + 1) * kQuadsInHalf; ++quad) {
      const auto centred = PackOf<kQuad>([&](int j) {
        return Centred(lines[quad / kQuadsInWord][j], kBits, quad % kQuadsInWord, zero_points[j]);
      });
      PLAIT_UNROLLED
      for (int r = 0; r < kRows; ++r) {
        const int64_t first = std::min(first_x + r, a.rows - 1) * a.w.columns + tile * kTileColumns;
        const Pack<float, kQuad> x = Load(PacksAt<float, kQuad>(a.x, first) + quad);
        PLAIT_UNROLLED
        for (int n = 0; n < kQuad * kQuad; ++n) {
          dots[r][n / kQuad] =
              fmaf(x[n % kQuad], centred[n / kQuad][n % kQuad], dots[r][n / kQuad]);
        }
      }
    }
    PLAIT_UNROLLED
    for (int r = 0; r < kRows; ++r) {
      sums[r] = PackOf<kQuad>([&](int j) { return fmaf(dots[r][j], factors[j], sums[r][j]); });
    }
  }
}

// A block multiplies kRows rows of x by one band, which it reads once and in order.
template <int kBits, int kRows>
__global__ void __launch_bounds__(kBandThreads)
    MultiplyFewRows(const __grid_constant__ FewRowsArguments a) {
  const auto thread = static_cast<int>(threadIdx.x);
  const int64_t groups = CeilDiv(a.rows, kRows);
  ForEachTask(a.w.rows / kTileRows * groups, [&](int64_t task, bool /*real*/) {
    const int64_t band = task / a.by_groups;
    const int64_t first_x = (task - band * groups) * kRows;
    const int64_t row = band * kTileRows + int64_t{thread % kQuad} * kQuad;
    Pack<float, kQuad> sums[kRows] = {};
    PLAIT_ROLLED
    for (int64_t tile = thread / kQuad; tile < a.w.tiles(); tile += kBandThreads / kQuad) {
      AddTile<kBits>(a, tile, row, first_x, sums);
    }

    // Each warp leaves its sums in shared memory as [kRows, kTileRows].
    constexpr int kResults = kRows * kTileRows;
    float* by_warp = Shared<float>();
    PLAIT_UNROLLED
    for (int i = 0; i < kRows * kQuad; ++i) {
      float sum = sums[i / kQuad][i % kQuad];
      for (int far = kQuad; far < kWarp; far *= 2) sum += __shfl_xor_sync(kAllLanes, sum, far);
      const int result = i / kQuad * int{kTileRows} + thread % kWarp * kQuad + i % kQuad;
      if (thread % kWarp < kQuad) by_warp[thread / kWarp * kResults + result] = sum;
    }
    __syncthreads();
    if (const int64_t x_row = first_x + thread / kTileRows; thread < kResults && x_row < a.rows) {
      float total = 0;
      for (int warp = 0; warp < kBandThreads / kWarp; ++warp) {
        total += by_warp[warp * kResults + thread];
      }
      a.y.Write(x_row * a.w.rows + band * kTileRows + thread % kTileRows, total);
    }
    __syncthreads();
  });
}

// Multiplies the x at the given address by the matrix.
using QuantizedGemm = std::function<void(const Stream&, const std::byte*)>;

QuantizedGemm FewRowsProduct(const QuantizedMatrix& w, const Layout& y) {
  const int64_t rows = y.shape[0];
  const int height = rows == 1 ? 1 : kQuad;
  const int64_t groups = CeilDiv(rows, height);
  const auto kernel = w.bits == 8
                          ? (height == 1 ? MultiplyFewRows<8, 1> : MultiplyFewRows<8, kQuad>)
                          : (height == 1 ? MultiplyFewRows<4, 1> : MultiplyFewRows<4, kQuad>);
  const Grid grid{w.rows / kTileRows * groups, kBandThreads, 1,
                  kBandThreads / kWarp * kTileRows * height * SizeOf(DType::kF32)};
  const FewRowsArguments arguments{w, Divisor(w.columns / w.blocks), Divisor(groups), rows,
                                   AnyRows(y)};
  return [=](const Stream& stream, const std::byte* x) {
    FewRowsArguments a = arguments;
    a.w = w.At(stream, 1);
    a.y.Bind(stream.output(0));
    a.x = reinterpret_cast<const float*>(x);
    stream.Launch(kernel, grid, a);
  };
}

// The matrix is widened into the scratch, from byte `at` on, for the ordinary product.
QuantizedGemm ManyRowsProduct(const Layout& x, const QuantizedMatrix& w, const Layout& y,
                              Setup& setup, int64_t at) {
  const Layout matrix = Layout::Dense(x.dtype, {w.rows, w.columns});
  const int64_t end = at + RoundUp(matrix.bytes(), kGpuAlignment);
  setup.NeedScratch(end);
  return [at, widening = WideningOf(w, {}, matrix),
          gemm = PrepareGemm({x, matrix.Transposed(), y}, setup, end)](const Stream& stream,
                                                                       const std::byte* first) {
    Widen(stream, widening, 1, stream.scratch(at));
    gemm(stream, {first, stream.scratch(at), stream.output(0)});
  };
}

}  // namespace
}  // namespace cuda::quantized

namespace quantized = cuda::quantized;

cuda::KernelFn QuantizedMatMulKernel::ForCuda(const Signature& signature,
                                              cuda::Setup& setup) const {
  constexpr int64_t kFewRows = 16;
  const Layout& x = signature.inputs[0];
  const Layout& y = signature.outputs[0];
  const QuantizedMatrix w = QuantizedMatrix::Of(std::span(signature.inputs).subspan(1), bits);
  const bool few = x.shape[0] <= kFewRows && !signature.reproducible;
  const Layout copy = Layout::Dense(few ? DType::kF32 : x.dtype, x.shape);
  const bool copies =
      rounding != Rounding::kNone || copy.dtype != x.dtype || x.offset % quantized::kQuad != 0;
  const int64_t copy_bytes = copies ? RoundUp(copy.bytes(), kGpuAlignment) : 0;
  setup.NeedScratch(copy_bytes);
  const quantized::QuantizedGemm multiply =
      few ? quantized::FewRowsProduct(w, y)
          : quantized::ManyRowsProduct(copies ? copy : x, w, y, setup, copy_bytes);
  const quantized::RoundArguments arguments{rounding, x.size(), cuda::AnyRows(x),
                                            cuda::AnyRows(copy)};
  return [=](const cuda::Stream& stream) {
    if (!copies) return multiply(stream, stream.input(0));
    quantized::RoundArguments a = arguments;
    a.from.Bind(stream.input(0));
    a.to.Bind(stream.scratch());
    if (a.rounding == Rounding::kGiven) {
      a.scale = stream.input<float>(4);
      a.zero_point = stream.input<uint8_t>(5);
    }
    stream.Launch(quantized::RoundElements, cuda::GridFor(a.count), a);
    multiply(stream, stream.scratch());
  };
}

cuda::KernelFn DequantizeKernel::ForCuda(const Signature& signature, cuda::Setup& setup) const {
  const bool looks_up = signature.inputs.size() > 3;
  if (looks_up) setup.explain = [rows = piece](int64_t id) { return rows.ErrorMessage(id); };
  const quantized::WidenArguments arguments = quantized::WideningOf(
      QuantizedMatrix::Of(signature.inputs, bits), piece, signature.outputs[0]);
  return [=](const cuda::Stream& stream) {
    quantized::WidenArguments a = arguments;
    if (looks_up) {
      a.ids = stream.input<int64_t>(3);
      a.error = stream.device_error();
    }
    quantized::Widen(stream, a, 0, stream.output(0));
  };
}

}  // namespace plait::internal
