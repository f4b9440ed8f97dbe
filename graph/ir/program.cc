#include "plait/graph/ir/program.h"

#include <algorithm>
#include <ranges>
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

bool Node::IsComputed(std::span<const int> reads) const {
  return std::ranges::any_of(outputs, [&](VarId var) { return reads[var] > 0; });
}

VarId Program::NewVar(std::string name) {
  vars.emplace_back().name = std::move(name);
  return Count(vars) - 1;
}

VarId Program::Declare(Sources& sources, Declaration declaration) {
  VarNode& var = vars[sources.vars.emplace_back(NewVar(declaration.name))];
  var.dtype = declaration.dtype;
  DimExprs shape;
  for (const Dim& dim : declaration.shape) {
    shape.push_back(dim.named() ? DimExpr::Named(dim.name) : dim.size);
  }
  if (IsGraphType(var.dtype) && ShapeContext(*this, {}, nullptr).CheckShape(shape).ok()) {
    var.symbolic_shape = std::make_shared<const DimExprs>(std::move(shape));
  }
  sources.declared.push_back(std::move(declaration));
  return sources.vars.back();
}

int Program::ParamOf(VarId var) const {
  const auto found = std::ranges::lower_bound(params.vars, var);
  return found != params.vars.end() && *found == var ? static_cast<int>(found - params.vars.begin())
                                                     : kNone;
}

bool Program::WeightsOverride(int param) const {
  const auto holds = [&](const auto& model) {
    return params.declared[param].name.starts_with(model.first + ".");
  };
  return param < overridden_params || (param < own_params() && std::ranges::any_of(models, holds));
}

std::string_view Program::RoleOf(const Sources& sources) const {
  return &sources == &inputs ? "input" : &sources == &params ? "param" : "state";
}

bool Program::WritesState(const Node& node) const {
  return !node.inputs.empty() && states.Has(node.inputs[0]) &&
         node.op->info().kind == Kind::kAppend;
}

void Program::RemoveParam(int index) {
  std::erase(optional_inputs, std::exchange(vars[params.vars[index]].name, ""));
  params.vars.erase(params.vars.begin() + index);
  params.declared.erase(params.declared.begin() + index);
  if (index < overridden_params) --overridden_params;
  for (Update& update : updates) update.param -= update.param > index ? 1 : 0;
}

std::vector<std::string> Program::OutputNames() const {
  std::vector<std::string> names(outputs.size());
  std::ranges::transform(outputs, names.begin(), &Output::name);
  return names;
}

std::vector<VarId> Program::Results() const {
  std::vector<VarId> results;
  results.reserve(outputs.size() + updates.size());
  for (const Output& output : outputs) results.push_back(output.var);
  for (const Update& update : updates) {
    if (applies_updates) results.push_back(update.var);
  }
  for (const Node& node : nodes) {
    if (WritesState(node)) results.push_back(node.outputs[0]);
  }
  return results;
}

std::vector<bool> Program::LiveVars() const {
  std::vector<bool> live(vars.size());
  for (const VarId var : Results()) live[var] = true;
  for (const Node& node : std::views::reverse(nodes)) {
    if (std::ranges::none_of(node.outputs, [&](VarId var) { return live[var]; })) continue;
    for (const VarId input : node.inputs) live[input] = true;
  }
  return live;
}

std::vector<int> Program::CountReads(std::span<const VarId> results) const {
  std::vector<int> reads(vars.size());
  for (const VarId var : results) ++reads[var];
  for (const Node& node : std::views::reverse(nodes)) {
    if (!node.IsComputed(reads)) continue;
    const OperatorInfo info = node.op->info();
    for (int i = 0; i < Count(node.inputs); ++i) reads[node.inputs[i]] += info.Reads(i) ? 1 : 0;
  }
  return reads;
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
  if (node.where.line == 0) return absl::StrCat(name, " (", node.op->info().name, ")");
  const std::string_view path = node.where.file;
  return absl::StrCat(name, " (", node.op->info().name, " at ", path.substr(path.rfind('/') + 1),
                      ":", node.where.line, ")");
}

std::vector<Var> AddNode(std::shared_ptr<const Operator> op, std::span<const Var> inputs,
                         SourceLocation where, Program* program) {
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
  const auto has_type = [&](VarId var) { return program->vars[var].symbolic_shape != nullptr; };
  if (!program->specialised) {
    // A mistake leaves the outputs without types, which is how `CheckDeclarations` finds it.
    if (std::ranges::all_of(node.inputs, has_type)) InferTypes(*program, node).IgnoreError();
  } else if (program->status.ok()) {
    const absl::Status inferred = InferTypes(*program, node);
    if (!inferred.ok()) program->status = Annotate(program->Label(node), inferred);
  }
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
  for (int loop = 0; const Node& node : program.nodes) {
    if (std::exchange(loop, node.loop) != node.loop && loop != 0) {
      absl::StrAppend(&text, "for each of ", program.micro_batches, " micro-batches:\n");
    }
    if (loop != 0) text += "  ";
    absl::StrAppend(&text, absl::StrJoin(node.outputs, ", ", describe), " = ", node.op->info().name,
                    "(", absl::StrJoin(node.inputs, ", ", name), ")", FormatAttributes(*node.op),
                    "\n");
  }
  return text;
}

}  // namespace plait::internal
