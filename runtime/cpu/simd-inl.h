// Provides the vocabulary of the CPU kernels: vectors of f32, loaded from and stored to any float
// type. Highway compiles a kernel file once for each instruction set, and this header with it.
#if defined(PLAIT_RUNTIME_CPU_SIMD_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_RUNTIME_CPU_SIMD_INL_H_
#undef PLAIT_RUNTIME_CPU_SIMD_INL_H_
#else
#define PLAIT_RUNTIME_CPU_SIMD_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <numbers>
#include <type_traits>
#include <utility>

#include <hwy/cache_control.h>
#include <hwy/highway.h>

#include "plait/runtime/base/dtype.h"
#include "plait/runtime/kernel/sum_order.h"

// Marks a lambda that handles vectors: it gets the instruction set, and is always inlined.
#define PLAIT_SIMD HWY_ATTR __attribute__((always_inline))

// Defines `Kernel::ForCpu` as the best instruction set's `Prepare(kernel, signature)`.
#define PLAIT_DISPATCH_KERNEL_FN(Kernel, Prepare)                              \
  namespace cpu {                                                              \
  HWY_EXPORT(Prepare);                                                         \
  static KernelFn Dispatch(const Kernel& kernel, const Signature& signature) { \
    return HWY_DYNAMIC_DISPATCH(Prepare)(kernel, signature);                   \
  }                                                                            \
  }                                                                            \
  KernelFn Kernel::ForCpu(const Signature& signature) const {                  \
    return cpu::Dispatch(*this, signature);                                    \
  }

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Do not pass vectors by value to or from a function of the standard library. It is compiled for
// the baseline, so unless it is inlined, the two sides disagree on the calling convention.
using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;
using Mask = hn::Mask<Floats>;

inline constexpr Floats kFloats;
inline constexpr auto kLanes = static_cast<int64_t>(hn::MaxLanes(kFloats));
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
static_assert(!HWY_HAVE_SCALABLE, "the kernels assume a fixed vector length");

HWY_INLINE Vec Splat(float value) { return hn::Set(kFloats, value); }

// Calls `body` with each constant below kCount.
template <int64_t kCount, class Body>
HWY_INLINE void Unrolled(const Body& body) {
  [&]<int64_t... kIndex>(std::integer_sequence<int64_t, kIndex...>)
      PLAIT_SIMD { (body(kIndex), ...); }(std::make_integer_sequence<int64_t, kCount>());
}

// Calls `body` with a value of the C++ type that stores `dtype`, which must be a float type.
template <class Body>
auto WithStorageType(DType dtype, const Body& body) {
  if (dtype == DType::kF16) return body(hwy::float16_t{});
  if (dtype == DType::kBF16) return body(hwy::bfloat16_t{});
  return body(float{});
}

// A loop body is told which lanes of its vector exist: all of them, or the first few.
struct AllLanes {};
struct FirstLanes {
  size_t count;
};

// Returns `value` in the lanes that exist, and `otherwise` in the rest.
HWY_INLINE Vec Keep(Vec value, Vec /*otherwise*/, AllLanes /*lanes*/) { return value; }
HWY_INLINE Vec Keep(Vec value, Vec otherwise, FirstLanes lanes) {
  return hn::IfThenElse(hn::FirstN(kFloats, lanes.count), value, otherwise);
}

// Half types move as 16-bit integers, for which every instruction set has every operation.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, T>;
template <class T>
inline constexpr hn::Rebind<Bits<T>, Floats> kBits;

template <class T>
HWY_INLINE auto LoadBits(const T* from, AllLanes /*lanes*/) {
  return hn::LoadU(kBits<T>, reinterpret_cast<const Bits<T>*>(from));
}
template <class T>
HWY_INLINE auto LoadBits(const T* from, FirstLanes lanes) {
  return hn::LoadN(kBits<T>, reinterpret_cast<const Bits<T>*>(from), lanes.count);
}

// Loads a vector as f32. Lanes that do not exist are zero.
template <class T, class Lanes>
HWY_INLINE Vec Read(const T* from, Lanes lanes) {
  if constexpr (std::is_same_v<T, float>) {
    return LoadBits(from, lanes);
  } else {
    const auto bits = LoadBits(from, lanes);
    const Vec value = hn::PromoteTo(kFloats, hn::BitCast(hn::Rebind<T, Floats>(), bits));
    if constexpr (HWY_TARGET == HWY_SSE2 && std::is_same_v<T, hwy::float16_t>) {
      // Highway's emulation reads the exponent of infinity and NaN as 2^16.
      const Vec special = hn::Or(value, Splat(kInfinity));
      return hn::IfThenElse(hn::Ge(hn::Abs(value), Splat(0x1p16F)), special, value);
    }
    return value;
  }
}

template <class T>
HWY_INLINE auto Narrow(Vec value) {
  if constexpr (std::is_same_v<T, float>) {
    return value;
  } else {
    return hn::BitCast(kBits<T>, hn::DemoteTo(hn::Rebind<T, Floats>(), value));
  }
}

template <class T>
HWY_INLINE void Write(Vec value, T* to, AllLanes /*lanes*/) {
  hn::StoreU(Narrow<T>(value), kBits<T>, reinterpret_cast<Bits<T>*>(to));
}
template <class T>
HWY_INLINE void Write(Vec value, T* to, FirstLanes lanes) {
  hn::StoreN(Narrow<T>(value), kBits<T>, reinterpret_cast<Bits<T>*>(to), lanes.count);
}

// Calls `body(i, lanes)` for the vectors that cover the indices from `begin` up to `end`.
template <class Body>
HWY_INLINE void ForEachVector(int64_t begin, int64_t end, const Body& body) {
  int64_t i = begin;
  for (; i + kLanes <= end; i += kLanes) body(i, AllLanes{});
  if (i < end) body(i, FirstLanes{static_cast<size_t>(end - i)});
}

// Returns whether to write `count` elements past the cache, if that is `wanted`. The thread must
// then call `hwy::FlushStream` before another may read them.
template <class T>
HWY_INLINE bool Streams(bool wanted, int64_t count) {
  return kLanes * sizeof(T) >= 16 && wanted && count >= 8 * kLanes;
}

// Returns how many elements come before the first aligned vector.
template <class T>
HWY_INLINE size_t HeadOf(const T* to) {
  return -(reinterpret_cast<uintptr_t>(to) / sizeof(T)) % kLanes;
}

template <class T>
HWY_INLINE void Stream(Vec value, T* aligned) {
  if constexpr (kLanes * sizeof(T) >= 16) {
    hn::Stream(Narrow<T>(value), kBits<T>, reinterpret_cast<Bits<T>*>(aligned));
  } else {
    Write(value, aligned, AllLanes{});
  }
}

// Fills `to[0..count)` with the vectors `compute(i, lanes)`.
template <class T, class Compute>
HWY_INLINE void Generate(T* to, int64_t count, bool stream, const Compute& compute) {
  const auto store = [&](int64_t i, auto lanes)
                         PLAIT_SIMD { Write(compute(i, lanes), to + i, lanes); };
  int64_t i = 0;
  if (Streams<T>(stream, count)) {
    const size_t head = HeadOf(to);
    if (head > 0) store(0, FirstLanes{head});
    for (i = static_cast<int64_t>(head); i + kLanes <= count; i += kLanes) {
      Stream(compute(i, AllLanes{}), to + i);
    }
  }
  ForEachVector(i, count, store);
}

// Holds the kSumLanes running sums of one leaf of a reduction, in as many vectors as that takes.
struct LeafSum {
  static constexpr int64_t kVectors = kSumLanes / kLanes;

  HWY_INLINE LeafSum() {
    Unrolled<kVectors>([&](int64_t v) PLAIT_SIMD { sums[v] = hn::Zero(kFloats); });
  }

  // Adds the vectors `term(i, lanes)` from `begin`, a multiple of kSumLanes, up to `end`. They must
  // be zero in lanes that do not exist. Only the last call may end elsewhere.
  template <class Term>
  HWY_INLINE void Add(int64_t begin, int64_t end, const Term& term) {
    int64_t i = begin;
    for (; i + kSumLanes <= end; i += kSumLanes) {
      Unrolled<kVectors>([&](int64_t v) PLAIT_SIMD {
        sums[v] = hn::Add(sums[v], term(i + v * kLanes, AllLanes{}));
      });
    }
    // Rotating the running sums changes no bit of their total, and keeps them in registers.
    ForEachVector(i, end, [&](int64_t j, auto lanes) PLAIT_SIMD {
      const Vec sum = hn::Add(sums[0], term(j, lanes));
      Unrolled<kVectors - 1>([&](int64_t v) PLAIT_SIMD { sums[v] = sums[v + 1]; });
      sums[kVectors - 1] = sum;
    });
  }

  HWY_INLINE float Total() const {
    std::array<Vec, kVectors> rest = sums;
    for (int64_t half = kVectors / 2; half > 0; half /= 2) {
      for (int64_t v = 0; v < half; ++v) rest[v] = hn::Add(rest[v], rest[v + half]);
    }
    return AddHalves(kFloats, rest[0]);
  }

  template <class Tag>
  static HWY_INLINE float AddHalves(Tag tag, hn::Vec<Tag> lanes) {
    if constexpr (hn::MaxLanes(tag) == 1) {
      return hn::GetLane(lanes);
    } else {
      constexpr hn::Half<Tag> kHalf;
      return AddHalves(kHalf, hn::Add(hn::LowerHalf(kHalf, lanes), hn::UpperHalf(kHalf, lanes)));
    }
  }

  std::array<Vec, kVectors> sums;
};

// Returns the sum of the vectors `term(i, lanes)`, which must be zero in lanes that do not exist.
// The order is that of a reduction in sum_order.h.
template <class Term>
HWY_INLINE double SumOf(int64_t count, const Term& term) {
  double total = 0;
  for (int64_t i = 0; i < count; i += kSumLeaf) {
    LeafSum leaf;
    leaf.Add(i, std::min(i + kSumLeaf, count), term);
    total += leaf.Total();
  }
  return total;
}

inline constexpr int kNearestCache = 3;

// Prefetches the memory a little past `address`. The processor's own prefetcher stops at each page,
// and has nothing to go on while a kernel makes its later passes over a row.
template <int kLocality = kNearestCache - 1>
HWY_INLINE void PrefetchAt(const void* address, int64_t bytes_ahead) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the sum may lie outside every object.
  const auto* ahead = reinterpret_cast<void*>(reinterpret_cast<intptr_t>(address) + bytes_ahead);
  __builtin_prefetch(ahead, /*rw=*/0, kLocality);
}

// Returns c[0] + c[1] x + c[2] x^2 + ...
template <class... Rest>
HWY_INLINE Vec Polynomial(Vec x, float first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return Splat(first);
  } else {
    return hn::MulAdd(Polynomial(x, rest...), x, Splat(first));
  }
}

// Adding this to a small number rounds it to an integer n, and leaves 127 + n in the low bits.
inline constexpr float kShifter = 0x1.8p23F + 127;

// Returns 2^n, or 0 for n = -127.
HWY_INLINE Vec PowerOfTwo(Vec shifted) {
  return hn::BitCast(kFloats,
                     hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), shifted)));
}

// Returns e^x for x up to 88, within 2 ulp. What would be subnormal is zero, and NaN stays NaN.
HWY_INLINE Vec BoundedExp(Vec x) {
  const Vec shifted = hn::MulAdd(x, Splat(std::numbers::log2e_v<float>), Splat(kShifter));
  const Vec n = hn::Sub(shifted, Splat(kShifter));
  const Vec r = hn::NegMulAdd(n, Splat(-2.12194440e-4F), hn::NegMulAdd(n, Splat(0.693359375F), x));
  // This is a minimax fit of e^r for |r| <= ln(2) / 2.
  const Vec e_to_r =
      Polynomial(r, 1.0F, 0.999999706F, 0.499991481F, 0.166676377F, 0.0418981309F, 0.00829029547F);
  return hn::MaskedMul(hn::Not(hn::Lt(x, Splat(-86.9F))), e_to_r, PowerOfTwo(shifted));
}

// Returns e^(x - largest), in fewer steps. Its error grows with the difference, but no faster than
// that of the subtraction itself. From -88 down it is zero, and NaN stays NaN.
HWY_INLINE Vec ExpBelow(Vec x, Vec largest) {
  const Vec floor = Splat(-88);
  const Vec log2e = Splat(std::numbers::log2e_v<float>);
  Vec gap = hn::Sub(x, largest);
  // x86's maximum is its second operand if either is NaN.
  gap = HWY_ARCH_X86 ? hn::Max(floor, gap) : hn::IfThenElse(hn::Lt(gap, floor), floor, gap);
  const Vec shifted = hn::MulAdd(gap, log2e, Splat(kShifter));
  const Vec r = hn::MulSub(gap, log2e, hn::Sub(shifted, Splat(kShifter)));
  // This is the same fit, of 2^r for |r| <= 1 / 2.
  const Vec two_to_r = Polynomial(r, 1.0F, 0.693146977F, 0.240222414F, 0.0555073425F,
                                  0.00967155917F, 0.00132646964F);
  return hn::Mul(two_to_r, PowerOfTwo(shifted));
}

// Returns the larger of the two, or NaN if either is.
HWY_INLINE Vec MaxOrNaN(Vec a, Vec b) {
  return hn::IfThenElse(hn::Or(hn::Gt(a, b), hn::IsNaN(a)), a, b);
}

}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
