// Contractions of two tensors, of which a matrix product and both of its gradients are cases.
#pragma once

#include <span>

#include "plait/graph/ir/relay.h"
#include "plait/graph/ir/sharding_rule.h"
#include "plait/runtime/plan/plan_builder.h"

namespace plait::internal {

// As in an einsum. Each label is on at least two of the three tensors; an axis of one element
// that only broadcasts has kWhole.
struct Contraction {
  Labels a;
  Labels b;
  Labels result;
};

// Emits one batched matrix product, over views wherever strides allow. `result` is dense.
void EmitContraction(PlanBuilder& plan, const Contraction& labels, const Operand& a,
                     const Operand& b, const Operand& result);

// One piece's part in a contraction whose sum may be a running one.
struct ContractionPiece {
  Operand a;
  Operand b;
  Operand result;
  Relay* relay;
};

// The pieces take turns on each tile of the result, so a position need not wait for all the work of
// the one before.
void EmitContraction(PlanBuilder& plan, const Contraction& labels,
                     std::span<const ContractionPiece> pieces);

}  // namespace plait::internal
