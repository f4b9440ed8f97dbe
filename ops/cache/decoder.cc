#include "plait/ops/cache/decoder.h"

#include <algorithm>
#include <map>
#include <utility>

#include "plait/graph/ir/dims.h"
#include "plait/graph/ir/loop.h"
#include "plait/graph/ir/operator.h"
#include "plait/graph/passes/passes.h"
#include "plait/ops/cache/cache.h"

namespace plait {
namespace internal {
namespace {

// Works out what each named dim of an exported model stands for, in a batch of one.
class DimMeanings {
 public:
  explicit DimMeanings(const Program& program) : program_(program) {}

  absl::Status Find() {
    const DimExpr sequence = DimExpr::Named(Exported::kFurther) + 1;
    const std::map<std::string, DimExprs> shapes = {
        {Decoder::kTokens, {1, sequence}},
        {Exported::kPositions, {1, sequence}},
        {Exported::kMask, {1, DimExpr::Named(Exported::kPast) + sequence}}};
    for (const Declaration& input : program_.inputs.declared) {
      if (shapes.contains(input.name)) {
        ABSL_RETURN_IF_ERROR(Learn(input, shapes.at(input.name)));
      } else if (!input.name.starts_with(Exported::kCachePrefix)) {
        return BadInput(input.name, " (input): generation has nothing to feed it");
      }
    }
    for (const Node& node : program_.nodes) {
      if (node.op->info().kind == Kind::kConcat) ABSL_RETURN_IF_ERROR(LearnFromConcat(node));
    }
    return absl::OkStatus();
  }

  DimExpr operator()(const std::string& name) const {
    const auto found = meanings_.find(name);
    if (found != meanings_.end()) return found->second;
    return DimExpr::Invalid(BadInput("generation has no size for dim \"", name, "\""));
  }

 private:
  // A cache has the shape of the rows that are joined to it, except for its length.
  absl::Status LearnFromConcat(const Node& node) {
    const auto cache = std::ranges::find(program_.inputs.vars, node.inputs[0]);
    if (cache == program_.inputs.vars.end()) return absl::OkStatus();
    const Declaration& input = program_.inputs.declared[cache - program_.inputs.vars.begin()];
    if (!input.name.starts_with(Exported::kCachePrefix)) return absl::OkStatus();
    DimExprs shape = *program_.vars[node.inputs.back()].symbolic_shape;
    for (DimExpr& size : shape) size = size.Substitute(*this);
    shape[*ResolveAxis(AttributeOf<int64_t>(*node.op, "axis"), Count(shape))] =
        DimExpr::Named(Exported::kPast);
    return Learn(input, shape);
  }

  absl::Status Learn(const Declaration& input, const DimExprs& shape) {
    bool fits = input.shape.size() == shape.size();
    for (int axis = 0; fits && axis < Count(shape); ++axis) {
      const Dim& dim = input.shape[axis];
      if (!shape[axis].status().ok()) continue;
      fits = shape[axis] ==
             (dim.named() ? meanings_.try_emplace(dim.name, shape[axis]).first->second : dim.size);
    }
    if (fits) return absl::OkStatus();
    return BadInput(input.name, " (input): its shape ", Format(input.shape),
                    " does not allow one sequence, of any length, after a past of any length");
  }

  const Program& program_;
  std::map<std::string, DimExpr> meanings_;
};

// Keeps only the logits, and gives every size in terms of the two dims of `Exported`.
absl::StatusOr<Program> InStandardDims(Program program) {
  std::erase_if(program.outputs,
                [](const auto& output) { return output.name != Decoder::kLogits; });
  const auto has_input = [&](std::string_view prefix) {
    return std::ranges::any_of(program.inputs.declared,
                               [&](const auto& input) { return input.name.starts_with(prefix); });
  };
  if (program.outputs.empty() || !has_input(Decoder::kTokens) ||
      !has_input(Exported::kCachePrefix)) {
    return BadInput(
        "generation needs the inputs input_ids and past_key_values.*, and the output logits; "
        "export the model with its cache, as Optimum's task text-generation-with-past does");
  }
  program.updates.clear();
  program.recomputed.clear();
  program.max_sizes.clear();
  program = Simplify(std::move(program));
  if (const auto loop = std::ranges::find_if(program.nodes, AsLoop); loop != program.nodes.end()) {
    return BadInput(program.Label(*loop),
                    ": one plan serves every step of a decoder, so its control "
                    "flow cannot depend on named dims");
  }
  DimMeanings meanings(program);
  ABSL_RETURN_IF_ERROR(meanings.Find());
  for (const std::string& name : DimNames(program)) ABSL_RETURN_IF_ERROR(meanings(name).status());
  ABSL_RETURN_IF_ERROR(Substitute(program, meanings).status());
  for (int i = 0; Declaration& input : program.inputs.declared) {
    input.shape = DimsOf(*program.vars[program.inputs.vars[i++]].symbolic_shape);
  }
  return program;
}

}  // namespace

absl::StatusOr<std::vector<AxisRule>> AxisRulesOf(const Program& program, const DimSizes& sizes) {
  ABSL_ASSIGN_OR_RETURN(Program sized, Specialise(program, sizes));
  for (VarNode& var : sized.vars) var.distribution = Distribution::Replicated(var.shape);
  std::vector<AxisRule> rules;
  rules.reserve(sized.nodes.size());
  for (const Node& node : sized.nodes) rules.push_back(RuleOf(sized, node));
  return rules;
}

}  // namespace internal

absl::Status ConvertForGeneration(Graph& graph) {
  return internal::CatchExceptions([&]() -> absl::Status {
    internal::Program& program = graph.program();
    ABSL_RETURN_IF_ERROR(CheckDeclarations(program));
    if (!program.states.vars.empty()) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(internal::Program decoder, internal::InStandardDims(program));
    ABSL_ASSIGN_OR_RETURN(decoder, WithFixedWindow(std::move(decoder)));
    ABSL_RETURN_IF_ERROR(KeepLastToken(decoder));
    for (internal::Node& node : decoder.nodes) node.where = {};
    program = Simplify(std::move(decoder));
    return absl::OkStatus();
  });
}

}  // namespace plait
