// Prepares matrix products on a GPU.
#pragma once

#include "plait/runtime/cuda/launch.h"
#include "plait/runtime/cuda/product.h"

namespace plait::internal::cuda {

using Gemm = std::function<void(const Stream&, const ProductOperands&)>;

// The product uses the scratch from `first_scratch_byte` on, and leaves no result there.
Gemm PrepareGemm(const Product& product, Setup& setup, int64_t first_scratch_byte = 0);

// Returns Plait's own kernel, which uses no tensor cores. It is one launch for any strides, if a
// and b have one type. It adds in the order of sum_order.h, so a reproducible run has no other.
Gemm TiledGemm(const Product& product);

}  // namespace plait::internal::cuda
