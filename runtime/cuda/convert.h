// Copies strided data within a GPU, for kernels that are made of several steps.
#pragma once

#include "plait/runtime/cuda/launch.h"

namespace plait::internal::cuda {

// The pointers point to the first elements.
using Conversion = std::function<void(const Stream&, const std::byte* from, std::byte* to)>;

// Converts as the `cast` operator does.
Conversion Converting(const Layout& from, const Layout& to);

// Does so through shared memory. It is null unless both have one type and different fastest axes.
Conversion Transposing(const Layout& from, const Layout& to);

}  // namespace plait::internal::cuda
