#include "plait/graph/ir/models.h"

#include <algorithm>
#include <filesystem>
#include <unordered_map>
#include <utility>

#include <absl/strings/str_join.h>

#include "plait/graph/ir/dims.h"
#include "plait/graph/ir/operator.h"

namespace plait {
namespace internal {
namespace {

std::string FileOf(const Program& model) {
  const auto own = model.models.find("");
  return own == model.models.end() ? "" : own->second;
}

// Everything is checked before anything is added, so a refusal leaves the graph as it was.
class ModelAdder {
 public:
  ModelAdder(Program& graph, const Program& model, const std::string& name)
      : graph_(graph), model_(model), name_(name), vars_(model.vars.size()) {}

  absl::StatusOr<std::vector<Var>> Add(const std::vector<Var>& inputs) && {
    ABSL_RETURN_IF_ERROR(CheckModel());
    ABSL_RETURN_IF_ERROR(BindInputs(inputs));
    ABSL_RETURN_IF_ERROR(FindParams());
    if (!graph_.models.contains(name_)) Declare();
    for (const auto& [dim, most] : model_.max_sizes) {
      const Dim outer = SizeOf(dim).dim();
      if (!outer.named() || IsFormula(outer)) continue;
      int64_t& bound = graph_.max_sizes.try_emplace(outer.name, most).first->second;
      bound = std::min(bound, most);
    }
    for (const Node& node : model_.nodes) ABSL_RETURN_IF_ERROR(AddCopyOf(node));
    for (Program::Span span : model_.recomputed) {
      for (VarId& var : span.from) var = vars_[var].id();
      for (VarId& var : span.to) var = vars_[var].id();
      graph_.recomputed.push_back(std::move(span));
    }
    std::vector<Var> outputs;
    outputs.reserve(model_.outputs.size());
    for (const Program::Output& output : model_.outputs) outputs.push_back(vars_[output.var]);
    return outputs;
  }

 private:
  std::string Prefixed(const std::string& name) const {
    return name.empty() ? name : absl::StrCat(name_, ".", name);
  }

  DimExpr SizeOf(const std::string& dim) const {
    const auto bound = sizes_.find(dim);
    return bound == sizes_.end() ? DimExpr::Named(dim) : bound->second;
  }

  absl::Status CheckModel() const {
    ABSL_RETURN_IF_ERROR(model_.status);
    if (!model_.weights.empty()) {
      return BadInput("the model's params are in ", model_.weights,
                      ", so give the path of its graph file in place of the graph");
    }
    if (name_.empty()) return BadInput("a model needs a name");
    if (&model_ == &graph_) return BadInput("a graph cannot be a part of itself");
    const auto trains = [](const Node& node) { return node.op->info().kind == Kind::kOptimiser; };
    if (!model_.updates.empty() || !model_.states.vars.empty() ||
        std::ranges::any_of(model_.nodes, trains)) {
      return BadInput("a graph with updates, optimisers or states cannot be a part of another");
    }
    if (graph_.nodes.size() + model_.nodes.size() > Program::kMaxNodes ||
        graph_.params.vars.size() + model_.params.vars.size() > Program::kMaxNodes) {
      return PastLimit("the graph is past the limit of ", Program::kMaxNodes, " nodes or params");
    }
    const auto same = graph_.models.find(name_);
    for (const auto& [other, file] : graph_.models) {
      if (same != graph_.models.end()) break;  // Its own parts extend its name.
      if (!other.starts_with(name_ + ".") && !name_.starts_with(other + ".")) continue;
      return BadInput("the params of the models \"", name_, "\" and \"", other,
                      "\" could not be told apart; choose a name that does not extend the other");
    }
    if (std::error_code error; same == graph_.models.end() || same->second == FileOf(model_) ||
                               std::filesystem::equivalent(same->second, FileOf(model_), error)) {
      return absl::OkStatus();
    }
    return BadInput("the name \"", name_, "\" is that of ",
                    same->second.empty() ? "another model" : same->second, " already");
  }

  absl::Status BindInputs(const std::vector<Var>& inputs) {
    const std::vector<Declaration>& wanted = model_.inputs.declared;
    if (inputs.size() != wanted.size()) {
      const auto name = [](std::string* out, const Declaration& input) { *out += input.name; };
      return BadInput("the model takes [", absl::StrJoin(wanted, ", ", name), "], but it is given ",
                      inputs.size(), inputs.size() == 1 ? " input" : " inputs");
    }
    for (int i = 0; i < Count(inputs); ++i) {
      if (inputs[i].program() != &graph_) {
        return BadInput("input ", i, inputs[i] ? " belongs to another graph" : " is a null var");
      }
      vars_[model_.inputs.vars[i]] = inputs[i];
      // A var that follows from a mistake has no shape, and `Compile` will report that mistake.
      const VarNode& given = graph_.vars[inputs[i].id()];
      if (given.symbolic_shape == nullptr) continue;
      const absl::Status bound = Bind(wanted[i], given.dtype, *given.symbolic_shape);
      if (bound.ok()) continue;
      return BadInput("the model's input ", wanted[i].name, " is ", wanted[i].dtype,
                      Format(wanted[i].shape), ", but ", graph_.NameOf(inputs[i].id()), " is ",
                      given.dtype, Format(inputs[i].shape()), bound.message());
    }
    return absl::OkStatus();
  }

  // No node would check a size that the model takes for granted, so it must be equal in form.
  absl::Status Bind(const Declaration& wanted, DType dtype, const DimExprs& shape) {
    if (dtype != wanted.dtype) return BadInput("; cast it");
    if (shape.size() != wanted.shape.size()) return BadInput("");
    for (int axis = 0; const Dim& dim : wanted.shape) {
      const DimExpr& size = shape[axis++];
      if (!dim.named()) {
        if (size == dim.size) continue;
        return BadInput("; declare that size, or export the model with a name for it");
      }
      if (const DimExpr& earlier = sizes_.try_emplace(dim.name, size).first->second;
          earlier != size) {
        return BadInput(", and \"", dim.name, "\" is ", earlier, " already");
      }
      const auto most = model_.max_sizes.find(dim.name);
      if (most != model_.max_sizes.end() && size.number() > most->second) {
        return BadInput(", and \"", dim.name, "\" may be at most ", most->second);
      }
    }
    return absl::OkStatus();
  }

  absl::Status FindParams() {
    std::unordered_map<std::string_view, VarId> declared;
    for (const Program::Sources* sources : graph_.AllSources()) {
      for (const VarId var : sources->vars) declared.emplace(graph_.vars[var].name, var);
    }
    const bool shared = graph_.models.contains(name_);
    for (int i = 0; const Declaration& param : model_.params.declared) {
      const auto found = declared.find(Prefixed(param.name));
      const Var same = found == declared.end() ? Var() : Var(&graph_, found->second);
      if (same && !shared) return BadInput("\"", same.name(), "\" is defined twice");
      if (shared && (!same || same.dtype() != param.dtype || same.shape() != param.shape)) {
        return BadInput("the name \"", name_, "\" is that of another model already");
      }
      vars_[model_.params.vars[i++]] = same;
    }
    return absl::OkStatus();
  }

  void Declare() {
    graph_.models[name_] = FileOf(model_);
    for (const auto& [name, file] : model_.models) {
      if (!name.empty()) graph_.models[Prefixed(name)] = file;
    }
    for (const auto& [name, value] : model_.folded) graph_.folded[Prefixed(name)] = value;
    for (const MeshAxis& axis : model_.mesh) {
      if (std::ranges::count(graph_.mesh, axis.name, &MeshAxis::name) > 0) continue;
      graph_.mesh.push_back(axis);
    }
    for (int i = 0; Declaration param : model_.params.declared) {
      for (std::string* name : {&param.name, &param.key, &param.alias}) *name = Prefixed(*name);
      vars_[model_.params.vars[i++]] = {&graph_, graph_.Declare(graph_.params, std::move(param))};
    }
  }

  absl::Status AddCopyOf(Node node) {
    ABSL_RETURN_IF_ERROR(BindDims(node, [&](const Dim& dim) {
      const auto lookup = [&](const std::string& name) { return SizeOf(name); };
      return (sizes_.contains(dim.name) ? SizeOf(dim.name) : DimExpr::Of(dim, lookup)).dim();
    }));
    std::vector<Var> inputs;
    inputs.reserve(node.inputs.size());
    for (const VarId input : node.inputs) inputs.push_back(vars_[input]);
    const std::vector<Var> outputs = AddNode(std::move(node.op), inputs, node.where, &graph_);
    for (int i = 0; const VarId output : node.outputs) {
      vars_[output] = outputs[i++].Named(Prefixed(model_.vars[output].name));
    }
    return absl::OkStatus();
  }

  Program& graph_;
  const Program& model_;
  const std::string& name_;
  std::vector<Var> vars_;                 // This has the graph's var for each of the model's.
  std::map<std::string, DimExpr> sizes_;  // This has the graph's size for each of the model's dims.
};

}  // namespace
}  // namespace internal

absl::StatusOr<std::vector<Var>> AddModel(Graph& graph, const Graph& model, const std::string& name,
                                          const std::vector<Var>& inputs) {
  return internal::ModelAdder(graph.program(), model.program(), name).Add(inputs);
}

}  // namespace plait
