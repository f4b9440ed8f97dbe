// What shape rules are written with. A rule runs when its node is added, where sizes may depend on
// named dims, and again once every size is a number.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plait/graph/dims/dim_expr.h"
#include "plait/graph/ir/program.h"

namespace plait::internal {

struct SymbolicType {
  DType dtype = DType::kF32;
  DimExprs shape;

  int rank() const { return Count(shape); }
};

using Types = std::vector<SymbolicType>;

// A condition that a shape rule cannot decide until the named dims have sizes: `a` equals `b`.
struct Assumption {
  static Assumption AtMost(const DimExpr& size, const DimExpr& most) {
    return {Larger(size - most, 0), 0};
  }

  // Returns false only if these sizes are known to break it.
  bool HoldsAt(const DimSizes& sizes) const;

  DimExpr a;
  DimExpr b;
  bool broadcasts = false;  // If this is set, it is enough that either side is 1.
};

using Assumptions = std::vector<Assumption>;

// The types of a node's inputs. A rule compares sizes only through the members here, because sizes
// that differ in form, such as n and m, may turn out to be equal.
class ShapeContext {
 public:
  // What cannot be decided is appended to `assumed`, unless that is null.
  ShapeContext(const Program& program, std::span<const VarId> inputs, Assumptions* assumed);

  int size() const { return Count(types_); }
  const SymbolicType& operator[](int input) const { return types_[input]; }
  std::string NameOf(int input) const { return program_.NameOf(inputs_[input]); }

  // Each of these returns false only if no sizes of the named dims make the comparison true.
  bool MayEqual(const DimExpr& a, const DimExpr& b) const;
  bool MayEqual(std::span<const DimExpr> a, std::span<const DimExpr> b) const;
  bool MayBeAtMost(const DimExpr& size, const DimExpr& most) const;

  // Returns the shape that both broadcast to, by NumPy's rules.
  absl::StatusOr<DimExprs> Broadcast(const DimExprs& a, const DimExprs& b) const;

  // Refuses negative sizes, too high a rank and too many elements.
  absl::Status CheckShape(const DimExprs& shape) const;

 private:
  const Program& program_;
  std::span<const VarId> inputs_;
  Assumptions* assumed_;
  Types types_;
};

// Shape rules use these checks. `role` is what the operator calls the input.
absl::Status RequireFloat(std::string_view role, const SymbolicType& type);
absl::Status RequireIntegers(std::string_view role, const SymbolicType& type);
absl::Status RequireSameType(const ShapeContext& in, int first, int second);

// Applies the node's shape rule, and stores the types of its outputs. The inputs must have types.
// An error does not name the node.
absl::Status InferTypes(Program& program, const Node& node, Assumptions* assumed = nullptr);

}  // namespace plait::internal
