// `Graph::Copy` builds the copy node by node, as a user would.
#include <algorithm>
#include <utility>

#include "plait/graph/ir/graph.h"
#include "plait/graph/ir/operator.h"

namespace plait {
namespace internal {
namespace {

class GraphCopier {
 public:
  GraphCopier(Program& from, const CopyOptions& options)
      : from_(from),
        options_(options),
        copy_(options.unsharded ? std::vector<MeshAxis>() : from.mesh),
        vars_(from.vars.size()) {}

  Graph Copy() && {
    Program& to = copy_.program();
    to.status = from_.status;
    to.weights = from_.weights;
    to.overridden_params = from_.overridden_params;
    to.max_sizes = from_.max_sizes;
    to.optional_inputs = from_.optional_inputs;
    to.folded = from_.folded;
    to.models = from_.models;
    to.left_out = from_.left_out;

    // Whatever `replace` declares comes after these, so the params keep their indices.
    Declare(from_.inputs, to.inputs);
    Declare(from_.params, to.params);
    Declare(from_.states, to.states);
    for (const VarId var : from_.inputs.vars) Replace(var);
    for (const VarId var : from_.params.vars) Replace(var);
    for (const Node& node : from_.nodes) {
      const bool dropped = !options_.results && node.op->info().kind == Kind::kOptimiser;
      if (!dropped && AreCopied(node.inputs)) Add(node);
    }
    for (const auto& [from, end] : from_.recomputed) {
      if (AreCopied(from) && AreCopied(end)) copy_.Recompute(CopiesOf(from), CopiesOf(end));
    }
    if (options_.results) {
      for (const auto& [name, var] : from_.outputs) copy_.Output(name, vars_[var]);
      for (const auto& [param, var] : from_.updates) {
        copy_.Update({&to, to.params.vars[param]}, vars_[var]);
      }
    }
    return std::move(copy_);
  }

 private:
  void Adjust(DType* dtype) const {
    if (options_.in_f32 && IsHalf(*dtype)) *dtype = DType::kF32;
  }
  void Adjust(std::optional<DType>* dtype) const {
    if (*dtype) Adjust(&**dtype);
  }
  void Adjust(Placement* placement) const {
    if (options_.unsharded) *placement = placement->device ? Placement::Pinned(0) : Placement();
  }
  void Adjust(const auto& /*other*/) const {}

  void Declare(const Program::Sources& from, Program::Sources& to) {
    for (int i = 0; Declaration declaration : from.declared) {
      Adjust(&declaration.dtype);
      Adjust(&declaration.placement);
      Program& program = copy_.program();
      vars_[from.vars[i++]] = {&program, program.Declare(to, std::move(declaration))};
    }
  }

  void Add(const Node& node) {
    std::unique_ptr<Operator> op = node.op->Clone();
    for (const Attribute& attribute : op->attributes()) {
      std::visit([&](const auto& field) { Adjust(field); }, attribute.field);
      // As in graph files, a number named `device` is a mesh position.
      const auto* number = std::get_if<int64_t*>(&attribute.field);
      if (options_.unsharded && number != nullptr && attribute.name == "device") **number = 0;
      bool* const* flag = std::get_if<bool*>(&attribute.field);
      if (options_.in_f32 && flag != nullptr && attribute.name == "round_x") **flag = false;
    }
    const int visible = Count(node.outputs) - op->info().saved_outputs;
    const std::vector<Var> outputs =
        AddNode(std::move(op), CopiesOf(node.inputs), node.where, &copy_.program());
    for (int i = 0; i < visible; ++i) {
      vars_[node.outputs[i]] = outputs[i].Named(from_.vars[node.outputs[i]].name);
      Replace(node.outputs[i]);
    }
  }

  void Replace(VarId var) {
    if (options_.replace) vars_[var] = options_.replace(copy_, {&from_, var}, vars_[var]);
  }

  bool AreCopied(std::span<const VarId> originals) const {
    return std::ranges::all_of(originals, [&](VarId var) { return static_cast<bool>(vars_[var]); });
  }

  std::vector<Var> CopiesOf(std::span<const VarId> originals) const {
    std::vector<Var> copies;
    copies.reserve(originals.size());
    for (const VarId var : originals) copies.push_back(vars_[var]);
    return copies;
  }

  Program& from_;
  const CopyOptions& options_;
  Graph copy_;
  std::vector<Var> vars_;  // For each var of the original, this holds the one that the copy reads.
};

}  // namespace
}  // namespace internal

Graph Graph::Copy(const CopyOptions& options) const {
  return internal::GraphCopier(*program_, options).Copy();
}

}  // namespace plait
