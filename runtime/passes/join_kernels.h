// The passes that join kernels.
#pragma once

#include <string>

#include <absl/functional/function_ref.h>

#include "plait/runtime/plan/plan.h"

namespace plait::internal {

// Replaces each chain of CPU kernels that feed one another, and can be cut into the same tiles, by
// one kernel. What only the chain reads then exists a tile at a time: that gives products their
// epilogues, and attention no tensor of scores. No bit of a result changes.
Plan JoinChains(Plan plan);

// Replaces two launches on a GPU by one, again and again, where the second reads what the first
// writes and either's kernel has a `Join` that can do both. No launch has its scratch yet.
Plan JoinLaunches(Plan plan);

// What a kernel's `Join` is offered. If it can do the work of both, it fills in a kernel and its
// operands, and returns true. The consumer may be a copy.
struct KernelPair {
  // Which of the producer's outputs has the buffer of this input, or kNone.
  int OutputUnder(const Operand& input) const;
  std::string name() const;

  const Instruction& producer;
  const Instruction& consumer;
  // Whether an output of the producer must still be written, since others read it.
  absl::FunctionRef<bool(const Operand&)> needed;
};

// Whether two views have the same elements in the same row-major order, whatever their shapes.
bool InSameOrder(const Operand& written, const Operand& read);

}  // namespace plait::internal
