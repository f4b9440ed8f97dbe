#pragma once

#include "plait/runtime/cuda/rows.cuh"

namespace plait::internal::cuda {

// These weights, gamma or beta, have the dtype of the rows or are f32.
struct NormWeights {
  template <class T, int kWidth>
  __device__ Pack<float, kWidth> At(PackIndex<kWidth> i) const {
    if (kIsHalf<T> && !is_f32) return Load(PacksAt<T, kWidth>(first) + i).template As<float>();
    return PacksAt<float, kWidth>(first)[i];
  }

  const std::byte* first;
  bool is_f32;
};

}  // namespace plait::internal::cuda
