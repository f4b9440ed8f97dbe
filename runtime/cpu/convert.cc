#include "plait/runtime/cpu/convert.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/runtime/cpu/convert.cc"
#include <hwy/foreach_target.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

// Converts between dense arrays of the three float types.
void ConvertFloats(DType from_type, const void* from, DType to_type, void* to, int64_t count) {
  WithStorageType(from_type, [&]<class From>(From) HWY_ATTR {
    WithStorageType(to_type, [&]<class To>(To) HWY_ATTR {
      ForEachVector(0, count, [&](int64_t i, auto lanes) PLAIT_SIMD {
        Write(Read(static_cast<const From*>(from) + i, lanes), static_cast<To*>(to) + i, lanes);
      });
    });
  });
}

// Quantised models convert many bytes.
void WidenBytes(const uint8_t* from, float* to, int64_t count) {
  constexpr hn::RebindToSigned<Floats> kInts;
  ForEachVector(0, count, [&](int64_t i, auto lanes) PLAIT_SIMD {
    Write(hn::ConvertTo(kFloats, hn::PromoteTo(kInts, LoadBits(from + i, lanes))), to + i, lanes);
  });
}

void StreamVectors(const std::byte* from, std::byte* to, int64_t bytes) {
  constexpr hn::ScalableTag<uint8_t> kBytes;
  constexpr int64_t kVector = hn::MaxLanes(kBytes);
  const auto* source = reinterpret_cast<const uint8_t*>(from);
  auto* target = reinterpret_cast<uint8_t*>(to);
  int64_t i = std::min(static_cast<int64_t>(-reinterpret_cast<uintptr_t>(to) % kVector), bytes);
  std::memcpy(target, source, i);
  for (; i + kVector <= bytes; i += kVector) {
    PrefetchAt(source + i, 2048);
    hn::Stream(hn::LoadU(kBytes, source + i), kBytes, target + i);
  }
  std::memcpy(target + i, source + i, bytes - i);
  hwy::FlushStream();
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal::cpu {
namespace {

HWY_EXPORT(ConvertFloats);
HWY_EXPORT(WidenBytes);
HWY_EXPORT(StreamVectors);

using F16 = hwy::float16_t;
using BF16 = hwy::bfloat16_t;

// A bool in a file may hold any byte.
enum class Bool : uint8_t {};

// Truncates, and sets the last bit if that lost anything. Rounding the result again, to a half
// type, is then the same as rounding once.
template <class Wide>
float RoundToOdd(Wide value) {
  const auto nearest = static_cast<float>(value);
  const auto exact = static_cast<long double>(value);
  if (nearest == exact || std::isnan(nearest)) return nearest;
  const uint32_t overshoot = std::abs(nearest) > std::abs(exact) ? 1 : 0;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(nearest) - overshoot) | 1);
}

template <class To, class From>
To CastValue(From value) {
  if constexpr (std::is_same_v<From, F16> || std::is_same_v<From, BF16>) {
    return CastValue<To>(hwy::ConvertScalarTo<float>(value));
  } else if constexpr (std::is_same_v<From, Bool>) {
    return CastValue<To>(value == Bool{} ? 0 : 1);
  } else if constexpr (std::is_same_v<To, Bool>) {
    return static_cast<Bool>(value != 0);
  } else if constexpr (std::is_same_v<To, F16> || std::is_same_v<To, BF16>) {
    return hwy::ConvertScalarTo<To>(RoundToOdd(value));
  } else if constexpr (std::is_floating_point_v<To>) {
    return static_cast<To>(value);
  } else {
    constexpr To kLowest = std::numeric_limits<To>::min();
    constexpr To kHighest = std::numeric_limits<To>::max();
    if constexpr (std::is_floating_point_v<From>) {
      if (std::isnan(value)) return 0;
      if (value <= static_cast<From>(kLowest)) return kLowest;
      if (value >= static_cast<From>(kHighest)) return kHighest;
    } else if (!std::in_range<To>(value)) {
      return value > 0 ? kHighest : kLowest;
    }
    return static_cast<To>(value);
  }
}

template <class To, class From>
To WrapValue(From value) {
  return static_cast<To>(value);
}

template <class From, class To, To (*kConvert)(From)>
void ConvertEach(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
                 int64_t count) {
  if (from_step == 0 && to_step == sizeof(To)) {
    std::fill_n(reinterpret_cast<To*>(to), count, kConvert(*reinterpret_cast<const From*>(from)));
    return;
  }
  for (int64_t i = 0; i < count; ++i) {
    *reinterpret_cast<To*>(to + i * to_step) =
        kConvert(*reinterpret_cast<const From*>(from + i * from_step));
  }
}

template <class T>
void CopyEach(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
              int64_t count) {
  if (from_step == sizeof(T) && to_step == sizeof(T)) {
    std::memcpy(to, from, count * sizeof(T));
  } else {
    ConvertEach<T, T, WrapValue<T, T>>(from, from_step, to, to_step, count);
  }
}

// This is kF32, kF16 or kBF16 for the types that vectors convert between, and kBool for the others.
template <class T>
constexpr DType kVectorType = std::is_same_v<T, float>  ? DType::kF32
                              : std::is_same_v<T, F16>  ? DType::kF16
                              : std::is_same_v<T, BF16> ? DType::kBF16
                                                        : DType::kBool;

template <class From, class To>
void CastEach(const std::byte* from, int64_t from_step, std::byte* to, int64_t to_step,
              int64_t count) {
  if (from_step == sizeof(From) && to_step == sizeof(To)) {
    if constexpr (IsFloat(kVectorType<From>) && IsFloat(kVectorType<To>)) {
      HWY_DYNAMIC_DISPATCH(ConvertFloats)(kVectorType<From>, from, kVectorType<To>, to, count);
      return;
    } else if constexpr (std::is_same_v<From, uint8_t> && std::is_same_v<To, float>) {
      HWY_DYNAMIC_DISPATCH(WidenBytes)(reinterpret_cast<const From*>(from),
                                       reinterpret_cast<To*>(to), count);
      return;
    }
  }
  ConvertEach<From, To, CastValue<To, From>>(from, from_step, to, to_step, count);
}

// Both tables are in the order of DType.
template <class From>
constexpr std::array<Converter, 8> kCastsFrom = {
    CastEach<From, float>,   CastEach<From, F16>,     CastEach<From, BF16>, CastEach<From, int64_t>,
    CastEach<From, int32_t>, CastEach<From, uint8_t>, CastEach<From, Bool>, CastEach<From, double>};

constexpr std::array kCasts = {kCastsFrom<float>,   kCastsFrom<F16>,      kCastsFrom<BF16>,
                               kCastsFrom<int64_t>, kCastsFrom<int32_t>,  kCastsFrom<uint8_t>,
                               kCastsFrom<Bool>,    kCastsFrom<double>,   kCastsFrom<int8_t>,
                               kCastsFrom<int16_t>, kCastsFrom<uint16_t>, kCastsFrom<uint32_t>,
                               kCastsFrom<uint64_t>};

}  // namespace

Converter Casting(DType from, DType to) {
  if (from != to) return kCasts[static_cast<size_t>(from)][static_cast<size_t>(to)];
  constexpr std::array<Converter, 4> kCopies = {CopyEach<uint8_t>, CopyEach<uint16_t>,
                                                CopyEach<uint32_t>, CopyEach<uint64_t>};
  return kCopies[std::countr_zero(static_cast<uint64_t>(SizeOf(from)))];
}

Converter Storing(DType computed, DType to) {
  if (computed == DType::kI64) {
    if (to == DType::kI32) return ConvertEach<int64_t, int32_t, WrapValue<int32_t, int64_t>>;
    if (to == DType::kU8) return ConvertEach<int64_t, uint8_t, WrapValue<uint8_t, int64_t>>;
  }
  return Casting(computed, to);
}

void StreamBytes(const std::byte* from, std::byte* to, int64_t bytes) {
  HWY_DYNAMIC_DISPATCH(StreamVectors)(from, to, bytes);
}

}  // namespace plait::internal::cpu
#endif
