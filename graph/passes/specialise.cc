#include <algorithm>
#include <set>

#include "plait/graph/ir/dims.h"
#include "plait/graph/ir/operator.h"
#include "plait/graph/passes/passes.h"

namespace plait::internal {
namespace {

absl::Status CheckDeclaration(const Declaration& declared, const Mesh& mesh) {
  if (!IsGraphType(declared.dtype)) return ParseDType(Name(declared.dtype)).status();
  Shape shape;
  for (const Dim& dim : declared.shape) shape.push_back(dim.size);
  ABSL_RETURN_IF_ERROR(CheckShape(shape));
  for (const auto& [axis, how] : declared.placement.axes) {
    ABSL_RETURN_IF_ERROR(mesh.Find(axis).status());
    if (std::holds_alternative<Partial>(how)) {
      return BadInput("it cannot be declared partial on \"", axis,
                      "\": only operators produce that");
    }
  }
  if (!declared.value) return absl::OkStatus();
  const Shape& given = declared.value->shape();
  if (given.empty() || given == shape ||
      (declared.value->size() == 0 && ElementCount(shape) == 0)) {
    return absl::OkStatus();
  }
  return BadInput("its value has shape ", ToString(given), " but it is declared as ",
                  ToString(shape));
}

absl::Status BindDims(Node& node, const DimSizes& sizes) {
  if (std::ranges::none_of(DimsOf(AttributesOf(*node.op)), &Dim::named)) return absl::OkStatus();
  std::unique_ptr<Operator> bound = node.op->Clone();
  for (Dim* dim : DimsOf(bound->attributes())) {
    ABSL_ASSIGN_OR_RETURN(*dim, SizeOf(*dim, sizes));
  }
  node.op = std::move(bound);
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckDeclarations(const Program& program) {
  ABSL_RETURN_IF_ERROR(program.status);
  ABSL_ASSIGN_OR_RETURN(const Mesh mesh, Mesh::Create(program.mesh));
  std::set<std::string_view> names;
  for (const Program::Sources* sources : {&program.inputs, &program.params}) {
    for (const Declaration& declared : sources->declared) {
      if (declared.name.empty()) return BadInput("an input or a param has no name");
      if (!names.insert(declared.name).second) {
        return BadInput("\"", declared.name, "\" is defined twice");
      }
      const char* kind = sources == &program.inputs ? " (input)" : " (param)";
      ABSL_RETURN_IF_ERROR(Annotate(declared.name + kind, CheckDeclaration(declared, mesh)));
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
  std::set<int> updated;
  for (const Program::Update& update : program.updates) {
    if (updated.insert(update.param).second) continue;
    return BadInput(program.params.declared[update.param].name, " (param): it is updated twice");
  }
  for (const Program::Span& span : program.recomputed) {
    if (span.from.empty() || span.to.empty() ||
        std::ranges::max(span.to) <= std::ranges::min(span.from)) {
      return BadInput("recompute: a span needs a var in \"from\", and a later one in \"to\"");
    }
  }
  return Annotate("dims", CheckDimNames(program, program.max_sizes));
}

absl::StatusOr<Program> Specialise(Program program, const DimSizes& sizes) {
  for (const auto& [name, most] : program.max_sizes) {
    if (const auto size = sizes.find(name); size != sizes.end() && size->second > most) {
      return BadInput("dim \"", name, "\" is ", size->second, ", past its max of ", most);
    }
  }
  for (const Program::Sources* sources : {&program.inputs, &program.params}) {
    for (int i = 0; i < Count(sources->vars); ++i) {
      const Declaration& declared = sources->declared[i];
      VarNode& var = program.vars[sources->vars[i]];
      var.dtype = declared.dtype;
      ABSL_ASSIGN_OR_RETURN(var.shape, Annotate(declared.name, ShapeOf(declared.shape, sizes)));
    }
  }
  for (Node& node : program.nodes) {
    if (const absl::Status bound = BindDims(node, sizes); !bound.ok()) {
      return Annotate(program.Label(node), bound);
    }
    ABSL_RETURN_IF_ERROR(program.Infer(node));
  }
  for (const auto& [param, var] : program.updates) {
    const VarNode& old = program.vars[program.params.vars[param]];
    const VarNode& next = program.vars[var];
    if (old.dtype == next.dtype && old.shape == next.shape) continue;
    return BadInput(old.name, " (param): it is ", old.dtype, ToString(old.shape),
                    ", but its update ", program.NameOf(var), " is ", next.dtype,
                    ToString(next.shape));
  }
  program.specialised = true;
  return program;
}

}  // namespace plait::internal
