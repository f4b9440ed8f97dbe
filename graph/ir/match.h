// The view of a program that rewrite rules and fusion patterns work with.
#pragma once

#include <vector>

#include "plait/graph/ir/operator.h"

namespace plait::internal {

// A var, together with the node that produces it.
class Match {
 public:
  // For each var, this holds the index of the node whose first output it is. It holds kNone where
  // patterns must not look further back.
  using Producers = std::vector<int>;

  // `reads` is as `Program::CountReads` gives it.
  Match(Program& program, const Producers& producers, const std::vector<int>& reads, VarId id)
      : program_(&program), producers_(&producers), reads_(&reads), id_(id) {}

  Var var() const { return {program_, id_}; }
  DType dtype() const { return program_->vars[id_].dtype; }
  // The reference is valid until a node is added.
  const Shape& shape() const { return program_->vars[id_].shape; }
  int rank() const { return program_->vars[id_].rank(); }
  bool operator==(const Match& other) const { return id_ == other.id_; }
  // Returns whether the var has at most one reader, so that replacing that reader drops the var.
  bool read_once() const { return id_ >= Count(*reads_) || (*reads_)[id_] <= 1; }

  // Returns the operator that produces the var if that is an `Op`, and otherwise null.
  template <class Op = Operator>
  const Op* op() const {
    const bool visible = id_ < Count(*producers_) && (*producers_)[id_] != kNone;
    return visible ? dynamic_cast<const Op*>(node().op.get()) : nullptr;
  }

  // The remaining members require that `op()` is not null.
  const Node& node() const { return program_->nodes[(*producers_)[id_]]; }
  Match operator[](int input) const {
    return {*program_, *producers_, *reads_, node().inputs[input]};
  }
  std::vector<Var> inputs() const {
    std::vector<Var> vars;
    for (const VarId input : node().inputs) vars.emplace_back(program_, input);
    return vars;
  }

  // Adds a node with the same operator and other inputs.
  Var With(const std::vector<Var>& inputs) const { return AddNode(node().op, inputs, {})[0]; }

 private:
  Program* program_;
  const Producers* producers_;
  const std::vector<int>* reads_;
  VarId id_;
};

inline bool Is(const Match& x, Kind kind) {
  return x.op() != nullptr && x.op()->info().kind == kind;
}

}  // namespace plait::internal
