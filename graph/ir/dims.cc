#include "plait/graph/ir/dims.h"

#include <algorithm>
#include <utility>

#include "plait/graph/ir/loop.h"

namespace plait::internal {
namespace {

// Returns `gap` without the names that are factors of it, such as the batch in a count of elements.
// Nobody wants the size 0 for those.
DimExpr WithoutFactors(DimExpr gap) {
  for (const std::string& name : gap.Names()) {
    const DimExpr rest = gap / DimExpr::Named(name);
    if (!rest.number() && rest * DimExpr::Named(name) == gap) gap = rest;
  }
  return gap;
}

// Solves gap = 0 for its one name, if it is linear in that or the positive part of such a line.
std::string BoundFrom(const DimExpr& gap, const std::string& name) {
  const DimExpr line = gap.Clamped().value_or(gap);
  const std::optional<int64_t> start = line.Substitute({{name, 0}}).number();
  const int64_t slope = start ? ((line - *start) / DimExpr::Named(name)).number().value_or(0) : 0;
  if (!start || slope == 0 || (*start != 0 && (*start < 0) == (slope < 0))) return "";
  const int64_t root = -(*start / slope);
  const bool whole = *start % slope == 0;
  if (!gap.Clamped()) return whole && root > 0 ? absl::StrCat("expects ", root) : "";
  return slope > 0 ? absl::StrCat("allows at most ", root)
                   : absl::StrCat("needs at least ", whole ? root : root + 1);
}

}  // namespace

std::set<std::string> DimNames(const Program& program) {
  std::set<std::string> names;
  for (const Program::Sources* sources : {&program.inputs, &program.states}) {
    for (const Declaration& declared : sources->declared) {
      for (const Dim& dim : declared.shape) names.insert(dim.name);
    }
  }
  for (const Node& node : program.nodes) {
    for (const Dim* dim : DimsOf(AttributesOf(*node.op))) {
      if (!names.contains(dim->name)) names.merge(NamesIn(*dim));
    }
  }
  for (const std::string& index : LoopIndices(program)) names.erase(index);
  names.erase("");
  return names;
}

absl::Status CheckDimNames(const Program& program, const DimSizes& sizes) {
  if (sizes.empty()) return absl::OkStatus();
  const std::set<std::string> names = DimNames(program);
  for (const auto& [name, size] : sizes) {
    if (!names.contains(name)) {
      return UnknownName("dim", name, std::vector<std::string_view>(names.begin(), names.end()));
    }
    if (size < 0) return BadInput("dim \"", name, "\" cannot be ", size);
  }
  return absl::OkStatus();
}

absl::StatusOr<DimSizes> InferDims(const Program& program,
                                   const std::map<std::string, Shape>& shapes, DimSizes known) {
  std::map<std::string_view, std::string_view> sized_by;
  for (const Declaration& input : program.inputs.declared) {
    const auto given = shapes.find(input.name);
    if (given == shapes.end()) continue;
    const Shape& shape = given->second;
    const auto mismatch = [&] {
      return BadInput(input.name, " (input): it is fed with shape ", ToString(shape),
                      " but declared as ", Format(input.shape));
    };
    if (shape.size() != input.shape.size()) return mismatch();
    for (int axis = 0; axis < Count(shape); ++axis) {
      const Dim& dim = input.shape[axis];
      if (!dim.named()) {
        if (dim.size != shape[axis]) return mismatch();
      } else if (const auto [size, added] = known.emplace(dim.name, shape[axis]); added) {
        sized_by[dim.name] = input.name;
      } else if (size->second != shape[axis]) {
        const std::string_view source = sized_by[dim.name];
        return BadInput(input.name, " (input): dim \"", dim.name, "\" is ", shape[axis],
                        " here but ", size->second, source.empty() ? " as given" : " in ", source);
      }
    }
  }
  return known;
}

absl::StatusOr<int64_t> SizeOf(const Dim& dim, const DimSizes& sizes) {
  if (!dim.named()) return dim.size;
  if (const auto found = sizes.find(dim.name); found != sizes.end()) return found->second;
  const DimExpr value = DimExpr::Of(dim, [&](const std::string& name) -> DimExpr {
    if (const auto found = sizes.find(name); found != sizes.end()) return found->second;
    return DimExpr::Invalid(BadInput(
        "dim \"", name,
        "\" has no size; feed an input that has it, or give it one (SessionOptions::dims)"));
  });
  ABSL_RETURN_IF_ERROR(value.status());
  return value.number().value_or(0);
}

absl::StatusOr<Shape> ShapeOf(const std::vector<Dim>& dims, const DimSizes& sizes) {
  Shape shape;
  for (const Dim& dim : dims) {
    ABSL_ASSIGN_OR_RETURN(shape.emplace_back(), SizeOf(dim, sizes));
  }
  ABSL_RETURN_IF_ERROR(CheckShape(shape));
  return shape;
}

absl::Status BindDims(Node& node, absl::FunctionRef<absl::StatusOr<Dim>(const Dim&)> value_of) {
  if (std::ranges::none_of(DimsOf(AttributesOf(*node.op)), &Dim::named)) return absl::OkStatus();
  std::unique_ptr<Operator> bound = node.op->Clone();
  for (Dim* dim : DimsOf(bound->attributes())) {
    if (!dim->named()) continue;
    ABSL_ASSIGN_OR_RETURN(*dim, value_of(*dim));
  }
  node.op = std::move(bound);
  return absl::OkStatus();
}

absl::StatusOr<Assumptions> Substitute(Program& program, DimExpr::Lookup lookup) {
  for (const Program::Sources* sources : {&program.inputs, &program.states}) {
    for (const VarId var : sources->vars) {
      DimExprs shape = *program.vars[var].symbolic_shape;
      for (DimExpr& size : shape) size = size.Substitute(lookup);
      program.vars[var].symbolic_shape = std::make_shared<const DimExprs>(std::move(shape));
    }
  }
  Assumptions assumed;
  for (Node& node : program.nodes) {
    ABSL_RETURN_IF_ERROR(
        BindDims(node, [&](const Dim& dim) { return DimExpr::Of(dim, lookup).dim(); }));
    const absl::Status inferred = InferTypes(program, node, &assumed);
    if (!inferred.ok()) return Annotate(program.Label(node), inferred);
  }
  return assumed;
}

std::string DescribeDims(const Program& program, const std::set<std::string>& names,
                         const DimSizes& sizes) {
  DimSizes left = sizes;
  std::erase_if(left, [&](const auto& entry) { return !names.contains(entry.first); });
  std::string text;
  const auto append = [&](const std::string& name, const auto&... what) {
    const auto size = left.extract(name);
    if (size) absl::StrAppend(&text, text.empty() ? "" : ", and ", what..., " is ", size.mapped());
  };
  for (const Declaration& input : program.inputs.declared) {
    for (int axis = 0; const Dim& dim : input.shape) {
      append(dim.name, input.name, " (input): axis ", axis++, " (\"", dim.name, "\")");
    }
  }
  for (const std::string& name : names) append(name, "dim \"", name, "\"");
  return text;
}

absl::Status BlameDims(const Program& program, const Assumption& broken, const DimSizes& sizes,
                       const absl::Status& cause) {
  const DimExpr gap = WithoutFactors(broken.a - broken.b);
  const std::set<std::string> names = gap.Names();
  if (names.empty()) return cause;
  const std::string bound = names.size() == 1 ? BoundFrom(gap, *names.begin()) : "";
  return {cause.code(), absl::StrCat(DescribeDims(program, names, sizes),
                                     bound.empty() ? ", which does not suit the model"
                                                   : ", but the model " + bound,
                                     " (", cause.message(), ")")};
}

}  // namespace plait::internal
