#include <algorithm>
#include <unordered_map>

#include "plait/graph/ir/dims.h"
#include "plait/graph/ir/operator.h"
#include "plait/graph/passes/passes.h"
#include "plait/graph/passes/unroll.h"

namespace plait::internal {
namespace {

// Follows the largest element of the vars that count positions along a named dim. A model that
// looks those positions up in a table bounds the dim, although no shape says so.
class Positions {
 public:
  explicit Positions(const Program& program) : program_(program) {}

  // The node's dims must not be bound yet.
  void Follow(const Node& node) {
    const DType dtype = program_.vars[node.outputs[0]].dtype;
    if (dtype != DType::kI64 && dtype != DType::kI32) return;
    if (std::optional<DimExpr> largest = LargestOf(node)) largest_[node.outputs[0]] = *largest;
  }

  // Returns an error if the node is a gather that would look past the end of its table.
  absl::Status Check(const Node& node, const DimSizes& sizes) const {
    const VarId result = node.outputs[0];
    const auto ids = node.inputs.size() == 2 ? largest_.find(node.inputs[1]) : largest_.end();
    if (ids == largest_.end() || ids->second.number() || node.op->info().kind != Kind::kGather) {
      return absl::OkStatus();
    }
    const VarNode& table = program_.vars[node.inputs[0]];
    const int axis = *ResolveAxis(AttributeOf<int64_t>(*node.op, "axis"), table.rank());
    const auto fits = Assumption::AtMost(ids->second + 1, (*table.symbolic_shape)[axis]);
    if (fits.HoldsAt(sizes) || ElementCount(program_.vars[result].shape) == 0 ||
        !program_.LiveVars()[result]) {
      return absl::OkStatus();
    }
    return BlameDims(program_, fits, sizes,
                     BadInput(program_.Label(node), ": id ", ids->second.Substitute(sizes),
                              " is out of range for an axis of ", table.shape[axis]));
  }

 private:
  std::optional<DimExpr> Of(VarId var) const {
    const auto found = largest_.find(var);
    return found == largest_.end() ? std::nullopt : std::optional(found->second);
  }

  bool IsOneElement(VarId var) const {
    return ElementCount(*program_.vars[var].symbolic_shape) == 1;
  }

  std::optional<DimExpr> LargestOf(const Node& node) const {
    const Kind kind = node.op->info().kind;
    if (kind == Kind::kIota) return DimExpr::Of(AttributeOf<Dim>(*node.op, "stop")) - 1;
    if (kind == Kind::kSize) return DimExpr::Of(AttributeOf<Dim>(*node.op, "dim"));
    if (kind == Kind::kLiteral && IsOneElement(node.outputs[0])) {
      return AttributeOf<Tensor>(*node.op, "value").Values<int64_t>().value_or(Shape{0})[0];
    }
    if (kind == Kind::kReshape || kind == Kind::kBroadcast || kind == Kind::kCast) {
      return Of(node.inputs[0]);
    }
    if (kind != Kind::kAdd || !(IsOneElement(node.inputs[0]) || IsOneElement(node.inputs[1]))) {
      return std::nullopt;
    }
    const std::optional<DimExpr> a = Of(node.inputs[0]);
    const std::optional<DimExpr> b = Of(node.inputs[1]);
    return a && b ? std::optional(*a + *b) : std::nullopt;
  }

  const Program& program_;
  std::unordered_map<VarId, DimExpr> largest_;
};

// Given a rule that has failed on numbers with `cause`, runs it again on the symbolic shapes to
// find the assumption that the sizes break.
absl::Status Explain(Program& program, const DimSizes& sizes, const absl::Status& cause,
                     absl::FunctionRef<absl::Status(Assumptions*)> rule) {
  program.specialised = false;
  Assumptions assumed;
  rule(&assumed).IgnoreError();
  const auto broken =
      std::ranges::find_if(assumed, [&](const Assumption& one) { return !one.HoldsAt(sizes); });
  return broken == assumed.end() ? cause : BlameDims(program, *broken, sizes, cause);
}

absl::Status SpecialiseNode(Program& program, Node& node, const DimSizes& sizes) {
  const std::shared_ptr<const Operator> unbound = node.op;
  ABSL_RETURN_IF_ERROR(BindDims(node, [&](const Dim& dim) -> absl::StatusOr<Dim> {
    const absl::StatusOr<int64_t> size = SizeOf(dim, sizes);
    if (size.ok()) return *size;
    const std::set<std::string> names = NamesIn(dim);
    const bool sized = std::ranges::all_of(names, [&](auto& name) { return sizes.contains(name); });
    return Annotate(sized ? DescribeDims(program, names, sizes) : "",
                    Annotate(program.Label(node), size.status()));
  }));
  absl::Status inferred = InferTypes(program, node);
  if (inferred.ok()) return inferred;
  node.op = unbound;
  return Explain(program, sizes, Annotate(program.Label(node), inferred),
                 [&](Assumptions* assumed) { return InferTypes(program, node, assumed); });
}

}  // namespace

absl::StatusOr<Program> Specialise(Program program, const DimSizes& sizes) {
  for (const auto& [name, most] : program.max_sizes) {
    if (const auto size = sizes.find(name); size != sizes.end() && size->second > most) {
      return BadInput(DescribeDims(program, {name}, sizes), ", but the model allows at most ",
                      most);
    }
  }
  ABSL_ASSIGN_OR_RETURN(program, Unroll(std::move(program), sizes));
  program.specialised = true;
  for (const Program::Sources* sources : program.AllSources()) {
    for (int i = 0; i < Count(sources->vars); ++i) {
      const Declaration& declared = sources->declared[i];
      ABSL_ASSIGN_OR_RETURN(program.vars[sources->vars[i]].shape,
                            Annotate(declared.name, ShapeOf(declared.shape, sizes)));
    }
  }
  Positions positions(program);
  for (Node& node : program.nodes) {
    positions.Follow(node);
    ABSL_RETURN_IF_ERROR(SpecialiseNode(program, node, sizes));
    ABSL_RETURN_IF_ERROR(positions.Check(node, sizes));
  }
  for (const Program::Update& update : program.updates) {
    const auto check = [&](Assumptions* assumed) { return CheckUpdate(program, update, assumed); };
    if (const absl::Status checked = check(nullptr); !checked.ok()) {
      return Explain(program, sizes, checked, check);
    }
  }
  return program;
}

}  // namespace plait::internal
