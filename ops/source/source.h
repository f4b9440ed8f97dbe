// Operators with no inputs. Their results are replicated.
#pragma once

#include <optional>
#include <source_location>

#include "plait/graph/ir/graph.h"

namespace plait {

// Unlike a param, a constant is part of the graph and never of the weights. Its default dtype is
// the tensor's, except that f64 becomes f32 and other integer types become i64.
Var constant(Graph& graph, const Tensor& value, std::optional<DType> dtype = {},
             SourceLocation where = std::source_location::current());
Var constant(Graph& graph, double value, DType dtype = DType::kF32,
             SourceLocation where = std::source_location::current());

// Returns 0, 1, ..., stop - 1.
Var arange(Graph& graph, Dim stop, DType dtype = DType::kI64,
           SourceLocation where = std::source_location::current());

// Returns the size of a dim, or the value of a formula, as an i64 scalar.
Var size(Graph& graph, Dim dim, SourceLocation where = std::source_location::current());

namespace internal {

// Rules that build nodes use these. Each adds to the graph of its first argument, and `ScalarLike`
// also takes its dtype from there.
Var ScalarLike(Var like, double value);
Var ScalarBeside(Var other, double value, DType dtype);
Var ConstantBeside(Var other, const Tensor& value, DType dtype, SourceLocation where);
Var ArangeBeside(Var other, int64_t stop);

}  // namespace internal
}  // namespace plait
