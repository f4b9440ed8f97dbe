#include "plait/graph/ir/dims.h"

#include "plait/graph/dims/formula.h"
#include "plait/graph/ir/operator.h"

namespace plait::internal {

std::set<std::string> DimNames(const Program& program) {
  std::set<std::string> names;
  for (const Declaration& input : program.inputs.declared) {
    for (const Dim& dim : input.shape) names.insert(dim.name);
  }
  const auto note = [&](const std::string& name) {
    names.insert(name);
    return int64_t{1};
  };
  for (const Node& node : program.nodes) {
    for (const Dim* dim : DimsOf(AttributesOf(*node.op))) {
      if (IsFormula(dim->name) && !names.contains(dim->name)) {
        EvaluateFormula(dim->name, note).IgnoreError();
      } else {
        names.insert(dim->name);
      }
    }
  }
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
        return BadInput(input.name, " (input): dim \"", dim.name, "\" is ", shape[axis],
                        " here but ", size->second,
                        sized_by.contains(dim.name) ? " in " : " as given", sized_by[dim.name]);
      }
    }
  }
  return known;
}

absl::StatusOr<int64_t> SizeOf(const Dim& dim, const DimSizes& sizes) {
  if (!dim.named()) return dim.size;
  if (const auto found = sizes.find(dim.name); found != sizes.end()) return found->second;
  if (IsFormula(dim.name)) {
    return EvaluateFormula(dim.name, [&](const std::string& name) { return SizeOf(name, sizes); });
  }
  return BadInput(
      "dim \"", dim.name,
      "\" has no size; feed an input that has it, or give it one (SessionOptions::dims)");
}

absl::StatusOr<Shape> ShapeOf(const std::vector<Dim>& dims, const DimSizes& sizes) {
  Shape shape;
  for (const Dim& dim : dims) {
    ABSL_ASSIGN_OR_RETURN(shape.emplace_back(), SizeOf(dim, sizes));
  }
  ABSL_RETURN_IF_ERROR(CheckShape(shape));
  return shape;
}

}  // namespace plait::internal
