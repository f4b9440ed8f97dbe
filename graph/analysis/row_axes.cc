#include "plait/graph/analysis/row_axes.h"

#include <algorithm>
#include <utility>

#include "plait/graph/analysis/index_bounds.h"
#include "plait/graph/ir/core_operators.h"
#include "plait/graph/ir/dims.h"
#include "plait/graph/passes/passes.h"
#include "plait/graph/passes/unroll.h"

namespace plait {
namespace internal {
namespace {

// Follows the rows by the sharding rules, which say along which axes an operator's work is
// independent. It reads the program twice over: specialised for all the rows, and with their number
// as the only unknown. The rows may be numbered, as in exported models, if each number only serves
// to look up its own row.
class RowTracer {
 public:
  // This says where a var has the rows. A reshape may have put `repeats` runs of them along one
  // axis.
  struct Rows {
    int axis = kNone;
    int64_t repeats = 1;
    const Node* mixed_by = nullptr;
    const Node* numbered_by = nullptr;  // This is set if values depend on the rows' positions.
  };

  RowTracer(const Program& program, const Program& symbolic, const std::vector<VarId>& sources)
      : program_(program),
        symbolic_(symbolic),
        rows_(program.vars.size()),
        bounds_(program.vars.size()),
        producers_(program.vars.size()) {
    for (const VarId source : sources) {
      rows_[source].axis = 0;
      count_ = program.vars[source].shape[0];
      batch_ = SizesOf(source)[0];
    }
    for (int i = 0; i < Count(program.nodes); ++i) Trace(program.nodes[i], symbolic.nodes[i]);
  }

  const Rows& Of(VarId var) const { return rows_[var]; }

  // Returns the node, if any, that keeps the var from being put together from runs on fewer rows.
  const Node* ObstacleTo(VarId var) const {
    const Rows& rows = Of(var);
    if (rows.mixed_by != nullptr) return rows.mixed_by;
    return rows.repeats > 1 ? producers_[var] : rows.numbered_by;
  }

 private:
  void Trace(const Node& node, const Node& symbolic) {
    const VarId result = node.outputs[0];
    for (const VarId output : node.outputs) producers_[output] = &node;
    const bool resized = std::ranges::any_of(DimsOf(AttributesOf(*symbolic.op)), &Dim::named);
    if (const VarId part = resized ? kNone : PartCutOut(node); part != kNone) {
      rows_[result] = Of(part);
      bounds_[result] = bounds_[part];
      return;
    }
    bounds_[result] = BoundsOf(program_, node, bounds_);
    if (resized && node.op->info().kind == Kind::kIota && bounds_[result] &&
        program_.vars[result].shape[0] == count_ && GrowsOnlyAlong(result, 0)) {
      rows_[result] = {.axis = 0, .numbered_by = &node};
      bounds_[result] = IndexBounds{.stride = 1};
      return;
    }

    const bool looks_up = LooksUpOwnRow(node);
    const Node* mixed_by = nullptr;
    const Node* numbered_by = nullptr;
    for (int i = Count(node.inputs) - 1; i >= 0; --i) {
      const Rows& rows = Of(node.inputs[i]);
      if (rows.mixed_by != nullptr) mixed_by = rows.mixed_by;
      if (rows.numbered_by == nullptr || (looks_up && i == 1)) continue;
      const bool is_ids = i == 1 && node.op->info().kind == Kind::kGather;
      (bounds_[result] && !is_ids ? numbered_by : mixed_by) = rows.numbered_by;
    }
    if (mixed_by == nullptr && !resized &&
        std::ranges::none_of(node.inputs, [&](VarId var) { return HasRows(var); })) {
      return;
    }
    std::vector<Rows> found;
    if (mixed_by == nullptr) found = looks_up ? LookedUp(node) : Through(node, resized);
    found.resize(node.outputs.size());
    for (int i = 0; const VarId output : node.outputs) {
      const Rows& rows = found[i++];
      rows_[output] = rows.axis != kNone && GrowsOnlyAlong(output, rows.axis)
                          ? Rows{rows.axis, rows.repeats, nullptr, numbered_by}
                          : Rows{.mixed_by = mixed_by != nullptr ? mixed_by : &node};
    }
  }

  int AxisOf(const Node& node) const {
    return *ResolveAxis(AttributeOf<int64_t>(*node.op, "axis"),
                        program_.vars[node.inputs[0]].rank());
  }

  // If the node is a slice that gives back one input of a concat, this returns that input.
  VarId PartCutOut(const Node& node) const {
    if (node.op->info().kind != Kind::kSlice) return kNone;
    const VarId whole = node.inputs[0];
    const Node* concat = producers_[whole];
    const int axis = AxisOf(node);
    if (concat == nullptr || concat->op->info().kind != Kind::kConcat || AxisOf(*concat) != axis ||
        !SizesOf(whole)[axis].number()) {
      return kNone;
    }
    int64_t start = AttributeOf<Dim>(*node.op, "start").size;
    for (const VarId part : concat->inputs) {
      const Shape& shape = program_.vars[part].shape;
      if (start == 0 && shape == program_.vars[node.outputs[0]].shape) return part;
      start -= shape[axis];
    }
    return kNone;
  }

  // Returns whether the node gathers along the rows, and each id is within its own row of the
  // table.
  bool LooksUpOwnRow(const Node& node) const {
    if (node.op->info().kind != Kind::kGather) return false;
    const Rows& table = Of(node.inputs[0]);
    const std::optional<IndexBounds>& ids = bounds_[node.inputs[1]];
    return ids && table.axis == AxisOf(node) && table.repeats == 1 && ids->most < ids->stride &&
           ids->stride * count_ == program_.vars[node.inputs[0]].shape[table.axis];
  }

  std::vector<Rows> LookedUp(const Node& gather) const {
    const Rows& ids = Of(gather.inputs[1]);
    return {{AxisOf(gather) + ids.axis, ids.repeats}};
  }

  const DimExprs& SizesOf(VarId var) const { return *symbolic_.vars[var].symbolic_shape; }

  bool HasRows(VarId var) const { return Of(var).axis != kNone; }

  bool GrowsOnlyAlong(VarId var, int axis) const {
    const Shape& shape = program_.vars[var].shape;
    DimExprs expected(shape.begin(), shape.end());
    if (!batch_.number()) expected[axis] = shape[axis] / count_ * batch_;
    return expected == SizesOf(var);
  }

  // Returns the rows of the node's first outputs. An attribute of a `resized` node depends on their
  // number, which is harmless only if that attribute is the output's shape.
  std::vector<Rows> Through(const Node& node, bool resized) const {
    const Kind kind = node.op->info().kind;
    if (kind == Kind::kReshape) return {Reshaped(node.inputs[0], node.outputs[0])};
    if (kind == Kind::kBroadcast && !HasRows(node.inputs[0])) return {Repeated(node.outputs[0])};
    if ((resized && kind != Kind::kBroadcast) || kind == Kind::kOptimiser) return {};
    const Grad* grad = AsGrad(node);
    if (grad == nullptr) return ByRule(node);

    // A row's gradient comes only from that row of the results.
    std::vector<Rows> found;
    if (std::ranges::all_of(grad->of(node), [&](VarId var) { return HasRows(var); })) {
      for (const VarId var : grad->wrt(node)) found.push_back(Of(var));
    }
    return found;
  }

  std::vector<Rows> ByRule(const Node& node) const {
    const AxisRule rule = RuleOf(program_, node);
    std::set<std::pair<int, int64_t>> ways;
    for (int i = 0; i < Count(node.inputs); ++i) {
      const Rows& rows = Of(node.inputs[i]);
      if (rows.axis != kNone) ways.emplace(rule.inputs[i][rows.axis], rows.repeats);
    }
    const auto [label, repeats] = *ways.begin();
    if (ways.size() > 1 || label == kWhole || std::ranges::count(rule.coupled, label) > 0) {
      return {};
    }
    std::vector<Rows> found;
    for (const Labels& labels : rule.outputs) {
      const auto axis = std::ranges::find(labels, label);
      found.push_back(
          {axis == labels.end() ? kNone : static_cast<int>(axis - labels.begin()), repeats});
    }
    return found;
  }

  // The rows keep their place in row-major order, so one axis of the result must take them whole.
  Rows Reshaped(VarId from, VarId to) const {
    if (!HasRows(from)) return {};
    const Shape& before = program_.vars[from].shape;
    const Shape& after = program_.vars[to].shape;
    int64_t repeats = Of(from).repeats;
    for (int axis = 0; axis < Of(from).axis; ++axis) repeats *= before[axis];
    for (int axis = 0; axis < Count(after) && repeats > 0; ++axis) {
      if (after[axis] % (repeats * count_) == 0) return {axis, repeats};
      if (repeats % after[axis] != 0) break;
      repeats /= after[axis];
    }
    return {};
  }

  // Returns the rows of a var that repeats the same values for every row.
  Rows Repeated(VarId var) const {
    const DimExprs& shape = SizesOf(var);
    const auto axis = std::ranges::find_if(shape, [](const DimExpr& x) { return !x.number(); });
    return {axis == shape.end() ? kNone : static_cast<int>(axis - shape.begin())};
  }

  const Program& program_;
  const Program& symbolic_;
  // These three are indexed by var.
  std::vector<Rows> rows_;
  std::vector<std::optional<IndexBounds>> bounds_;
  std::vector<const Node*> producers_;
  int64_t count_ = 0;  // This is the number of all the rows.
  DimExpr batch_;      // This is the number of rows in one run.
};

// Gives the named dims of `program` their sizes, except that those in `walked` become any number of
// rows from 1 to `count`.
absl::Status LeaveRowsOpen(Program& program, const std::set<std::string>& walked, int64_t count,
                           const DimSizes& dims) {
  const DimExpr batch = 1 + Larger(count - 1 - DimExpr::Named("omitted"), 0);
  const auto size_of = [&](const std::string& name) {
    return walked.contains(name) ? batch : DimExpr::Named(name).Substitute(dims);
  };
  ABSL_ASSIGN_OR_RETURN(const Assumptions assumed, Substitute(program, size_of));
  for (const Assumption& one : assumed) {
    if (!((one.a - one.b) / (batch - count)).number()) continue;
    return BadInput("the graph ties dim \"", *walked.begin(), "\" to another size of ", count);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::map<std::string, RowAxis>> RowAxesOf(Program program,
                                                         const std::set<std::string>& inputs,
                                                         const DimSizes& dims) {
  ABSL_RETURN_IF_ERROR(CheckDeclarations(program));
  program.max_sizes.clear();  // They bound one run, not all the rows.
  ABSL_ASSIGN_OR_RETURN(program, Unroll(std::move(program), dims));
  ABSL_ASSIGN_OR_RETURN(Program sized, Specialise(program, dims));
  std::vector<VarId> sources;
  std::set<std::string> walked;
  int64_t count = 0;
  for (int i = 0; i < Count(program.inputs.vars); ++i) {
    const Declaration& input = program.inputs.declared[i];
    if (!inputs.contains(input.name)) continue;
    if (input.shape.empty()) return BadInput(input.name, " (input): a scalar has no rows");
    walked.insert(input.shape[0].name);
    count = sized.vars[sources.emplace_back(program.inputs.vars[i])].shape[0];
    if (count < 2 || count != sized.vars[sources[0]].shape[0]) {
      return BadInput("the inputs must have the same number of rows, and at least 2");
    }
  }
  if (walked.contains("")) walked.clear();  // Some input fixes the number of rows.
  ABSL_RETURN_IF_ERROR(LeaveRowsOpen(program, walked, count, dims));
  for (VarNode& var : sized.vars) var.distribution = Distribution::Replicated(var.shape);

  const RowTracer tracer(sized, program, sources);
  std::map<std::string, RowAxis> found;
  for (const auto& [name, var] : sized.outputs) {
    RowAxis& output = found[name] = {sized.vars[var].dtype, sized.vars[var].shape};
    if (const Node* obstacle = tracer.ObstacleTo(var)) {
      output.mixed_by = sized.Label(*obstacle);
    } else if (const int axis = tracer.Of(var).axis; axis != kNone) {
      output.axis = axis;
    }
  }
  return found;
}

}  // namespace
}  // namespace internal

absl::StatusOr<std::map<std::string, RowAxis>> FindRowAxes(const Graph& graph,
                                                           const std::set<std::string>& inputs,
                                                           const DimSizes& dims) {
  return internal::CatchExceptions(
      [&] { return internal::RowAxesOf(graph.program(), inputs, dims); });
}

}  // namespace plait
