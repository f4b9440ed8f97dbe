// This header is for operators of your own. They use the same interface as the built-in ones, which
// docs/adding-an-operator.md explains.
#pragma once

// IWYU pragma: begin_exports
#include "plait/graph/ir/operator.h"
#include "plait/plait.h"
// IWYU pragma: end_exports

namespace plait::custom {

// NOLINTBEGIN(misc-unused-using-decls)
// These define an operator and its rules.
using internal::Apply;
using internal::Attributes;
using internal::Backward;
using internal::BadInput;
using internal::Cloneable;
using internal::Consecutive;
using internal::DimExpr;
using internal::Gradients;
using internal::kWhole;
using internal::Labels;
using internal::OperatorInfo;
using internal::RequireFloat;
using internal::ShapeContext;
using internal::ShardingChoice;
using internal::ShardingContext;
using internal::Types;

// These define its kernels.
using internal::GrainFor;
using internal::KernelContext;
using internal::KernelFn;
using internal::Operand;
using internal::Piece;
using internal::Signature;
namespace cuda = internal::cuda;  // NOLINT(misc-unused-alias-decls)

// The operators that a graph file may name.
using internal::Registry;
// NOLINTEND(misc-unused-using-decls)

// Returns a registry of the built-in operators, to which you add your own.
Registry Builtins();

// These work as the functions of the same names in plait.h do.
absl::StatusOr<Graph> LoadGraph(const std::string& path, const Registry& operators);
absl::Status SaveGraph(const Graph& graph, const std::string& path, const Registry& operators);
absl::StatusOr<Graph> ParseGraph(std::string_view text, const Registry& operators);
absl::StatusOr<std::string> FormatGraph(const Graph& graph, const Registry& operators);

}  // namespace plait::custom
