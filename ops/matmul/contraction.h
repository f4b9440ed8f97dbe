// Contractions of two tensors, of which a matrix product and both of its gradients are cases.
#pragma once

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

// Does the same for one piece of a running sum. The sum passes on a tile of the result at a time,
// so that the next position need not wait for all of it.
void EmitContraction(PlanBuilder& plan, const Contraction& labels, const Operand& a,
                     const Operand& b, const Operand& result, Relay& relay);

}  // namespace plait::internal
