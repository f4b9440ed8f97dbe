// Control flow that sizes decide. `Unroll` replaces these operators before any other pass sees a
// size, so they have only shape rules.
#pragma once

#include <set>
#include <unordered_map>

#include "plait/graph/ir/operator.h"

namespace plait::internal {

// The inputs are the first value of each output, and then its next value. The body is whatever the
// next values need that mentions the dim `index`, or reads a node that does.
class Loop final : public Cloneable<Loop> {
 public:
  OperatorInfo info() const override;
  Attributes attributes() override;
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override;

  Dim count;
  std::optional<Dim> index;
  int64_t outputs = 0;
};

// This stands in a loop's body for the value that one of its outputs has before a turn.
class Carried final : public Cloneable<Carried> {
 public:
  OperatorInfo info() const override;
  Attributes attributes() override;
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override;

  Dim index;
  int64_t output = 0;
  std::vector<Dim> shape;
  DType dtype = DType::kF32;
};

inline const Loop* AsLoop(const Node& node) { return dynamic_cast<const Loop*>(node.op.get()); }

// Returns the names of the loops' indices, which never get a size from outside.
std::set<std::string> LoopIndices(const Program& program);

// Follows nodes in their order, and finds the loops in whose bodies their vars are.
class LoopNesting {
 public:
  explicit LoopNesting(const Program& program) : all_(LoopIndices(program)) {}

  void Add(const Node& node);
  // Returns the indices of those loops.
  const std::set<std::string>& Around(VarId var) { return around_[var]; }

 private:
  std::set<std::string> all_;
  std::unordered_map<VarId, std::set<std::string>> around_;
};

}  // namespace plait::internal
