// Control flow that follows from shapes. What constants decide is spelled out at once. What named
// dims decide becomes a `loop`, which each plan unrolls.
#include <algorithm>

#include "plait/graph/ir/program.h"
#include "plait/ops/loop/loop.h"
#include "plait/ops/onnx/translate.h"

namespace plait::internal::onnx {
namespace {

DimExpr Decided(std::string_view role, const Value& x) {
  if (!x.elements() && !x.fixed()) throw DependsOnValues(role);
  const DimExprs elements = x.ToSizes();
  if (elements.size() != 1) Refuse("its ", role, " must have one element");
  return elements[0];
}

const ModelGraph& SubgraphOf(const NodeContext& n, std::string_view attribute) {
  const auto found = std::ranges::find(n.node.subgraphs, attribute, &ModelGraph::attribute);
  if (found == n.node.subgraphs.end()) Refuse("it lacks the attribute ", attribute);
  return *found;
}

Values OrBlocked(const std::optional<Values>& values) {
  if (!values) throw Blocked();
  return *values;
}

bool AreKnownAlike(const Value& a, const Value& b) {
  return a.elements() && b.elements() && a.shape() == b.shape() && a.dtype() == b.dtype();
}

// Returns a + times * (b - a).
DimExprs Extrapolated(DimExprs a, const DimExprs& b, const DimExpr& times) {
  for (int i = 0; i < Count(a); ++i) a[i] = a[i] + times * (b[i] - a[i]);
  return a;
}

Value Extrapolated(const Value& a, const Value& b, const DimExpr& times) {
  return Value::Known(a.graph(), a.dtype(), a.shape(),
                      Extrapolated(a.ToSizes(), b.ToSizes(), times));
}

Values Looped(const Values& first, const Values& next, const DimExpr& count,
              std::optional<Dim> index) {
  const auto vars = [](const Values& values) {
    std::vector<Var> all(values.size());
    std::ranges::transform(values, all.begin(), &Value::var);
    return all;
  };
  const std::vector<Var> last = loop(vars(first), vars(next), {count.dim(), std::move(index)});
  // The count is a source so that no result is taken for a constant.
  const Value unfixed = Integer(first.at(0).graph(), DimExpr::Named("count"));
  Values results;
  for (int i = 0; i < Count(last); ++i) {
    results.push_back(
        Value::Built({first[i], next[i], unfixed}, [&](const auto&) { return last[i]; }));
  }
  return results;
}

Values If(const NodeContext& n) {
  const DimExpr taken = Decided("condition", n[0]);
  const auto branch = [&](bool which) {
    return TranslateSubgraph(n, SubgraphOf(n, which ? "then_branch" : "else_branch"), {});
  };
  if (taken.number()) return OrBlocked(branch(taken != 0));
  const std::optional<Values> then = branch(true);
  Values results = OrBlocked(branch(false));
  if (OrBlocked(then).size() != results.size()) Refuse("its branches differ in their outputs");
  for (int i = 0; const Value& other : OrBlocked(then)) {
    Value& result = results[i++];
    result = AreKnownAlike(result, other) ? Extrapolated(result, other, taken)
                                          : Looped({result}, {other}, taken, {})[0];
  }
  return results;
}

// If a condition compares two sizes, this returns what is positive exactly where it holds.
std::optional<DimExpr> MarginOf(const DimExpr& condition) {
  const auto difference = [](const DimExpr& negation) {
    const DimExpr clamped = 1 - negation.Clamped().value_or(0);
    return clamped.Clamped().value_or(clamped);
  };
  if (DimExpr gap = difference(1 - condition); IsLess(0, gap) == condition) return gap;
  if (const DimExpr gap = difference(condition); IsLess(0, gap) == 1 - condition) return 1 - gap;
  return std::nullopt;
}

class LoopRule {
 public:
  explicit LoopRule(const NodeContext& n)
      : n_(n), body_(SubgraphOf(n, "body")), starts_(n.has(1) ? Decided("condition", n[1]) : 1) {
    // Exporters give a loop that only its condition ends the largest count.
    if (n.has(0)) most_ = Larger(Decided("count", n[0]), 0);
    if (most_ && most_->number().value_or(0) > int64_t{1} << 48) most_.reset();
    for (int i = 2; i < Count(n.inputs); ++i) first_.push_back(n.Any(i));
    if (body_.outputs.size() <= first_.size()) Refuse("its body has too few outputs");
  }

  Values Translate() const {
    const std::optional<Values> spelled = SpelledOut();
    return spelled ? *spelled : Rolled();
  }

 private:
  struct Turn {
    DimExpr continues;
    Values carried;
    Values rows;  // These are stacked into the outputs after the carried ones.
  };

  Turn Take(const DimExpr& index, Values inputs) const {
    inputs.insert(inputs.begin(),
                  {Integer(n_.graph, index), Value::Known(n_.graph, DType::kBool, {}, {1})});
    const Values outputs = OrBlocked(TranslateSubgraph(n_, body_, inputs));
    const auto rows = outputs.begin() + 1 + Count(first_);
    Turn turn{Decided("condition", outputs[0]), {outputs.begin() + 1, rows}};
    for (const Value& row : std::span(rows, outputs.end())) turn.rows.push_back(Unsqueezed(row, 0));
    return turn;
  }

  // It has no result if named dims decide the count, or if no turn shows the shapes of the rows.
  std::optional<Values> SpelledOut() const {
    const std::optional<int64_t> most = most_.value_or(Program::kMaxNodes + 1).number();
    Turn turn{starts_, first_};
    std::vector<Values> stacks(body_.outputs.size() - first_.size() - 1);
    for (int64_t index = 0; most && index < *most && turn.continues == 1; ++index) {
      turn = Take(index, turn.carried);
      for (int i = 0; i < Count(stacks); ++i) stacks[i].push_back(turn.rows[i]);
    }
    if (!most || !turn.continues.number() || turn.rows.size() < stacks.size()) return std::nullopt;
    for (const Values& rows : stacks) turn.carried.push_back(Joined(rows, 0));
    return turn.carried;
  }

  DimExpr CountOf(const DimExpr& continues, const std::string& index) const {
    if (most_ && !continues.Names().contains(index)) {
      return starts_ * (continues * *most_ + (1 - continues) * Smaller(*most_, 1));
    }
    const DimExpr margin = MarginOf(continues).value_or(0);
    const DimExpr start = margin.Substitute(DimSizes{{index, 0}});
    const int64_t step = ((start - margin) / DimExpr::Named(index)).number().value_or(0);
    if (step <= 0) {
      Refuse("its condition must compare a size with a counter that nears it in even steps");
    }
    const DimExpr turns = 1 + (Larger(start, 0) + step - 1) / step;
    return starts_ * (most_ ? Smaller(turns, *most_) : turns);
  }

  // A carried value changes by as much at every turn as it does at the first: in its shape, and in
  // its elements if those are known.
  struct Carry {
    Value first;
    Value second;
    bool is_known;
  };

  std::vector<Carry> Carries() const {
    std::vector<Carry> carries;
    for (int i = 0; const Value& second : Take(0, first_).carried) {
      const Value& first = first_[i++];
      if (first.rank() != second.rank() || first.items() != nullptr) RefuseIrregular(i - 1);
      // Sizes that differ in another way than by growing, as two names do, must be equal.
      DimExprs shape = first.shape();
      for (int axis = 0; axis < first.rank(); ++axis) {
        const DimExpr growth = second.size(axis) - first.size(axis);
        if (!growth.number() && !growth.NeverNegative()) shape[axis] = second.size(axis);
      }
      carries.push_back(
          {Required("a carried value", first, shape), second, AreKnownAlike(first, second)});
    }
    return carries;
  }

  [[noreturn]] void RefuseIrregular(int carry) const {
    Refuse("its count depends on a named dim, so the shape of \"", body_.inputs[carry + 2].name,
           "\" must change by as much at every turn");
  }

  // Translates the body for any index. Elements that turn out not to change evenly are carried.
  Turn AnyTurn(std::vector<Carry>& carries, const DimExpr& index) const {
    Values inputs;
    for (int64_t output = 0; const auto& [first, second, is_known] : carries) {
      const auto build = [&](const auto&) {
        const DimExprs shape = Extrapolated(first.shape(), second.shape(), index);
        return carried(n_.graph, index.dim(), DimsOf(shape), first.dtype(), output++);
      };
      inputs.push_back(is_known ? Extrapolated(first, second, index)
                                : Value::Built({first, second, Integer(n_.graph, index)}, build));
    }
    Turn turn = Take(index, inputs);
    for (int i = 0; i < Count(carries); ++i) {
      auto& [first, second, is_known] = carries[i];
      const Value& next = turn.carried[i];
      if (is_known && next.elements() != Extrapolated(first, second, index + 1).elements()) {
        is_known = false;
        return AnyTurn(carries, index);
      }
      if (next.shape() != Extrapolated(first.shape(), second.shape(), index + 1)) {
        RefuseIrregular(i);
      }
    }
    return turn;
  }

  Values Rolled() const {
    std::vector<Carry> carries = Carries();
    const std::string name = body_.inputs[0].name + "/turn";
    const DimExpr index = DimExpr::Named(name);
    const Turn turn = AnyTurn(carries, index);
    const DimExpr count = CountOf(turn.continues, name);
    Values first;
    Values next;
    for (int i = 0; i < Count(carries); ++i) {
      if (carries[i].is_known) continue;
      first.push_back(carries[i].first);
      next.push_back(turn.carried[i]);
    }
    for (const Value& row : turn.rows) {
      DimExprs shape = row.shape();
      if (ElementCount(shape).Names().contains(name)) {
        Refuse("the shape of a row changes from turn to turn");
      }
      shape[0] = index;
      const Value before = Value::Built({Integer(n_.graph, index)}, [&](const auto&) {
        return carried(n_.graph, name, DimsOf(shape), row.dtype(), Count(first));
      });
      shape[0] = 0;
      first.push_back(Expanded(row.Scalar(0), shape));
      next.push_back(Joined({before, row}, 0));
    }
    Values results = first.empty() ? Values() : Looped(first, next, count, name);
    for (int i = 0; i < Count(carries); ++i) {
      if (!carries[i].is_known) continue;
      results.insert(results.begin() + i, Extrapolated(carries[i].first, carries[i].second, count));
    }
    return results;
  }

  const NodeContext& n_;
  const ModelGraph& body_;
  DimExpr starts_;
  std::optional<DimExpr> most_;
  Values first_;
};

}  // namespace

Rules ControlRules() {
  return {
      {"If", If, "else_branch then_branch", "=condition"},
      {"Loop", [](const NodeContext& n) { return LoopRule(n).Translate(); }, "body",
       "=count =condition values..."},
  };
}

}  // namespace plait::internal::onnx
