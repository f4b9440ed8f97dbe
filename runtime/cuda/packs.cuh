// Reads and writes a tensor's elements in a kernel, a pack at a time.
#pragma once

#include <algorithm>
#include <type_traits>

#include "plait/runtime/cuda/elements.cuh"

namespace plait::internal::cuda {

// A thread moves at most this many bytes in one instruction.
inline constexpr int kVectorBytes = sizeof(uint4);

// A pair of halves is only its bits, though its type declares a copy constructor.
__device__ inline void NarrowTwo(float low, float high, __half* to) {
  const __half2 both = __floats2half2_rn(low, high);
  memcpy(static_cast<void*>(to), static_cast<const void*>(&both), sizeof(both));
}
__device__ inline void NarrowTwo(float low, float high, __nv_bfloat16* to) {
  const __nv_bfloat162 both = __floats2bfloat162_rn(low, high);
  memcpy(static_cast<void*>(to), static_cast<const void*>(&both), sizeof(both));
}
__device__ inline void WidenTwo(const __half* from, float* to) {
  to[0] = __half2float(from[0]);
  to[1] = __half2float(from[1]);
}
__device__ inline void WidenTwo(const __nv_bfloat16* from, float* to) {
  uint32_t bits = 0;
  memcpy(&bits, from, sizeof(bits));
  to[0] = __uint_as_float(bits << 16);
  to[1] = __uint_as_float(bits & 0xFFFF0000U);
}

// A pack holds adjacent elements, which move in one instruction if they have up to 16 bytes.
template <class T, int kWidth>
struct alignas(std::min<size_t>(sizeof(T) * kWidth, kVectorBytes)) Pack {
  static constexpr int kSize = kWidth;

  template <class To>
  __device__ Pack<To, kWidth> As() const {
    const Pack loaded = *this;
    Pack<To, kWidth> converted;
    // Halves convert two at a time.
    if constexpr (kWidth % 2 == 0 && kIsHalf<To> && std::is_same_v<T, float>) {
      for (int k = 0; k < kWidth; k += 2) NarrowTwo(loaded[k], loaded[k + 1], &converted[k]);
    } else if constexpr (kWidth % 2 == 0 && kIsHalf<T> && std::is_same_v<To, float>) {
      for (int k = 0; k < kWidth; k += 2) WidenTwo(&loaded[k], &converted[k]);
    } else {
      for (int k = 0; k < kWidth; ++k) converted[k] = Convert<To>(loaded[k]);
    }
    return converted;
  }

  __device__ T& operator[](int k) { return elements[k]; }
  __device__ const T& operator[](int k) const { return elements[k]; }

  T elements[kWidth];
};

// Returns the pack of `element(k)`.
template <int kWidth, class Element>
__device__ auto PackOf(const Element& element) {
  Pack<decltype(element(0)), kWidth> values;
  PLAIT_UNROLLED
  for (int k = 0; k < kWidth; ++k) values[k] = element(k);
  return values;
}

template <class T, int kWidth, class Combine>
__device__ T FoldPack(const Pack<T, kWidth>& values, Combine combine) {
  T folded = values[0];
  for (int k = 1; k < kWidth; ++k) folded = combine(folded, values[k]);
  return folded;
}

template <int kWidth>
__device__ float Dot(const Pack<float, kWidth>& a, const Pack<float, kWidth>& b) {
  float sum = a[0] * b[0];
  for (int k = 1; k < kWidth; ++k) sum = fmaf(a[k], b[k], sum);
  return sum;
}

template <class T, int kWidth>
__device__ const Pack<T, kWidth>* PacksAt(const void* first, int64_t offset = 0) {
  return reinterpret_cast<const Pack<T, kWidth>*>(static_cast<const T*>(first) + offset);
}

template <class T, int kWidth>
__device__ Pack<T, kWidth>* PacksAt(void* first, int64_t offset = 0) {
  return reinterpret_cast<Pack<T, kWidth>*>(static_cast<T*>(first) + offset);
}

// These move 16 bytes of global memory in one instruction, where the compiler might take a pack of
// small elements apart and move each.
template <class T, int kWidth>
__device__ Pack<T, kWidth> Load(const Pack<T, kWidth>* from) {
  if constexpr (sizeof(*from) == kVectorBytes) {
    const uint4 bits = *reinterpret_cast<const uint4*>(from);
    Pack<T, kWidth> pack;
    memcpy(static_cast<void*>(&pack), &bits, kVectorBytes);
    return pack;
  }
  return *from;
}

template <class T, int kWidth>
__device__ void Store(Pack<T, kWidth>* to, const Pack<T, kWidth>& pack) {
  if constexpr (sizeof(pack) == kVectorBytes) {
    uint4 bits;
    memcpy(&bits, &pack, kVectorBytes);
    __stwb(reinterpret_cast<uint4*>(to), bits);
  } else {
    *to = pack;
  }
}

__device__ inline void PrefetchToL2([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

// Selects the instance of a kernel template, over a float type and a width, that takes 16 bytes at
// a time if `packed`, and otherwise one element. NOLINTBEGIN(bugprone-macro-parentheses)
#define PLAIT_FLOAT_KERNEL(dtype, packed, Kernel, ...)                                 \
  ::plait::internal::cuda::WithFloatType(dtype, [&]<class T>(T) {                      \
    return (packed) ? &Kernel<T, sizeof(uint4) / sizeof(T) __VA_OPT__(, ) __VA_ARGS__> \
                    : &Kernel<T, 1 __VA_OPT__(, ) __VA_ARGS__>;                        \
  })
// NOLINTEND(bugprone-macro-parentheses)

// Returns whether the rows of a view can be cut into packs.
inline bool IsPacked(const Layout& view, int width) {
  for (int axis = 0; axis + 1 < view.rank(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] % width != 0) return false;
  }
  return view.offset % width == 0 && view.IsDense(view.rank() - 1);
}

// Accesses rows whose type is known only at run time, for a small part of a kernel's work.
class AnyRows {
 public:
  static constexpr int kPacked = 4;

  AnyRows() = default;
  explicit AnyRows(const Layout& view) : AnyRows(view.dtype, view.strides.back()) {
    packed_ = IsPacked(view, kPacked);
  }
  AnyRows(DType dtype, int64_t step) : step_(step), dtype_(dtype) {}

  void Bind(const std::byte* first) { first_ = const_cast<std::byte*>(first); }

  // Reads up to `kWidth` elements of a row, from the one at `offset`. A whole pack must be aligned.
  template <class Value, int kWidth>
  __device__ Pack<Value, kWidth> Read(int64_t offset, int64_t count) const {
    Pack<Value, kWidth> values;
    WithType(dtype_, [&]<class T>(T) {
      const T* first = reinterpret_cast<const T*>(first_);
      if (kWidth == kPacked && packed_ && count >= kWidth) {
        values = reinterpret_cast<const Pack<T, kWidth>*>(first + offset)->template As<Value>();
        return;
      }
      Pack<T, kWidth> loaded{};
      for (int k = 0; k < kWidth; ++k) {
        if (k < count) loaded[k] = first[offset + k * step_];
      }
      values = loaded.template As<Value>();
    });
    return values;
  }

  template <class Value, int kWidth>
  __device__ void Write(int64_t offset, int64_t count, const Pack<Value, kWidth>& values) const {
    WithType(dtype_, [&]<class T>(T) {
      T* first = reinterpret_cast<T*>(first_);
      const Pack<T, kWidth> converted = values.template As<T>();
      if (kWidth == kPacked && packed_ && count >= kWidth) {
        *reinterpret_cast<Pack<T, kWidth>*>(first + offset) = converted;
        return;
      }
      for (int k = 0; k < kWidth; ++k) {
        if (k < count) first[offset + k * step_] = converted[k];
      }
    });
  }

  template <class Value>
  __device__ void Write(int64_t offset, Value value) const {
    Write(offset, 1, Pack<Value, 1>{{value}});
  }

 private:
  std::byte* first_ = nullptr;
  int64_t step_ = 0;
  DType dtype_ = DType::kF32;
  bool packed_ = false;
};

}  // namespace plait::internal::cuda
