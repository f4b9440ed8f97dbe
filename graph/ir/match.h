// What patterns are written with.
#pragma once

#include <string_view>
#include <vector>

#include "plait/graph/ir/attribute.h"
#include "plait/graph/ir/program.h"

namespace plait::internal {

// A var of a specialised program, seen with the node that makes it.
class Match {
 public:
  // By var, the index of the node whose first output it is, or kNone where patterns must stop.
  using Makers = std::vector<int>;

  Match(Program& program, const Makers& makers, VarId id)
      : program_(&program), makers_(&makers), id_(id) {}

  // References last until a node is added.
  Var var() const { return {program_, id_}; }
  DType dtype() const { return program_->vars[id_].dtype; }
  const Shape& shape() const { return program_->vars[id_].shape; }
  int rank() const { return program_->vars[id_].rank(); }
  bool operator==(const Match& other) const { return id_ == other.id_; }

  bool is(std::string_view op) const;

  // The rest is only for a var of which `is` has said yes.
  int inputs() const { return Count(node().inputs); }
  Match operator[](int input) const { return {*program_, *makers_, node().inputs[input]}; }

  template <class T>
  const T& attribute(std::string_view name) const {
    return *std::get<T*>(Find(name).field);
  }
  std::string_view choice(std::string_view name) const;

  // A new node, with the same operator.
  Var With(const std::vector<Var>& inputs) const { return AddNode(node().op, inputs, {})[0]; }

 private:
  const Node& node() const { return program_->nodes[(*makers_)[id_]]; }
  Attribute Find(std::string_view name) const;

  Program* program_;
  const Makers* makers_;
  VarId id_;
};

}  // namespace plait::internal
