// The instructions of a sliding window on one comp node. Images are [batch, depth, height, width,
// channels], with any strides.
#pragma once

#include <array>
#include <optional>

#include "plait/graph/ir/relay.h"
#include "plait/ops/conv/kernels.h"
#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal::sliding {

struct Stencil {
  Window window;
  // If this is set, each group has one channel in and one out. If not, it is a matrix product.
  std::optional<TapFold> depthwise;
  Operand x;
  Operand w;                  // It is [groups, outputs, depth, height, width, channels].
  Operand chosen;             // This is the third input of kRoute.
  DType dtype = DType::kF32;  // The result has this type.
  // If this is set, a CPU uses WinogradKernel, and this is its `skipped`.
  std::optional<std::array<int64_t, 2>> winograd;
};

// Returns weights of [groups * outputs, depth, height, width, channels] in the form of Stencil::w.
Operand Grouped(const Operand& w, int64_t groups, int64_t outputs);

// Returns the window's output, where x is its input.
Operand EmitForwards(PlanBuilder& plan, const Stencil& stencil);

// Returns the gradient of the window's input, where x is that of its output.
Operand EmitBackwards(PlanBuilder& plan, Stencil stencil);

// Writes the gradient of w to `stencil.w`, which is dense. `dy` is that of the window's output.
// Only a matrix product can share its relay.
void EmitWeightGradient(PlanBuilder& plan, const Stencil& stencil, const Operand& dy, Relay relay);

}  // namespace plait::internal::sliding
