// Multiplies tiles into sums in registers, and writes those out. Half types use tensor cores,
// through wgmma if `kWgmma` and otherwise mma. f32 uses scalar multiply-adds in the same layout.
#pragma once

#include "plait/runtime/cuda/math.cuh"
#include "plait/runtime/cuda/tiles.cuh"

namespace plait::internal::cuda::tiled {

inline constexpr int kQuad = 4;

// Holds a thread's part of a matrix of f32 that the block keeps in registers. Each warp has 16 rows
// of each band of 64. A quad has two of those, and its lanes take pairs of columns in turn.
template <int kRows, int kColumns>
struct Fragment {
  static constexpr int kDown = kRows / 32;
  static constexpr int kAcross = kColumns / kQuad;

  // With a last argument of 0, these count from the thread's first row or column.
  __device__ static int Row(int i, int first = Warp() * 16 + Lane() / kQuad) {
    return first + i / 2 * 64 + i % 2 * 8;
  }
  __device__ static int Column(int j, int lane = Lane() % kQuad) {
    return j / 2 * 8 + 2 * lane + j % 2;
  }

  template <class Visit>
  __device__ static void ForEachRow(const Visit& visit) {
    Unrolled<kDown>(visit);
  }

  // Calls `visit(i, j, value)`.
  template <class Visit>
  __device__ void ForEach(const Visit& visit) {
    Unrolled<kAcross>([&](int j) { ForEachRow([&](int i) { visit(i, j, at[i][j]); }); });
  }

  // Calls `visit(value)`.
  template <class Visit>
  __device__ void ForEachIn(int i, const Visit& visit) {
    Unrolled<kAcross>([&](int j) { visit(at[i][j]); });
  }

  // Calls `visit(i)` with the first of the thread's two rows in each band.
  template <class Visit>
  __device__ static void ForEachBand(const Visit& visit) {
    Unrolled<kDown, 2>(visit);
  }

  __device__ void PinBand(int i) {
    Unrolled<2>([&](int n) { ForEachIn(i + n, [](float& value) { Pin(value); }); });
  }

  __device__ bool IsFinite() {
    float zero = 0;
    ForEach([&](int, int, float value) { zero = fmaf(value, 0, zero); });
    return zero == 0;
  }

  float at[kDown][kAcross] = {};
};

// Adds 16 columns to a warp's band of the sums, from column pair `j` on.
template <class T, class Sums>
__device__ void AddOnTensorCores(const FourMatrices* left, const FourMatrices& right, int j,
                                 Sums& sums) {
  Unrolled<Sums::kDown, 2>([&](int i) {
    Unrolled<4, 2>([&](int n) {
      MultiplyMatrices<T>(left[i / 2], {right[n], right[n + 1]}, &sums.at[i][j + n],
                          &sums.at[i + 1][j + n]);
    });
  });
}

// The two products below call `meanwhile`, which must not touch their operands. wgmma works during
// that call.

// Adds a bᵀ to the sums, in the order of the columns of a and b. If `kFirst`, the sums are all 0.
template <bool kWgmma, bool kFirst = false, class T, int kRows, int kOthers, int kWidth,
          class Meanwhile>
__device__ void AddDots(const SwizzledTile<T, kRows, kWidth>& a,
                        const SwizzledTile<T, kOthers, kWidth>& b, Fragment<kRows, kOthers>& sums,
                        const Meanwhile& meanwhile) {
  using Sums = Fragment<kRows, kOthers>;
  if constexpr (kWgmma) {
    const auto issue = [&](int i) {
      Unrolled<kWidth, 16>([&](int k) {
        StartDots<T, kOthers>(a.Describe(Sums::Row(i, 0), k), b.Describe(0, k), !kFirst || k > 0,
                              sums.at[i], sums.at[i + 1]);
      });
    };
    Sums::ForEachBand([&](int i) { sums.PinBand(i); });
    StartProducts([&] { Sums::ForEachBand(issue); });
    meanwhile();
    AwaitProducts();
    Sums::ForEachBand([&](int i) { sums.PinBand(i); });
  } else {
    meanwhile();
    const int of_a = a.Offset(Warp() * 16 + Lane() % 16, Lane() / 16 * 8);
    const int of_b = b.Offset(Lane() / 16 * 8 + Lane() % 8, Lane() / 8 % 2 * 8);
    Unrolled<kWidth, 16>([&](int k) {
      FourMatrices left[Sums::kDown / 2];
      Unrolled<Sums::kDown, 2>(
          [&](int i) { left[i / 2] = LoadMatrices<false>(a.Moved(of_a, Sums::Row(i, 0), k)); });
      Unrolled<Sums::kAcross, 4>([&](int j) {
        AddOnTensorCores<T>(left, LoadMatrices<false>(b.Moved(of_b, 4 * j, k)), j, sums);
      });
    });
  }
}

template <bool kWgmma, bool kFirst = false, int kRows, int kOthers, int kWidth, class Meanwhile>
__device__ void AddDots(const PaddedTile<float, kRows, kWidth>& a,
                        const PaddedTile<float, kOthers, kWidth>& b, Fragment<kRows, kOthers>& sums,
                        const Meanwhile& meanwhile) {
  using Sums = Fragment<kRows, kOthers>;
  meanwhile();
  PLAIT_ROLLED
  for (int k = 0; k < kWidth; k += 4) {
    const auto of_a = a.From(Sums::Row(0), k), of_b = b.From(Sums::Column(0), k);
    sums.ForEach([&](int i, int j, float& sum) {
      const Pack<float, 4> left = *PacksAt<float, 4>(of_a[Sums::Row(i, 0)]);
      const Pack<float, 4> right = *PacksAt<float, 4>(of_b[Sums::Column(j, 0)]);
      Unrolled<4>([&](int n) { sum = fmaf(left[n], right[n], sum); });
    });
  }
}

// Adds the product of the weights and b to the sums, in the order of the rows of b. The weights are
// rounded to b's type. `prepare(i)` may change the weights and sums of a band just before their
// use, while wgmma works on the band before.
template <bool kWgmma, class T, int kRows, int kOthers, int kWidth, class Prepare, class Meanwhile>
__device__ void AddProduct(const Fragment<kRows, kOthers>& weights,
                           const SwizzledTile<T, kOthers, kWidth>& b, Fragment<kRows, kWidth>& sums,
                           const Prepare& prepare, const Meanwhile& meanwhile) {
  using Sums = Fragment<kRows, kWidth>;
  FourMatrices left[kOthers / 16][Sums::kDown / 2];
  Sums::ForEachBand([&](int i) {
    prepare(i);
    Unrolled<kOthers / 16>([&](int k) {
      Unrolled<4>(
          [&](int n) { left[k][i / 2][n] = PairOf<T>(&weights.at[i + n % 2][4 * k + n / 2 * 2]); });
    });
    if constexpr (kWgmma) {
      sums.PinBand(i);
      StartProducts([&] {
        Unrolled<kOthers / 16>([&](int k) {
          StartProduct<T, kWidth>(left[k][i / 2], b.Describe(16 * k, 0), sums.at[i],
                                  sums.at[i + 1]);
        });
      });
    }
  });
  if constexpr (kWgmma) {
    meanwhile();
    AwaitProducts();
    Sums::ForEachBand([&](int i) { sums.PinBand(i); });
  } else {
    const int of_b = b.Offset(Lane() % 16, Lane() / 16 * 8);
    Unrolled<kOthers / 16>([&](int k) {
      Unrolled<Sums::kAcross, 4>([&](int j) {
        AddOnTensorCores<T>(left[k], LoadMatrices<true>(b.Moved(of_b, 16 * k, 4 * j)), j, sums);
      });
    });
    meanwhile();
  }
}

template <bool kWgmma, int kRows, int kOthers, int kWidth, class Prepare, class Meanwhile>
__device__ void AddProduct(const Fragment<kRows, kOthers>& weights,
                           const PaddedTile<float, kOthers, kWidth>& b,
                           Fragment<kRows, kWidth>& sums, const Prepare& prepare,
                           const Meanwhile& meanwhile) {
  using Weights = Fragment<kRows, kOthers>;
  using Sums = Fragment<kRows, kWidth>;
  Sums::ForEachBand(prepare);
  const auto add_row = [&](int k, int lane) {
    const float* row = b.From(Weights::Column(0, lane), Sums::Column(0))[Weights::Column(k, 0)];
    Sums::ForEachRow([&](int i) {
      const float weight = __shfl_sync(kAllLanes, weights.at[i][k], lane, kQuad);
      Unrolled<Sums::kAcross>([&](int j) {
        const Pack<float, 2> pair = *PacksAt<float, 2>(row, Sums::Column(j & ~1, 0));
        sums.at[i][j] = fmaf(weight, pair[j % 2], sums.at[i][j]);
      });
    });
  };
  Unrolled<Weights::kAcross, 2>([&](int k) {
    PLAIT_ROLLED
    for (int lane = 0; lane < kQuad; ++lane) Unrolled<2>([&](int n) { add_row(k + n, lane); });
  });
  meanwhile();
}

// Prepares for an `AddProduct` in which a weight of 0 cancels even a NaN or an infinity. It adds
// the other terms that have such an element of b, and then replaces those elements with 0. A sum
// that has no such term therefore gets the same bits as if b were finite. `sign_of` maps an entry
// of `weights` to any number with the sign of its weight. The whole block calls it.
template <class AnyTile, int kRows, int kOthers, int kWidth, class SignOf>
__device__ void ExtractNonFinite(const Fragment<kRows, kOthers>& weights, const SignOf& sign_of,
                                 AnyTile& b, Fragment<kRows, kWidth>& sums) {
  using T = AnyTile::Element;
  using Weights = Fragment<kRows, kOthers>;
  using Sums = Fragment<kRows, kWidth>;
  const auto is_finite = [](float value) { return fabsf(value) < kInfinity; };
  const auto for_each_non_finite = [&](const auto& visit) {
    PLAIT_ROLLED
    for (unsigned i = Thread(); i < kOthers * kWidth; i += kThreads) {
      if (T& element = b(i / kWidth, i % kWidth); !is_finite(element)) visit(element);
    }
  };
  bool found = false;
  for_each_non_finite([&](T&) { found = true; });
  if (!AnyInBlock(found)) return;
  PLAIT_ROLLED
  for (int k = 0; k < kOthers; ++k) {
    float column[Sums::kDown] = {};
    Sums::ForEachRow([&](int i) {
      Unrolled<Weights::kAcross>(
          [&](int j) { column[i] = j == k / kQuad ? weights.at[i][j] : column[i]; });
      column[i] = __shfl_sync(kAllLanes, sign_of(column[i]), k % kQuad, kQuad);
    });
    const int row = Weights::Column(k / kQuad, k % kQuad);
    sums.ForEach([&](int i, int j, float& sum) {
      const float element = b(row, Sums::Column(j));
      if (column[i] != 0 && !is_finite(element)) sum = fmaf(column[i], element, sum);
    });
  }
  __syncthreads();
  for_each_non_finite([](T& element) { element = T{}; });
  FenceSharedWrites();
  __syncthreads();
}

// Holds a fragment on its way out, with a factor for each row. It takes the place of all else in
// shared memory.
template <int kRows, int kColumns>
struct Results {
  using Sums = Fragment<kRows, kColumns>;

  // The whole block calls this. `factor(i)` is for the fragment's row i.
  template <class FactorOf>
  __device__ static const Results& Of(Sums& sums, const FactorOf& factor) {
    Results& results = *TileMemory<Results>();
    __syncthreads();
    const auto own = results.tile.From(Sums::Row(0), Sums::Column(0));
    sums.ForEach([&](int i, int j, float sum) { own[Sums::Row(i, 0)][Sums::Column(j, 0)] = sum; });
    if (Lane() % kQuad == 0) {
      Sums::ForEachRow([&](int i) { results.factors[Sums::Row(i)] = factor(i); });
    }
    FenceSharedWrites();  // The next tiles will overwrite these.
    __syncthreads();
    return results;
  }

  // Writes the results to `out`, which is f32 or has the type T. If a row's factor is not 0, this
  // adds that multiple of the row of `earlier`, which is f32 and may be `out` or empty.
  template <class T>
  __device__ void Write(const Operand& out, const Operand& earlier, const Corner& corner) const {
    const int rows = Clamp(out.rows - corner.row, 0, kRows);
    const int columns = Clamp(out.columns - corner.column, 0, kColumns);
    const int64_t start = out.Offset(corner);
    const float* from = earlier.At<float>(corner);
    const auto write = [&]<int kPack>() {
      constexpr int kAcross = kColumns / kPack;
      const auto column = static_cast<int>(Thread() % kAcross * kPack);
      if (column >= columns) return;
      PLAIT_ROLLED
      for (auto row = static_cast<int>(Thread() / kAcross); row < rows; row += kThreads / kAcross) {
        Pack<float, kPack> values = *PacksAt<float, kPack>(&tile.at[row][column]);
        if (const float factor = factors[row]; earlier.rows > 0 && factor != 0) {
          const auto terms = *PacksAt<float, kPack>(from, row * earlier.strides[2] + column);
          Unrolled<kPack>([&](int k) { values[k] = fmaf(terms[k], factor, values[k]); });
        }
        const int64_t offset = start + row * out.strides[2] + column;
        if (kIsHalf<T> && out.dtype == DType::kF32) {
          Store(PacksAt<float, kPack>(out.first, offset), values);
        } else {
          Store(PacksAt<T, kPack>(out.first, offset), values.template As<T>());
        }
      }
    };
    constexpr int kPack = kVectorBytes / sizeof(T);
    if (out.packed && earlier.packed && columns % kPack == 0) {
      return write.template operator()<kPack>();
    }
    write.template operator()<1>();
  }

  PaddedTile<float, kRows, kColumns, 8> tile;
  float factors[kRows];
};

}  // namespace plait::internal::cuda::tiled
