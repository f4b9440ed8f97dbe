#include "plait/graph/ir/loop.h"

#include <algorithm>

#include "plait/graph/ir/dims.h"

namespace plait::internal {
namespace {

absl::Status CheckIndex(const Dim& index) {
  if (index.named() && !IsFormula(index)) return absl::OkStatus();
  return BadInput("its index must be the name of a dim");
}

}  // namespace

OperatorInfo Loop::info() const {
  return {.name = "loop",
          .inputs = "values...",
          .summary = "Given first values and then next ones, those after count turns.",
          .outputs = static_cast<int>(std::clamp<int64_t>(outputs, 0, Program::kMaxNodes))};
}

Attributes Loop::attributes() {
  return {{"outputs", &outputs, Attribute::kRequired},
          {"count", &count, Attribute::kRequired},
          {"index", &index}};
}

absl::StatusOr<Types> Loop::Infer(const ShapeContext& in) const {
  if (in.size() % 2 != 0 || in.size() / 2 != outputs) {
    return BadInput("it needs a first and a next value for each of its ", outputs,
                    " outputs, but has ", in.size(), " inputs");
  }
  if (index) ABSL_RETURN_IF_ERROR(CheckIndex(*index));
  const DimExpr turns = Larger(DimExpr::Of(count), 0);
  const auto after = [&](const DimExpr& done, const DimExpr& size) {
    return size.Substitute([&](const std::string& name) {
      return index && name == index->name ? done - 1 : DimExpr::Named(name);
    });
  };
  Types types;
  for (int first = 0, next = in.size() / 2; next < in.size(); ++first, ++next) {
    ABSL_RETURN_IF_ERROR(RequireSameType(in, first, next));
    if (in[first].rank() != in[next].rank()) {
      return BadInput(in.NameOf(first), " has shape ", ToString(in[first].shape), " and ",
                      in.NameOf(next), " has ", ToString(in[next].shape),
                      ", but a rank cannot depend on a named dim");
    }
    for (int axis = 0; DimExpr& size : types.emplace_back(in[first]).shape) {
      const DimExpr& later = in[next].shape[axis++];
      const DimExpr last = after(turns, later);
      size = after(0, later) == size ? last : size + IsLess(0, turns) * (last - size);
    }
  }
  return types;
}

OperatorInfo Carried::info() const {
  return {"carried", "", "In the body of a loop, the value of one of its outputs before a turn."};
}

Attributes Carried::attributes() {
  return {{"index", &index, Attribute::kRequired},
          {"shape", &shape, Attribute::kRequired},
          {"dtype", &dtype},
          {"output", &output}};
}

absl::StatusOr<Types> Carried::Infer(const ShapeContext& /*in*/) const {
  ABSL_RETURN_IF_ERROR(CheckIndex(index));
  return Types{{dtype, ExprsOf(shape)}};
}

std::set<std::string> LoopIndices(const Program& program) {
  std::set<std::string> names;
  for (const Node& node : program.nodes) {
    if (const Loop* loop = AsLoop(node); loop != nullptr && loop->index) {
      names.insert(loop->index->name);
    } else if (const auto* carried = dynamic_cast<const Carried*>(node.op.get())) {
      names.insert(carried->index.name);
    }
  }
  return names;
}

void LoopNesting::Add(const Node& node) {
  if (all_.empty()) return;
  std::set<std::string> indices;
  for (const VarId input : node.inputs) indices.merge(std::set(around_[input]));
  for (const Dim* dim : DimsOf(AttributesOf(*node.op))) {
    for (const std::string& name : NamesIn(*dim)) {
      if (all_.contains(name)) indices.insert(name);
    }
  }
  if (const Loop* loop = AsLoop(node); loop != nullptr && loop->index) {
    indices.erase(loop->index->name);
  }
  for (const VarId output : node.outputs) around_[output] = indices;
}

}  // namespace plait::internal
