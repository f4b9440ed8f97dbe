#include <algorithm>
#include <array>
#include <set>

#include "plait/graph/ir/dims.h"
#include "plait/graph/ir/operator.h"
#include "plait/graph/passes/passes.h"

namespace plait::internal {
namespace {

// Checks as much of a placement as does not depend on the sizes of named dims.
absl::Status CheckPlacement(Placement placement, const Mesh& mesh, const std::vector<Dim>& shape) {
  if (!placement.device && placement.axes.empty()) return absl::OkStatus();
  Shape numbers;
  for (const Dim& dim : shape) numbers.push_back(dim.size);  // Any unit divides a named dim's 0.
  for (auto& [axis, how] : placement.axes) {
    if (auto* shard = std::get_if<Shard>(&how)) shard->sizes.clear();
  }
  return Distribution::Resolve(placement, mesh, numbers).status();
}

absl::Status CheckDeclaration(const Declaration& declared, const Mesh& mesh) {
  if (!IsGraphType(declared.dtype)) return ParseDType(Name(declared.dtype)).status();
  Shape shape;
  for (const Dim& dim : declared.shape) shape.push_back(dim.size);
  ABSL_RETURN_IF_ERROR(CheckShape(shape));
  for (const auto& [axis, how] : declared.placement.axes) {
    if (!std::holds_alternative<Partial>(how)) continue;
    return BadInput("it cannot be declared partial on \"", axis, "\": only operators produce that");
  }
  ABSL_RETURN_IF_ERROR(CheckPlacement(declared.placement, mesh, declared.shape));
  if (!declared.value) return absl::OkStatus();
  const Shape& given = declared.value->shape();
  if (given.empty() || given == shape ||
      (declared.value->size() == 0 && ElementCount(shape) == 0)) {
    return absl::OkStatus();
  }
  return BadInput("its value has shape ", ToString(given), " but it is declared as ",
                  ToString(shape));
}

absl::Status CheckSource(const Program& program, const Program::Sources& sources,
                         const Declaration& declared, const Mesh& mesh) {
  if (declared.name.empty()) return BadInput("an input or a param has no name");
  return Annotate(absl::StrCat(declared.name, " (", program.RoleOf(sources), ")"),
                  CheckDeclaration(declared, mesh));
}

// An input's dim is always a name, even if it is spelled like a formula.
absl::Status CheckFormulas(const Program& program, const Attributes& attributes) {
  for (const Dim* dim : DimsOf(attributes)) {
    const absl::Status status = IsFormula(*dim) ? DimExpr::Of(*dim).status() : absl::OkStatus();
    const auto has_dim = [&](const Declaration& input) {
      return std::ranges::count(input.shape, *dim) > 0;
    };
    if (absl::IsInvalidArgument(status) && std::ranges::none_of(program.inputs.declared, has_dim)) {
      return status;
    }
  }
  return absl::OkStatus();
}

absl::Status CheckNode(const Program& program, const Node& node, const Mesh& mesh, bool live) {
  const Attributes attributes = AttributesOf(*node.op);
  ABSL_RETURN_IF_ERROR(CheckFormulas(program, attributes));
  if (node.outputs.empty() || program.vars[node.outputs[0]].symbolic_shape == nullptr) {
    // The rule runs again for its message, since the vars may have been named in the meantime.
    Program copy = program;
    return InferTypes(copy, node);
  }
  const VarNode& result = program.vars[node.outputs[0]];
  if (!live || node.op->info().kind == Kind::kOptimiser) return absl::OkStatus();
  for (const Attribute& attribute : attributes) {
    if (Placement* const* placement = std::get_if<Placement*>(&attribute.field)) {
      ABSL_RETURN_IF_ERROR(CheckPlacement(**placement, mesh, DimsOf(*result.symbolic_shape)));
    } else if (const auto* device = std::get_if<int64_t*>(&attribute.field);
               device != nullptr && attribute.name == "device") {
      ABSL_RETURN_IF_ERROR(CheckPlacement(Placement::Pinned(**device), mesh, {}));
    }
  }
  return absl::OkStatus();
}

absl::Status CheckSourcesAndOutputs(const Program& program, const Mesh& mesh) {
  std::set<std::string_view> names;
  for (const Program::Sources* sources : program.AllSources()) {
    for (const Declaration& declared : sources->declared) {
      ABSL_RETURN_IF_ERROR(CheckSource(program, *sources, declared, mesh));
      if (!names.insert(declared.name).second) {
        return BadInput("\"", declared.name, "\" is defined twice");
      }
    }
  }
  if (program.outputs.empty()) return BadInput("the graph has no outputs");
  names.clear();
  for (const Program::Output& output : program.outputs) {
    if (output.name.empty()) return BadInput("an output has no name");
    if (!names.insert(output.name).second) {
      return BadInput("output \"", output.name, "\" is listed twice");
    }
  }
  return absl::OkStatus();
}

// A second reader of a state would see the old value or the new one, depending on the plan's order.
absl::Status CheckStates(const Program& program) {
  const std::vector<int> reads = program.CountReads(program.Results());
  for (const Node& node : program.nodes) {
    if (!program.WritesState(node) || reads[node.inputs[0]] == 1) continue;
    return BadInput(program.NameOf(node.inputs[0]), " (state): ", program.Label(node),
                    " writes it in place, so nothing else may read it; read that result instead");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckUpdate(const Program& program, const Program::Update& update,
                         Assumptions* assumed) {
  const std::array vars = {program.params.vars[update.param], update.var};
  const ShapeContext both(program, vars, assumed);
  if (both[0].dtype == both[1].dtype && both.MayEqual(both[0].shape, both[1].shape)) {
    return absl::OkStatus();
  }
  return BadInput(both.NameOf(0), " (param): it is ", both[0].dtype, ToString(both[0].shape),
                  ", but its update ", both.NameOf(1), " is ", both[1].dtype,
                  ToString(both[1].shape));
}

absl::Status CheckAdditions(const Program& program, VarId first) {
  ABSL_RETURN_IF_ERROR(program.status);
  ABSL_ASSIGN_OR_RETURN(const Mesh mesh, Mesh::Create(program.mesh));
  for (const Program::Sources* sources : program.AllSources()) {
    for (int i = Count(sources->vars) - 1; i >= 0 && sources->vars[i] >= first; --i) {
      ABSL_RETURN_IF_ERROR(CheckSource(program, *sources, sources->declared[i], mesh));
    }
  }
  auto node = program.nodes.end();
  while (node != program.nodes.begin() && node[-1].IsFrom(first)) --node;
  for (; node != program.nodes.end(); ++node) {
    const absl::Status checked = CheckNode(program, *node, mesh, /*live=*/true);
    if (!checked.ok()) return Annotate(program.Label(*node), checked);
  }
  return absl::OkStatus();
}

absl::Status CheckDeclarations(const Program& program) {
  ABSL_RETURN_IF_ERROR(program.status);
  ABSL_ASSIGN_OR_RETURN(const Mesh mesh, Mesh::Create(program.mesh));
  ABSL_RETURN_IF_ERROR(CheckSourcesAndOutputs(program, mesh));
  const std::vector<bool> live = program.LiveVars();
  for (const Node& node : program.nodes) {
    const absl::Status checked =
        CheckNode(program, node, mesh, !node.outputs.empty() && live[node.outputs[0]]);
    if (!checked.ok()) return Annotate(program.Label(node), checked);
  }
  ABSL_RETURN_IF_ERROR(CheckStates(program));
  std::set<int> updated;
  for (const Program::Update& update : program.updates) {
    if (!updated.insert(update.param).second) {
      return BadInput(program.params.declared[update.param].name, " (param): it is updated twice");
    }
    ABSL_RETURN_IF_ERROR(CheckUpdate(program, update));
  }
  for (const Program::Span& span : program.recomputed) {
    if (span.from.empty() || span.to.empty() ||
        std::ranges::max(span.to) <= std::ranges::min(span.from)) {
      return BadInput("recompute: a span needs a var in \"from\", and a later one in \"to\"");
    }
  }
  return Annotate("dims", CheckDimNames(program, program.max_sizes));
}

}  // namespace plait::internal
