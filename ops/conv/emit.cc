#include "plait/ops/conv/emit.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "plait/ops/matmul/contraction.h"
#include "plait/ops/reduce/emit.h"
#include "plait/runtime/cpu/panels.h"

namespace plait::internal::sliding {
namespace {

enum ProductLabel : uint8_t { kPixels, kGroups, kOutputs, kPatch };

// Returns an image as the kernels take it.
Operand AsPixels(PlanBuilder& plan, const Operand& image) {
  const bool on_gpu = plan.OnGpu(plan.CompNodeOf(image));
  const Operand dense = plan.Dense(on_gpu ? image : plan.As(DType::kF32, image));
  return plan.Reshape(dense, {image.layout.Leading(1 + kSpatial).size(), image.shape().back()});
}

int64_t PatchSize(const Operand& w) { return ElementCount(std::span(w.shape()).subspan(2)); }

// Calls `visit(first, patches)` for runs of output pixels. A run is long enough for a fast product,
// and short enough that memory does not grow with the number of taps.
template <class Visit>
void ForEachPatchRun(PlanBuilder& plan, const Stencil& s, const Visit& visit) {
  const Operand x = AsPixels(plan, s.x);
  const int comp_node = plan.CompNodeOf(x);
  const int64_t pixels = s.x.shape()[0] * s.window.outputs();
  const int64_t groups = s.w.shape()[0];
  const int64_t patch = PatchSize(s.w);
  if (pixels * patch == 0) return visit(0, plan.New(comp_node, x.dtype(), {pixels, groups, patch}));
  if (s.window.pointwise()) return visit(0, plan.Reshape(x, {pixels, groups, patch}));
  const int64_t elements = plan.OnGpu(comp_node) ? 1 << 26 : 1 << 22;
  const int64_t run = RoundUp(CeilDiv(elements, groups * patch), kProductLeaf);
  for (int64_t first = 0; first < pixels; first += run) {
    const Operand patches =
        plan.New(comp_node, x.dtype(), {std::min(run, pixels - first), groups, patch});
    plan.Launch(UnfoldKernel{s.window, first}, {x}, {patches});
    visit(first, patches);
  }
}

void EmitDepthwise(PlanBuilder& plan, const Stencil& s, TapFold fold, const Operand& y) {
  const Operand by_tap = s.w.With(s.w.layout.Permute(std::array{2, 3, 4, 0}));
  const Operand w = plan.Prepack(ConvertKernel{}, by_tap, DType::kF32, by_tap.shape());
  std::vector<Operand> inputs = {AsPixels(plan, s.x),
                                 plan.Reshape(w, {s.window.taps(), y.shape()[1]})};
  if (fold == TapFold::kRoute) inputs.push_back(AsPixels(plan, s.chosen));
  plan.Launch(DepthwiseKernel{s.window, fold}, std::move(inputs), {y});
}

// A GPU's fastest products come from a library, which needs the patches in memory.
void EmitProducts(PlanBuilder& plan, const Stencil& s, const Operand& y) {
  const int64_t groups = s.w.shape()[0];
  const int64_t outputs = s.w.shape()[1];
  const bool on_cpu = !plan.OnGpu(plan.CompNodeOf(y));
  if (const int64_t channels = s.w.shape().back(); on_cpu && s.winograd && channels > 0) {
    const Operand w = s.w.With(s.w.layout.Permute(std::array{1, 3, 4, 5}));
    const Operand filters = plan.Prepack(WinogradFiltersKernel{}, w, DType::kF32,
                                         {16, RoundUp(outputs, cpu::kPanel), channels});
    return plan.Launch(WinogradKernel{s.window, *s.winograd}, {AsPixels(plan, s.x), filters, w},
                       {y});
  }
  if (on_cpu) {
    const Operand packed = plan.Prepack(PackFiltersKernel{}, s.w, DType::kF32,
                                        {groups, RoundUp(outputs, cpu::kPanel), PatchSize(s.w)});
    return plan.Launch(ConvKernel{s.window}, {AsPixels(plan, s.x), packed}, {y});
  }
  const Operand w = plan.Reshape(s.w, {groups, outputs, PatchSize(s.w)});
  ForEachPatchRun(plan, s, [&](int64_t first, const Operand& patches) {
    const int64_t rows = patches.shape()[0];
    EmitContraction(
        plan,
        {{kPixels, kGroups, kPatch}, {kGroups, kOutputs, kPatch}, {kPixels, kGroups, kOutputs}},
        patches, w, plan.Reshape(y.Slice(0, first, rows), {rows, groups, outputs}));
  });
}

// The inputs of a window whose indices are equal modulo its stride form a phase. They meet the same
// taps, so their gradient is an ordinary convolution with just those taps.
struct Phase {
  int64_t remainder;
  int64_t first_tap;
  int64_t tap_step;
  WindowAxis axis;
};

// Returns the phases that have both inputs and taps.
std::vector<Phase> PhasesOf(const WindowAxis& a) {
  const int64_t common = std::gcd(a.stride, a.dilation);
  const int64_t step = a.stride / common;
  std::vector<Phase> phases;
  for (int64_t tap = 0; tap < std::min(step, a.taps); ++tap) {
    const int64_t remainder = (a.At(0, tap) % a.stride + a.stride) % a.stride;
    if (remainder >= a.in) continue;
    phases.push_back({remainder,
                      tap,
                      step,
                      {.in = a.out,
                       .out = CeilDiv(a.in, a.stride),
                       .taps = CeilDiv(a.taps - tap, step),
                       .dilation = -a.dilation / common,
                       .offset = (remainder - a.At(0, tap)) / a.stride}});
  }
  return phases;
}

// Returns the stencil of one phase of each axis.
Stencil InPhases(Stencil stencil, const std::array<Phase, kSpatial>& phases) {
  for (int axis = 0; const Phase& phase : phases) {
    stencil.window.axes[axis] = phase.axis;
    stencil.w = stencil.w.Slice(2 + axis, phase.first_tap, phase.axis.taps);
    stencil.w.layout.strides[2 + axis++] *= phase.axis.taps > 1 ? phase.tap_step : 1;
  }
  return stencil;
}

}  // namespace

Operand Grouped(const Operand& w, int64_t groups, int64_t outputs) {
  Layout layout = w.layout;
  layout.shape[0] = outputs;
  layout.shape.insert(layout.shape.begin(), groups);
  layout.strides.insert(layout.strides.begin(), outputs * layout.strides[0]);
  return w.With(layout);
}

Operand EmitForwards(PlanBuilder& plan, const Stencil& s) {
  const int comp_node = plan.CompNodeOf(s.x);
  const Shape shape = {s.x.shape()[0], s.window[0].out, s.window[1].out, s.window[2].out,
                       s.w.shape()[0] * s.w.shape()[1]};
  if (ElementCount(shape) == 0) return plan.New(comp_node, s.dtype, shape);
  const Operand y = plan.New(comp_node, plan.OnGpu(comp_node) ? s.dtype : DType::kF32,
                             {shape[0] * s.window.outputs(), shape.back()});
  if (s.depthwise) {
    EmitDepthwise(plan, s, *s.depthwise, y);
  } else {
    EmitProducts(plan, s, y);
  }
  return plan.Reshape(plan.As(s.dtype, y), shape);
}

Operand EmitBackwards(PlanBuilder& plan, Stencil s) {
  const int comp_node = plan.CompNodeOf(s.x);
  s.w.layout = s.w.layout.Permute(std::array{0, 5, 2, 3, 4, 1});
  // Each spatial axis is cut in two, and the inner part says which phase an element is in.
  Shape shape = {s.x.shape()[0]};
  Shape padded = shape;
  Shape interleaved = shape;
  std::array<std::vector<Phase>, kSpatial> phases;
  bool has_gaps = false;
  for (int axis = 0; const WindowAxis& a : s.window.axes) {
    const int64_t period = std::min(a.stride, a.in);
    shape.push_back(a.in);
    padded.push_back(CeilDiv(a.in, a.stride) * period);
    interleaved.insert(interleaved.end(), {CeilDiv(a.in, a.stride), period});
    phases[axis] = PhasesOf(a);
    has_gaps = has_gaps || Count(phases[axis]) < period;
    ++axis;
  }
  for (Shape* sizes : {&shape, &padded, &interleaved}) {
    sizes->push_back(s.w.shape()[0] * s.w.shape()[1]);
  }
  if (ElementCount(shape) == 0) return plan.New(comp_node, s.dtype, shape);
  if (!has_gaps && interleaved[2] * interleaved[4] * interleaved[6] == 1) {
    return EmitForwards(plan, InPhases(s, {phases[0][0], phases[1][0], phases[2][0]}));
  }

  for (Operand* image : {&s.x, &s.chosen}) {
    if (image->buffer != kNone) *image = plan.Reshape(AsPixels(plan, *image), image->shape());
  }
  const Operand all = plan.New(comp_node, s.dtype, interleaved);
  if (has_gaps) plan.Fill(all, 0);
  for (const Phase& d : phases[0]) {
    for (const Phase& h : phases[1]) {
      for (const Phase& w : phases[2]) {
        const Operand part =
            all.Slice(2, d.remainder, 1).Slice(4, h.remainder, 1).Slice(6, w.remainder, 1);
        plan.Copy(EmitForwards(plan, InPhases(s, {d, h, w})),
                  part.With(part.layout.Permute(std::array{0, 1, 3, 5, 7})));
      }
    }
  }
  return plan.Reshape(all, padded).Slice(Box::Whole(shape));
}

void EmitWeightGradient(PlanBuilder& plan, const Stencil& s, const Operand& dy, Relay relay) {
  if (s.w.layout.size() == 0) return;
  const int comp_node = plan.CompNodeOf(dy);
  const Operand rows = AsPixels(plan, dy);
  const int64_t pixels = rows.shape()[0];
  const Shape shape = {s.w.shape()[0], s.w.shape()[1], PatchSize(s.w)};
  if (s.depthwise) {
    const Operand leaves =
        plan.New(comp_node, DType::kF32, {CeilDiv(pixels, kPixelLeaf), shape[2], shape[0]});
    const Operand total = plan.New(comp_node, DType::kF32, {shape[2], shape[0]});
    plan.Launch(DepthwiseGradKernel{s.window}, {AsPixels(plan, s.x), rows}, {leaves});
    EmitReduction(plan, {Fold::kSum}, leaves, AxisSet().set(0), total);
    return plan.Copy(total.With(total.layout.Transposed()),
                     plan.Reshape(s.w, {shape[0], shape[2]}));
  }
  const Operand dw = plan.Reshape(s.w, shape);
  ForEachPatchRun(plan, s, [&](int64_t first, const Operand& patches) {
    const int64_t count = patches.shape()[0];
    const Operand terms = plan.Reshape(rows.Slice(0, first, count), {count, shape[0], shape[1]});
    Relay part = relay.Part(/*last=*/first + count == pixels);
    EmitContraction(
        plan,
        {{kPixels, kGroups, kOutputs}, {kPixels, kGroups, kPatch}, {kGroups, kOutputs, kPatch}},
        std::array{ContractionPiece{terms, patches, dw, &part}});
  });
}

}  // namespace plait::internal::sliding
