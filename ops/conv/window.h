// The geometry of a window that slides over an image, in numbers.
#pragma once

#include <array>
#include <cstdint>

namespace plait::internal::sliding {

// A tap is one place in the window. A tap that falls outside the input is padding.
struct WindowAxis {
  // Returns the index in the input that this tap of this output reads.
  constexpr int64_t At(int64_t output, int64_t tap) const {
    return output * stride + tap * dilation + offset;
  }
  constexpr bool Has(int64_t input) const { return input >= 0 && input < in; }
  // Returns the distance from the first tap to the last.
  constexpr int64_t reach() const { return (taps - 1) * dilation; }

  int64_t in = 1;
  int64_t out = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;  // It is negative in the phases of a transposed convolution.
  int64_t offset = 0;
};

// Kernels always see depth, height and width. Those that a tensor lacks come first, with a size of
// 1. Pixels and taps are numbered in row-major order.
inline constexpr int kSpatial = 3;

struct Window {
  constexpr const WindowAxis& operator[](int axis) const { return axes[axis]; }
  constexpr int64_t inputs() const { return axes[0].in * axes[1].in * axes[2].in; }
  constexpr int64_t outputs() const { return axes[0].out * axes[1].out * axes[2].out; }
  constexpr int64_t taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }

  // Returns whether each output reads just the input with the same number.
  constexpr bool pointwise() const {
    bool all = true;
    for (const WindowAxis& a : axes) {
      all = all && a.taps == 1 && a.offset == 0 && a.in == a.out && (a.stride == 1 || a.out == 1);
    }
    return all;
  }

  std::array<WindowAxis, kSpatial> axes;
};

// Locates an output pixel of a batch.
struct Pixel {
  int64_t image;
  std::array<int64_t, kSpatial> at;
};

// Calls `visit(tap, input)` for each tap of a pixel that is not padding. `input` numbers a pixel of
// the whole batch.
template <class Visit>
constexpr void ForEachTap(const Window& window, const Pixel& pixel, const Visit& visit) {
  const auto& [depth, height, width] = window.axes;
  for (int64_t i = 0; i < depth.taps; ++i) {
    const int64_t d = depth.At(pixel.at[0], i);
    for (int64_t j = 0; depth.Has(d) && j < height.taps; ++j) {
      const int64_t h = height.At(pixel.at[1], j);
      const int64_t line = ((pixel.image * depth.in + d) * height.in + h) * width.in;
      for (int64_t k = 0; height.Has(h) && k < width.taps; ++k) {
        const int64_t w = width.At(pixel.at[2], k);
        if (width.Has(w)) visit((i * height.taps + j) * width.taps + k, line + w);
      }
    }
  }
}

}  // namespace plait::internal::sliding
