// Named dims: finding them in a program, and giving them sizes.
#pragma once

#include <map>
#include <set>
#include <string>

#include "plait/graph/ir/program.h"

namespace plait::internal {

// Those of the inputs' shapes and of the operators' attributes.
std::set<std::string> DimNames(const Program& program);

// An error if `sizes` has a dim that the program lacks.
absl::Status CheckDimNames(const Program& program, const DimSizes& sizes);

// See Graph::InferDims.
absl::StatusOr<DimSizes> InferDims(const Program& program,
                                   const std::map<std::string, Shape>& shapes, DimSizes known);

absl::StatusOr<int64_t> SizeOf(const Dim& dim, const DimSizes& sizes);
absl::StatusOr<Shape> ShapeOf(const std::vector<Dim>& dims, const DimSizes& sizes);

}  // namespace plait::internal
