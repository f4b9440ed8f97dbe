#include "plait/graph/session/plan_cache.h"

namespace plait::internal {

// This allows for the shapes, kernels and labels that each entry owns.
int64_t BytesOf(const Plan& plan) {
  constexpr int64_t kPerInstruction = 2048;
  constexpr int64_t kPerBuffer = 256;
  int64_t bytes = Count(plan.instructions) * kPerInstruction + Count(plan.buffers) * kPerBuffer;
  for (const Plan::Constant& constant : plan.constants) bytes += constant.value.layout().bytes();
  return bytes;
}

int64_t BytesOf(const Compiled& compiled) {
  int64_t bytes = BytesOf(compiled.executable->plan());
  for (const auto* ports : {&compiled.ports.inputs, &compiled.ports.outputs}) {
    for (const Port& port : *ports) {
      if (port.host && port.host->executable) bytes += BytesOf(port.host->executable->plan());
    }
  }
  return bytes;
}

}  // namespace plait::internal
