// Declares the passes that join kernels.
#pragma once

#include <string>

#include <absl/functional/function_ref.h>

#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Replaces each chain of CPU kernels that feed one another, and can be cut into the same tiles, by
// one kernel. A value that only the chain reads then exists a tile at a time, so products get
// epilogues and attention never stores all its scores. No bit of a result changes.
Plan JoinChains(Plan plan);

// Replaces two launches on a GPU by one, repeatedly, where the second reads what the first writes
// and either kernel has a `Join` that can do both. No launch has its scratch yet.
Plan JoinLaunches(Plan plan);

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
};

// Returns whether two views, of any shapes, have the same elements in the same row-major order.
bool InSameOrder(const Operand& written, const Operand& read);

}  // namespace plait::internal
