// The named dims of a program: finding them, giving them sizes, and naming those at fault.
#pragma once

#include <map>
#include <set>
#include <string>

#include "plait/graph/ir/shape_rule.h"

namespace plait::internal {

// Returns the names in the shapes of the inputs and states, and in the operators' attributes.
std::set<std::string> DimNames(const Program& program);

// Returns an error if `sizes` has a dim that the program lacks.
absl::Status CheckDimNames(const Program& program, const DimSizes& sizes);

// Graph::InferDims describes this.
absl::StatusOr<DimSizes> InferDims(const Program& program,
                                   const std::map<std::string, Shape>& shapes, DimSizes known);

absl::StatusOr<int64_t> SizeOf(const Dim& dim, const DimSizes& sizes);
absl::StatusOr<Shape> ShapeOf(const std::vector<Dim>& dims, const DimSizes& sizes);

// Replaces each named dim or formula in the node's attributes by what `value_of` gives for it.
absl::Status BindDims(Node& node, absl::FunctionRef<absl::StatusOr<Dim>(const Dim&)> value_of);

// Replaces the named dims of a program that is not specialised by other expressions, and works out
// the vars' symbolic shapes again. Returns what the shape rules assume.
absl::StatusOr<Assumptions> Substitute(Program& program, DimExpr::Lookup lookup);

// Returns the sizes of these dims by the inputs that have them: `x (input): axis 1 ("seq") is 600`.
std::string DescribeDims(const Program& program, const std::set<std::string>& names,
                         const DimSizes& sizes);

// Returns `cause` after the dims that break an assumption and, if the assumption bounds a single
// dim, that bound.
absl::Status BlameDims(const Program& program, const Assumption& broken, const DimSizes& sizes,
                       const absl::Status& cause);

}  // namespace plait::internal
