// Every image here is dense with its channels last, as [pixels, channels], and the pixels run
// through the whole batch. On a CPU, all operands but the weights that are to be packed are f32.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "plait/ops/conv/window.h"
#include "plait/runtime/kernel/signature.h"

namespace plait::internal::sliding {

// The elementwise work that a CPU kernel does on its results while they are in the cache. Each
// step but kRelu takes one of the kernel's last inputs, which has the output's shape. A row of that
// is dense, or repeats one number.
struct Epilogue {
  enum class Step : uint8_t { kAdd, kMultiply, kAtLeast, kAtMost, kRelu };

  std::vector<Step> steps;
  std::string name;  // It names the whole launch, and is empty if there are no steps.
};

// x, w -> y, on a CPU. w is the output of PackFiltersKernel. The window's patches are gathered a
// tile at a time, and multiplied as a matrix whose columns are the taps and then the channels.
struct ConvKernel {
  Window window;
  Epilogue epilogue;

  std::string_view name() const {
    return epilogue.name.empty() ? "conv" : std::string_view(epilogue.name);
  }
  static bool Join(const KernelPair& pair, Instruction& joined);
  int64_t ScratchBytes(const Signature& signature) const;
  KernelFn ForCpu(const Signature& signature) const;
};

// [groups, outputs, depth, height, width, channels] -> [groups, outputs, taps * channels], where
// each group is a matrix in the panels of runtime/cpu/panels.h. The input has any strides.
struct PackFiltersKernel {
  static std::string_view name() { return "pack_filters"; }
  static KernelFn ForCpu(const Signature& signature);
};

// x, filters, w -> y, on a CPU, for 3x3 taps with neither stride nor dilation.
// WinogradFiltersKernel made the filters from w, which is read only for results that are not
// finite.
struct WinogradKernel {
  Window window;
  // The kernel works on squares of 2x2 outputs, which start at even indices of the whole image. The
  // piece lacks this many rows and columns of its first square.
  std::array<int64_t, 2> skipped;
  Epilogue epilogue;

  std::string_view name() const {
    return epilogue.name.empty() ? "winograd" : std::string_view(epilogue.name);
  }
  static bool Join(const KernelPair& pair, Instruction& joined) {
    return ConvKernel::Join(pair, joined);
  }
  int64_t ScratchBytes(const Signature& signature) const;
  KernelFn ForCpu(const Signature& signature) const;
};

// [outputs, 3, 3, channels] -> [16, outputs, channels], which are matrices in panels.
struct WinogradFiltersKernel {
  static std::string_view name() { return "winograd_filters"; }
  KernelFn ForCpu(const Signature& signature) const;
};

// x -> [rows, groups, taps * channels], which are the patches of the output pixels from `first` on.
struct UnfoldKernel {
  Window window;
  int64_t first;

  static std::string_view name() { return "unfold"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// What a depthwise kernel makes of the taps of one channel that are not padding.
enum class TapFold : uint8_t {
  kSum,     // The sum of x * w.
  kMax,     // The largest x, or NaN if there is one.
  kArgMax,  // The w of the tap that kMax picks.
  kRoute,   // The sum of x, over the taps where a third input, shaped like x, equals w.
};

// x, w -> y, where w is [taps, channels]. Only x, and y with it, may be of a half type.
struct DepthwiseKernel {
  Window window;
  TapFold fold;
  Epilogue epilogue;

  std::string_view name() const {
    if (!epilogue.name.empty()) return epilogue.name;
    return fold == TapFold::kSum ? "depthwise" : "max_pool";
  }
  static bool Join(const KernelPair& pair, Instruction& joined) {
    return ConvKernel::Join(pair, joined);
  }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// x, dy -> [leaves, taps, channels] in f32, which are the sums of x * dy over each kPixelLeaf
// output pixels.
struct DepthwiseGradKernel {
  Window window;

  static std::string_view name() { return "depthwise_grad"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// The gradient of a depthwise weight adds this many pixels one after another. The leaves are then
// the terms of a reduction.
inline constexpr int64_t kPixelLeaf = 256;

}  // namespace plait::internal::sliding
