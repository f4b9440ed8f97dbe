// The built-in operators.
#pragma once

#include "plait/graph/ir/registry.h"

namespace plait::internal {

const Registry& BuiltinOperators();

// One for each folder. They are called from a list, since a static library would drop
// operators that registered themselves.
void RegisterClipLoss(Registry& registry);
void RegisterCrossEntropy(Registry& registry);
void RegisterElementwise(Registry& registry);
void RegisterGather(Registry& registry);
void RegisterMatMul(Registry& registry);
void RegisterNorms(Registry& registry);
void RegisterOptimisers(Registry& registry);
void RegisterReductions(Registry& registry);
void RegisterShapeOperators(Registry& registry);
void RegisterSoftmax(Registry& registry);
void RegisterSources(Registry& registry);
void RegisterTransfers(Registry& registry);

}  // namespace plait::internal
