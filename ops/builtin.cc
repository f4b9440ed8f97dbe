#include "plait/ops/builtin.h"

namespace plait::internal {

const Registry& BuiltinOperators() {
  static const Registry kRegistry = [] {
    Registry registry;
    for (const auto add :
         {RegisterClipLoss, RegisterCrossEntropy, RegisterElementwise, RegisterGather,
          RegisterMatMul, RegisterNorms, RegisterOptimisers, RegisterReductions,
          RegisterShapeOperators, RegisterSoftmax, RegisterSources, RegisterTransfers}) {
      add(registry);
    }
    return registry;
  }();
  return kRegistry;
}

}  // namespace plait::internal
