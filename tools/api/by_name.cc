#include "plait/tools/api/by_name.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "plait/graph/file/fields.h"
#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/graph/passes/passes.h"
#include "plait/ops/elementwise/patterns.h"
#include "plait/ops/source/source.h"

namespace plait {
namespace internal {
namespace {

absl::Status ReadAttributes(Operator& op, std::string_view text) {
  ABSL_ASSIGN_OR_RETURN(const Json json, ParseJson(std::string(text)));
  Fields fields(json);
  for (const Attribute& attribute : op.attributes()) fields.Read(attribute);
  return fields.Finish();
}

Var VarOrConstant(Graph& graph, const ArgOrNumber& input) {
  if (const auto* real = std::get_if<double>(&input.number)) {
    return constant(graph, *real, DType::kF32, input.where);
  }
  const auto* integer = std::get_if<int64_t>(&input.number);
  if (integer == nullptr) return input;  // NOLINT(cppcoreguidelines-slicing)
  return constant(graph, *Tensor::Of<int64_t>({}, {*integer}), {}, input.where);
}

void RemoveVarsFrom(VarId first, Program& program) {
  while (!program.nodes.empty() && program.nodes.back().IsFrom(first)) program.nodes.pop_back();
  for (Program::Sources* sources : program.AllSources()) {
    while (!sources->vars.empty() && sources->vars.back() >= first) {
      sources->vars.pop_back();
      sources->declared.pop_back();
    }
  }
  program.vars.resize(first);
}

}  // namespace
}  // namespace internal

absl::StatusOr<std::vector<Var>> AddOperator(Graph& graph, std::string_view op,
                                             std::span<const ArgOrNumber> inputs,
                                             std::string_view attributes, SourceLocation where) {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<internal::Operator> made,
                        internal::GetBuiltins().operators.Make(op));
  ABSL_RETURN_IF_ERROR(internal::Annotate(op, internal::ReadAttributes(*made, attributes)));
  const internal::OperatorInfo info = made->info();
  ABSL_RETURN_IF_ERROR(internal::Annotate(op, info.CheckInputCount(internal::Count(inputs))));
  const std::optional<internal::Function> function = internal::FunctionOf(*made);
  if (function && inputs.size() > 1 && std::ranges::any_of(inputs, &Var::operator bool)) {
    return std::vector{internal::ApplyFunction(*function, inputs)};
  }
  std::vector<Var> vars;
  vars.reserve(inputs.size());
  for (const ArgOrNumber& input : inputs) vars.push_back(internal::VarOrConstant(graph, input));
  std::vector<Var> outputs = internal::AddNode(std::move(made), vars, where, &graph.program());
  outputs.resize(outputs.size() - info.saved_outputs);
  return outputs;
}

absl::Status TryBuilding(Graph& graph, absl::FunctionRef<absl::Status()> build) {
  internal::Program& program = graph.program();
  ABSL_RETURN_IF_ERROR(program.status);
  const internal::VarId first = internal::Count(program.vars);
  absl::Status status = internal::CatchExceptions([&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(build());
    return internal::CheckAdditions(program, first);
  });
  if (status.ok()) return status;
  program.status = absl::OkStatus();
  internal::RemoveVarsFrom(first, program);
  return status;
}

}  // namespace plait
