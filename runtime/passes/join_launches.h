// Declares what a kernel needs to say whether it can be joined with another in one launch.
#pragma once

#include <string>

#include <absl/functional/function_ref.h>

#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Holds the two instructions that a kernel's `Join` is given. If `Join` can do the work of both, it
// fills in a kernel and its operands, and returns true. The consumer may be a copy.
struct KernelPair {
  // Returns the index of the producer's output that is in the same buffer as `input`, or kNone.
  int OutputUnder(const Operand& input) const;
  std::string name() const;

  const Instruction& producer;
  const Instruction& consumer;
  // Returns whether an output of the producer must still be written, since others read it.
  absl::FunctionRef<bool(const Operand&)> needed;
  bool on_gpu;
};

// Returns whether two views, of any shapes, have the same elements in the same row-major order.
bool InSameOrder(const Operand& written, const Operand& read);

}  // namespace plait::internal
