#include "plait/graph/ir/program.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_join.h>

#include "plait/graph/ir/operator.h"

namespace plait::internal {
namespace {

absl::Status CheckNode(const Program& program, const Operator& op, std::span<const Var> inputs) {
  if (!program.specialised && Count(program.nodes) >= Program::kMaxNodes) {
    return PastLimit("the graph is past the limit of ", Program::kMaxNodes, " nodes");
  }
  for (const Var& input : inputs) {
    if (input.program() == &program) continue;
    return BadInput("input ", &input - inputs.data(),
                    input ? " belongs to another graph" : " is a null var");
  }
  return op.info().CheckInputCount(Count(inputs));
}

}  // namespace

VarId Program::NewVar(std::string name) {
  vars.emplace_back().name = std::move(name);
  return Count(vars) - 1;
}

VarId Program::Declare(Sources& sources, Declaration declaration) {
  sources.vars.push_back(NewVar(declaration.name));
  sources.declared.push_back(std::move(declaration));
  return sources.vars.back();
}

int Program::ParamOf(VarId var) const {
  const auto found = std::ranges::lower_bound(params.vars, var);
  return found != params.vars.end() && *found == var ? static_cast<int>(found - params.vars.begin())
                                                     : kNone;
}

std::vector<VarId> Program::Results() const {
  std::vector<VarId> results;
  results.reserve(outputs.size() + updates.size());
  for (const Output& output : outputs) results.push_back(output.var);
  for (const Update& update : updates) {
    if (applies_updates) results.push_back(update.var);
  }
  return results;
}

void Program::Redirect(std::span<const VarId> replacement) {
  const auto redirect = [&](VarId& var) {
    var = var < Count(replacement) ? replacement[var] : var;
  };
  for (Output& output : outputs) redirect(output.var);
  for (Update& update : updates) redirect(update.var);
  for (Span& span : recomputed) {
    std::ranges::for_each(span.from, redirect);
    std::ranges::for_each(span.to, redirect);
  }
}

std::string Program::NameOf(VarId var) const {
  return vars[var].name.empty() ? absl::StrCat("%", var) : vars[var].name;
}

std::string Program::Label(const Node& node) const {
  if (node.purpose != nullptr) return *node.purpose;
  const std::string name = node.outputs.empty() ? "a node" : NameOf(node.outputs[0]);
  if (node.where.line() == 0) return absl::StrCat(name, " (", node.op->info().name, ")");
  const std::string_view path = node.where.file_name();
  return absl::StrCat(name, " (", node.op->info().name, " at ", path.substr(path.rfind('/') + 1),
                      ":", node.where.line(), ")");
}

absl::Status Program::Infer(const Node& node) {
  const absl::Status inferred = [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(Types types, node.op->Infer(VarNodes(*this, node.inputs)));
    for (int i = 0; i < Count(node.outputs); ++i) {
      ABSL_RETURN_IF_ERROR(CheckShape(types[i].shape));
      if (!IsGraphType(types[i].dtype)) return ParseDType(Name(types[i].dtype)).status();
      static_cast<TensorType&>(vars[node.outputs[i]]) = std::move(types[i]);
    }
    return absl::OkStatus();
  }();
  return inferred.ok() ? inferred : Annotate(Label(node), inferred);
}

std::vector<Var> AddNode(std::shared_ptr<const Operator> op, std::span<const Var> inputs,
                         std::source_location where, Program* program) {
  const OperatorInfo info = op->info();
  std::vector<Var> outputs(info.OutputCount(Count(inputs)) + info.saved_outputs);
  for (const Var& input : inputs) program = program != nullptr ? program : input.program();
  if (program == nullptr) return outputs;  // Using these null vars will be the error.

  const absl::Status checked = CheckNode(*program, *op, inputs);
  Node node{.op = std::move(op), .where = where};
  for (const Var& input : inputs) node.inputs.push_back(input.id());
  for (Var& output : outputs) output = Var(program, node.outputs.emplace_back(program->NewVar()));
  if (!checked.ok()) {
    program->status.Update(Annotate(program->Label(node), checked));
    return outputs;
  }
  if (program->specialised && program->status.ok()) program->status = program->Infer(node);
  program->nodes.push_back(std::move(node));
  return outputs;
}

TensorType TypeOf(Var var) {
  const TensorType& type = var.program()->vars[var.id()];
  return type;
}

std::string Listing(const Program& program) {
  const absl::StatusOr<Mesh> mesh = Mesh::Create(program.mesh);
  const auto name = [&](std::string* out, VarId id) { *out += program.NameOf(id); };
  const auto describe = [&](std::string* out, VarId id) {
    const VarNode& var = program.vars[id];
    *out += program.NameOf(id);
    if (program.specialised) absl::StrAppend(out, " ", var.dtype, ToString(var.shape));
    if (mesh.ok() && !var.distribution.replicated()) {
      absl::StrAppend(out, " {", ToString(var.distribution.Describe(*mesh)), "}");
    }
  };
  std::string text;
  for (const Node& node : program.nodes) {
    absl::StrAppend(&text, absl::StrJoin(node.outputs, ", ", describe), " = ", node.op->info().name,
                    "(", absl::StrJoin(node.inputs, ", ", name), ")", FormatAttributes(*node.op),
                    "\n");
  }
  return text;
}

}  // namespace plait::internal
