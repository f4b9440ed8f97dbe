#include "plait/graph/ir/graph.h"

#include <fnmatch.h>

#include <algorithm>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/ir/dims.h"
#include "plait/graph/ir/loop.h"
#include "plait/graph/ir/program.h"

namespace plait {

using internal::BadInput;
using internal::Program;

namespace {

bool Owns(Program& program, Var var, std::string_view role) {
  if (var.program() == &program) return true;
  program.status.Update(BadInput(role, var ? " belongs to another graph" : " is a null var"));
  return false;
}

}  // namespace

DType Var::dtype() const { return program_ == nullptr ? DType::kF32 : program_->vars[id_].dtype; }

std::vector<Dim> Var::shape() const {
  if (program_ != nullptr) {
    const internal::VarNode& var = program_->vars[id_];
    if (program_->specialised) return {var.shape.begin(), var.shape.end()};
    if (var.symbolic_shape != nullptr) return internal::DimsOf(*var.symbolic_shape);
  }
  std::vector<Dim> unknown(internal::kMaxRank, "=?");
  return unknown;
}

Var Var::Named(std::string name) const {
  const auto declares = [&](const Program::Sources* sources) { return sources->Has(id_); };
  if (program_ != nullptr && std::ranges::none_of(program_->AllSources(), declares)) {
    program_->vars[id_].name = std::move(name);
  }
  return *this;
}

std::string Var::name() const { return program_ == nullptr ? "" : program_->vars[id_].name; }

bool Declaration::Matches(const std::string& pattern) const {
  const auto matches = [&](const std::string& text) {
    return !text.empty() && (pattern == text || fnmatch(pattern.c_str(), text.c_str(), 0) == 0);
  };
  return matches(name) || matches(alias);
}

Graph::Graph(std::vector<MeshAxis> mesh) : program_(std::make_unique<Program>()) {
  program_->mesh = std::move(mesh);
}

Graph::Graph(Graph&&) noexcept = default;
Graph& Graph::operator=(Graph&&) noexcept = default;
Graph::~Graph() = default;

Var Graph::Input(std::string name, DType dtype, std::vector<Dim> shape, Placement placement) {
  return {program_.get(),
          program_->Declare(program_->inputs,
                            {std::move(name), dtype, std::move(shape), std::move(placement)})};
}

Var Graph::Param(std::string name, DType dtype, const Shape& shape, ParamOptions options) {
  std::string key = options.key.empty() ? name : std::move(options.key);
  Declaration param{std::move(name),
                    dtype,
                    {shape.begin(), shape.end()},
                    std::move(options.placement),
                    std::move(key),
                    std::move(options.value)};
  return {program_.get(), program_->Declare(program_->params, std::move(param))};
}

Var Graph::State(std::string name, DType dtype, std::vector<Dim> shape, Placement placement) {
  return {program_.get(),
          program_->Declare(program_->states,
                            {std::move(name), dtype, std::move(shape), std::move(placement)})};
}

void Graph::Output(std::string name, Var var) {
  if (!Owns(*program_, var, absl::StrCat("output \"", name, "\""))) return;
  if (program_->vars[var.id()].name.empty()) var.Named(name);
  program_->outputs.push_back({std::move(name), var.id()});
}

void Graph::Update(Var param, Var value) {
  if (!Owns(*program_, param, "the param of an update") ||
      !Owns(*program_, value, "the value of an update")) {
    return;
  }
  if (const int index = program_->ParamOf(param.id()); index >= 0) {
    program_->updates.push_back({index, value.id()});
  } else {
    program_->status.Update(
        BadInput("updates: \"", program_->NameOf(param.id()), "\" is not a param"));
  }
}

void Graph::Recompute(const std::vector<Var>& from, const std::vector<Var>& to) {
  const auto ids = [&](const std::vector<Var>& vars) {
    std::vector<internal::VarId> own;
    for (const Var& var : vars) {
      if (Owns(*program_, var, "an end of a recomputed span")) own.push_back(var.id());
    }
    return own;
  };
  program_->recomputed.push_back({ids(from), ids(to)});
}

absl::StatusOr<Var> Graph::Find(std::string_view name) const {
  std::vector<std::string_view> known;
  for (int id = internal::Count(program_->vars) - 1; id >= 0; --id) {
    const std::string& given = program_->vars[id].name;
    if (!given.empty() && known.emplace_back(given) == name) return Var(program_.get(), id);
  }
  std::ranges::reverse(known);
  return internal::UnknownName("var", name, known);
}

void Graph::SetWeights(std::string path) {
  program_->weights = std::move(path);
  program_->overridden_params = internal::Count(program_->params.vars);
}

void Graph::SetMeshAxis(const std::string& name, int64_t size) {
  const auto axis = std::ranges::find(program_->mesh, name, &MeshAxis::name);
  if (axis == program_->mesh.end()) {
    program_->mesh.push_back({name, size});
  } else {
    axis->size = size;
  }
}

void Graph::SetPlacement(std::string_view name, Placement placement) {
  std::vector<std::string_view> known;
  for (Program::Sources* sources : program_->AllSources()) {
    for (Declaration& declaration : sources->declared) {
      if (known.emplace_back(declaration.name) != name) continue;
      declaration.placement = std::move(placement);
      return;
    }
  }
  program_->status.Update(internal::UnknownName("input or param", name, known));
}

void Graph::EditPlacements(const std::function<void(const std::string&, Placement&)>& edit) {
  for (Program::Sources* sources : program_->AllSources()) {
    for (Declaration& declared : sources->declared) edit(declared.name, declared.placement);
  }
}

absl::Status Graph::RequireInputs(const std::set<std::string>& names) {
  Program& program = *program_;
  const std::set<std::string_view> optional(optional_inputs().begin(), optional_inputs().end());
  std::map<std::string_view, bool> is_updated;  // It has an entry for each param.
  for (const Declaration& param : params()) is_updated[param.name] = false;
  for (const auto& [param, var] : program.updates) is_updated[params()[param].name] = true;
  for (const std::string& name : names) {
    const auto refuse = [&](const char* why) { return BadInput(name, " cannot be fed: ", why); };
    if (!optional.contains(name)) return refuse("it is no optional input");
    if (!is_updated.contains(name)) {
      return refuse("its default decides a shape, or nothing reads it");
    }
    if (is_updated[name]) return refuse("the graph updates it");
  }

  std::map<internal::VarId, Declaration> fed;
  for (int i = 0; const internal::VarId var : program.inputs.vars) fed[var] = inputs()[i++];
  const Program::Sources before = std::exchange(program.params, {});
  const int overridden = std::exchange(program.overridden_params, 0);
  for (int i = 0; i < internal::Count(before.vars); ++i) {
    const Declaration& param = before.declared[i];
    if (names.contains(param.name)) {
      fed[before.vars[i]] = {param.name, param.dtype, param.shape, param.placement};
      continue;
    }
    program.params.vars.push_back(before.vars[i]);
    program.params.declared.push_back(param);
    if (i < overridden) ++program.overridden_params;
  }
  program.inputs = {};
  for (auto& [var, input] : fed) {
    program.inputs.vars.push_back(var);
    program.inputs.declared.push_back(std::move(input));
  }
  for (auto& [param, var] : program.updates) param = program.ParamOf(before.vars[param]);
  std::erase_if(program.optional_inputs, [&](const auto& name) { return names.contains(name); });
  return absl::OkStatus();
}

void Graph::SetMaxSize(const std::string& dim, int64_t max) { program_->max_sizes[dim] = max; }

const std::vector<MeshAxis>& Graph::mesh() const { return program_->mesh; }
const std::string& Graph::weights() const { return program_->weights; }
const std::vector<Declaration>& Graph::inputs() const { return program_->inputs.declared; }
const std::vector<Declaration>& Graph::params() const { return program_->params.declared; }
const std::vector<Declaration>& Graph::states() const { return program_->states.declared; }
const std::vector<std::string>& Graph::optional_inputs() const { return program_->optional_inputs; }
const std::map<std::string, std::string>& Graph::models() const { return program_->models; }
std::vector<std::string> Graph::outputs() const { return program_->OutputNames(); }

std::vector<Var> Graph::output_vars() const {
  std::vector<Var> vars;
  vars.reserve(program_->outputs.size());
  for (const Program::Output& output : program_->outputs) vars.emplace_back(&program(), output.var);
  return vars;
}

std::vector<NodeDescription> Graph::nodes() const {
  std::vector<NodeDescription> all;
  internal::LoopNesting nesting(*program_);
  for (const internal::Node& node : program_->nodes) {
    const internal::OperatorInfo info = node.op->info();
    NodeDescription& described = all.emplace_back();
    described.op = info.name;
    nesting.Add(node);
    described.in_loop = !node.outputs.empty() && !nesting.Around(node.outputs[0]).empty();
    for (const int id : node.inputs) described.inputs.emplace_back(&program(), id);
    for (const int id : node.outputs) described.outputs.emplace_back(&program(), id);
    described.outputs.resize(node.outputs.size() - info.saved_outputs);
    for (const internal::Attribute& attribute : AttributesOf(*node.op)) {
      described.attributes.emplace(attribute.name, Format(attribute));
    }
  }
  return all;
}

absl::StatusOr<DimSizes> Graph::InferDims(const std::map<std::string, Shape>& shapes,
                                          DimSizes known) const {
  ABSL_RETURN_IF_ERROR(internal::CheckDimNames(*program_, known));
  return internal::InferDims(*program_, shapes, std::move(known));
}

std::vector<Var> grad(const std::vector<Var>& of, const std::vector<Var>& wrt,
                      const std::vector<Var>& seeds, SourceLocation where) {
  std::vector<Var> inputs = of;
  inputs.insert(inputs.end(), wrt.begin(), wrt.end());
  inputs.insert(inputs.end(), seeds.begin(), seeds.end());
  return internal::AddNode(
      std::make_shared<internal::Grad>(internal::Count(of), internal::Count(wrt)), inputs, where);
}

std::vector<Var> grad(Arg of, const std::vector<Var>& wrt) { return grad({of}, wrt, {}, of.where); }

}  // namespace plait
