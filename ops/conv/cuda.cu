#include "plait/ops/conv/kernels.h"
#include "plait/runtime/cuda/elements.cuh"
#include "plait/runtime/cuda/indexer.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal {
namespace cuda {
namespace {

using sliding::Pixel;
using sliding::TapFold;
using sliding::Window;

// Takes the last digit off a number whose digits have several bases.
struct Digit {
  Digit() = default;
  explicit Digit(int64_t count) : base(count), divisor(count) {}

  __device__ int64_t Take(int64_t& number) const {
    const int64_t whole = number;
    number = whole / divisor;
    return whole - number * base;
  }

  int64_t base = 1;
  Divisor divisor;
};

// Finds output pixels and taps by their numbers.
struct Locator {
  explicit Locator(const Window& given) : window(given) {
    for (int axis = 0; axis < sliding::kSpatial; ++axis) {
      outputs[axis] = Digit(window[axis].out);
      taps[axis] = Digit(window[axis].taps);
    }
  }

  __device__ Pixel PixelOf(int64_t number) const {
    Pixel pixel;
    PLAIT_UNROLLED
    for (int axis = sliding::kSpatial - 1; axis >= 0; --axis) {
      pixel.at[axis] = outputs[axis].Take(number);
    }
    pixel.image = number;
    return pixel;
  }

  // Returns the number of the input pixel that a tap reads, or -1 if it is padding.
  __device__ int64_t InputOf(int64_t output, int64_t tap) const {
    const Pixel pixel = PixelOf(output);
    int64_t input = 0;
    int64_t step = 1;
    PLAIT_UNROLLED
    for (int axis = sliding::kSpatial - 1; axis >= 0; --axis) {
      const int64_t at = window[axis].At(pixel.at[axis], taps[axis].Take(tap));
      if (!window[axis].Has(at)) return -1;
      input += at * step;
      step *= window[axis].in;
    }
    return pixel.image * step + input;
  }

  Window window;
  std::array<Digit, sliding::kSpatial> outputs;
  std::array<Digit, sliding::kSpatial> taps;
};

struct UnfoldArguments {
  Locator locator;
  int64_t first;
  int64_t count;  // It counts units, like `channels`.
  Digit channels, taps, groups;
  const std::byte* x;
  std::byte* patches;
};

// A unit is as many neighbouring channels as one instruction can move.
template <class Unit>
__global__ void UnfoldPatches(const __grid_constant__ UnfoldArguments a) {
  ForEachItem(a.count, [&](int64_t item) {
    int64_t row = item;
    const int64_t channel = a.channels.Take(row);
    const int64_t tap = a.taps.Take(row);
    const int64_t group = a.groups.Take(row);
    const int64_t input = a.locator.InputOf(a.first + row, tap);
    const int64_t at = (input * a.groups.base + group) * a.channels.base + channel;
    reinterpret_cast<Unit*>(a.patches)[item] =
        input < 0 ? Unit{} : reinterpret_cast<const Unit*>(a.x)[at];
  });
}

struct DepthwiseArguments {
  Locator locator;
  TapFold fold;
  bool wide;  // The result is f32.
  int64_t count;
  Digit channels;
  const std::byte* x;
  const float* w;
  const float* chosen;
  std::byte* y;
};

template <class T>
__global__ void FoldWindows(const __grid_constant__ DepthwiseArguments a) {
  ForEachItem(a.count, [&](int64_t item) {
    int64_t pixel = item;
    const int64_t channel = a.channels.Take(pixel);
    float value = a.fold == TapFold::kSum || a.fold == TapFold::kRoute ? 0 : -INFINITY;
    float winner = -1;
    ForEachTap(a.locator.window, a.locator.PixelOf(pixel), [&](int64_t tap, int64_t input) {
      const int64_t at = input * a.channels.base + channel;
      const auto next = Convert<float>(reinterpret_cast<const T*>(a.x)[at]);
      const float w = a.w[tap * a.channels.base + channel];
      if (a.fold == TapFold::kSum) {
        value = fmaf(next, w, value);
      } else if (a.fold == TapFold::kRoute) {
        value += a.chosen[at] == w ? next : 0;
      } else if (next > value || next != next || winner < 0) {
        value = next;
        winner = w;
      }
    });
    if (a.wide) {
      reinterpret_cast<float*>(a.y)[item] = a.fold == TapFold::kArgMax ? winner : value;
    } else {
      reinterpret_cast<T*>(a.y)[item] = Convert<T>(value);
    }
  });
}

struct DepthwiseGradArguments {
  Locator locator;
  int64_t count, pixels;
  Digit channels, taps;
  const std::byte* x;
  const std::byte* dy;
  float* leaves;
};

template <class T>
__global__ void SumPixelLeaves(const __grid_constant__ DepthwiseGradArguments a) {
  ForEachItem(a.count, [&](int64_t item) {
    int64_t leaf = item;
    const int64_t channel = a.channels.Take(leaf);
    const int64_t tap = a.taps.Take(leaf);
    const auto read = [&](const std::byte* image, int64_t pixel) {
      return Convert<float>(reinterpret_cast<const T*>(image)[pixel * a.channels.base + channel]);
    };
    const int64_t end = std::min((leaf + 1) * sliding::kPixelLeaf, a.pixels);
    float sum = 0;
    for (int64_t pixel = leaf * sliding::kPixelLeaf; pixel < end; ++pixel) {
      const int64_t input = a.locator.InputOf(pixel, tap);
      if (input >= 0) sum = fmaf(read(a.x, input), read(a.dy, pixel), sum);
    }
    a.leaves[item] = sum;
  });
}

}  // namespace
}  // namespace cuda

cuda::KernelFn sliding::UnfoldKernel::ForCuda(const Signature& signature,
                                              cuda::Setup& /*setup*/) const {
  const Layout& patches = signature.outputs[0];
  const int64_t size = SizeOf(patches.dtype);
  const int64_t run = patches.shape[2] / window.taps() * size;
  const cuda::UnfoldArguments arguments{.locator = cuda::Locator(window),
                                        .first = first,
                                        .taps = cuda::Digit(window.taps()),
                                        .groups = cuda::Digit(patches.shape[1])};
  return [=, bytes = patches.size() * size](const cuda::Stream& stream) {
    cuda::UnfoldArguments a = arguments;
    a.x = stream.input(0);
    a.patches = stream.output(0);
    const bool aligned = (reinterpret_cast<uintptr_t>(a.x) | run) % sizeof(uint4) == 0;
    const int64_t unit = aligned ? int64_t{sizeof(uint4)} : size;
    a.count = bytes / unit;
    a.channels = cuda::Digit(run / unit);
    stream.Launch(aligned     ? cuda::UnfoldPatches<uint4>
                  : size == 4 ? cuda::UnfoldPatches<uint32_t>
                              : cuda::UnfoldPatches<uint16_t>,
                  cuda::GridFor(a.count), a);
  };
}

cuda::KernelFn sliding::DepthwiseKernel::ForCuda(const Signature& signature,
                                                 cuda::Setup& /*setup*/) const {
  const Layout& y = signature.outputs[0];
  const cuda::DepthwiseArguments arguments{cuda::Locator(window), fold, y.dtype == DType::kF32,
                                           y.size(), cuda::Digit(y.shape[1])};
  const auto kernel = cuda::WithFloatType(signature.inputs[0].dtype,
                                          []<class T>(T) { return &cuda::FoldWindows<T>; });
  return [=](const cuda::Stream& stream) {
    cuda::DepthwiseArguments a = arguments;
    a.x = stream.input(0);
    a.w = stream.input<float>(1);
    a.chosen = a.fold == TapFold::kRoute ? stream.input<float>(2) : nullptr;
    a.y = stream.output(0);
    stream.Launch(kernel, cuda::GridFor(a.count), a);
  };
}

cuda::KernelFn sliding::DepthwiseGradKernel::ForCuda(const Signature& signature,
                                                     cuda::Setup& /*setup*/) const {
  const Layout& dy = signature.inputs[1];
  const cuda::DepthwiseGradArguments arguments{cuda::Locator(window), signature.outputs[0].size(),
                                               dy.shape[0], cuda::Digit(dy.shape[1]),
                                               cuda::Digit(window.taps())};
  const auto kernel =
      cuda::WithFloatType(dy.dtype, []<class T>(T) { return &cuda::SumPixelLeaves<T>; });
  return [=](const cuda::Stream& stream) {
    cuda::DepthwiseGradArguments a = arguments;
    a.x = stream.input(0);
    a.dy = stream.input(1);
    a.leaves = stream.output<float>(0);
    stream.Launch(kernel, cuda::GridFor(a.count), a);
  };
}

}  // namespace plait::internal
