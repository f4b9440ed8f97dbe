// A plan with its kernels resolved.
#pragma once

#include <memory>
#include <vector>

#include "plait/runtime/comp_node.h"
#include "plait/runtime/observer.h"
#include "plait/runtime/plan.h"

namespace plait::internal {

// Immutable, so any number of runs may share it.
class Executable {
 public:
  // An instruction with nothing left to look up.
  struct Action {
    Instruction::Kind kind;
    int peer;
    int count;
    const Address* inputs;
    const Address* outputs;
    const Address* scratch;
    int64_t scratch_bytes;
    Routine routine;
    Step step;
  };

  static absl::StatusOr<std::unique_ptr<const Executable>> Create(Plan plan,
                                                                  const CompNodes& comp_nodes);

  const Plan& plan() const { return plan_; }
  const std::vector<Action>& queue(int comp_node) const { return queues_[comp_node]; }

 private:
  const Address* Locate(const std::vector<Operand>& operands);

  Plan plan_;
  std::vector<Address> addresses_;
  std::vector<std::vector<Action>> queues_;
};

}  // namespace plait::internal
