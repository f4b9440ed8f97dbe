#include "plait/graph/session/plan_cache.h"

namespace plait::internal {

std::vector<std::pair<int, std::byte*>> AddressesOfWeights(const Scheduled& scheduled,
                                                           const ParamStore::Params& params) {
  std::vector<std::pair<int, std::byte*>> addresses;
  for (int i = 0; i < Count(scheduled.ports.params); ++i) {
    for (int position = 0; position < Count(params[i]); ++position) {
      const int slot = scheduled.ports.params[i].slots[position];
      if (slot != kNone) addresses.emplace_back(slot, params[i][position].get());
    }
  }
  for (int i = 0; const Plan::PrepackedWeight& weight : scheduled.plan.prepacked) {
    addresses.emplace_back(weight.slot, scheduled.ports.prepacked[i++].get());
  }
  return addresses;
}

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
