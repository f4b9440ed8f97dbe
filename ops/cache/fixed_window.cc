// An axis whose size depends on the past is padded to the size that it has when the past and the
// new tokens fill the window. The real entries come first, and no other may reach the logits.
//
// Most nodes treat the entries of such an axis independently, and stay as they are. So the model's
// own mask keeps its meaning, whether it has a sliding window or a bias by distance.
#include <algorithm>
#include <limits>
#include <utility>

#include "plait/graph/ir/dims.h"
#include "plait/graph/passes/passes.h"
#include "plait/ops/attention/operators.h"
#include "plait/ops/cache/cache.h"
#include "plait/ops/cache/decoder.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/gather/gather.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/source/source.h"

namespace plait::internal {
namespace {

bool Grows(const DimExpr& size) { return !size.number() && size.Names().contains(Exported::kPast); }

Dim InWindow(const DimExpr& size) {
  const DimExpr sequence = DimExpr::Named(Decoder::kSequence);
  const auto size_of = [&](const std::string& name) {
    return name == Exported::kPast ? DimExpr::Named(Decoder::kWindow) - sequence : sequence - 1;
  };
  return size.Substitute(size_of).dim();
}

class WindowFixer {
 public:
  explicit WindowFixer(Program from)
      : from_(std::move(from)),
        producers_(from_.vars.size(), kNone),
        vars_(from_.vars.size()),
        is_weights_(from_.vars.size()) {}

  absl::StatusOr<Program> Fix() && {
    ABSL_ASSIGN_OR_RETURN(const std::vector<AxisRule> rules,
                          AxisRulesOf(from_, {{Exported::kFurther, 2}, {Exported::kPast, 4}}));
    DeclareSources();
    for (int i = 0; const Node& node : from_.nodes) {
      producers_[node.outputs[0]] = i;
      ABSL_RETURN_IF_ERROR(Annotate(from_.Label(node), Add(node, rules[i++])));
    }
    graph_.Output(Decoder::kLogits, vars_[from_.outputs[0].var]);
    ABSL_RETURN_IF_ERROR(CheckDeclarations(graph_.program()));
    return std::move(graph_.program());
  }

 private:
  void DeclareSources() {
    Program& to = graph_.program() = from_;
    to.inputs = {};
    to.nodes.clear();
    to.outputs.clear();
    for (VarId id = 0; id < Count(to.vars); ++id) {
      vars_[id] = to.params.Has(id) ? Var(&to, id) : Var();
      if (!vars_[id]) to.vars[id] = {};
    }
    const Var tokens = graph_.Input(Decoder::kTokens, DType::kI64, {1, Decoder::kSequence});
    length_ = graph_.Input(Decoder::kLength, DType::kI64, {});
    const Var positions = arange(graph_, Decoder::kSequence) + length_;
    later_ = less(AsColumn(positions), arange(graph_, Decoder::kWindow));
    for (int i = 0; const Declaration& input : from_.inputs.declared) {
      Var& var = vars_[from_.inputs.vars[i++]];
      if (input.name == Decoder::kTokens) {
        var = cast(tokens, input.dtype);
      } else if (input.name == Exported::kPositions) {
        var = cast(reshape(positions, {1, Decoder::kSequence}), input.dtype);
      } else if (input.name == Exported::kMask) {
        mask_ = from_.inputs.vars[i - 1];
        var = Ones(mask_);
      }
    }
  }

  absl::Status Add(const Node& node, const AxisRule& rule) {
    std::vector<Var> inputs;
    inputs.reserve(node.inputs.size());
    for (const VarId input : node.inputs) inputs.push_back(vars_[input]);
    ABSL_ASSIGN_OR_RETURN(const Var result, Replacement(node, inputs));
    if (!result) ABSL_RETURN_IF_ERROR(IgnorePadding(node, rule, inputs));
    const std::vector<Var> outputs = result ? std::vector{result} : Padded(node, inputs);
    for (int i = 0; i < Count(outputs); ++i) {
      vars_[node.outputs[i]] = outputs[i].Named(from_.vars[node.outputs[i]].name);
    }
    return absl::OkStatus();
  }

  // Returns the node's first output if that needs more than padding, and otherwise null.
  absl::StatusOr<Var> Replacement(const Node& node, const std::vector<Var>& in) {
    const Kind kind = node.op->info().kind;
    if (kind == Kind::kConcat && in.size() == 2 && !in[0] && in[1]) return Cached(node, in[1]);
    if (const auto cache = std::ranges::find(in, false, &Var::operator bool); cache != in.end()) {
      return BadInput("it reads ", from_.NameOf(node.inputs[cache - in.begin()]),
                      ", but a cache can become state only if it is just joined with new rows");
    }
    if (kind == Kind::kSize) return ValueOf(DimExpr::Of(AttributeOf<Dim>(*node.op, "dim")));
    if (kind == Kind::kSlice) return Sliced(node, in[0]);
    if (kind == Kind::kConcat) return Joined(node, in);
    if (kind == Kind::kAttention) return Attended(node, in);
    if (kind == Kind::kGather && IsMask(node.inputs[0])) return Ones(node.outputs[0]);
    if (kind == Kind::kGather && std::ranges::any_of(ShapeOf(node.inputs[1]), Grows)) {
      return Padded(node, in)[0];  // This looks up each position, and the real ones are first.
    }
    const auto form = FormOfSoftmax(Match(from_, producers_, reads_, node.outputs[0]));
    if (!form || !Grows(ShapeOf(node.inputs[0]).back())) return Var();
    if (form->causal != Causal::kNone || !AreScores(ShapeOf(node.inputs[0]))) return Unsupported();
    std::vector<Var> hidden = in;
    hidden[0] = Hide(in[0]);
    is_weights_[node.outputs[0]] = true;
    return Padded(node, hidden)[0];
  }

  absl::StatusOr<Var> Cached(const Node& node, Var rows) {
    const int axis = AxisOf(node);
    const auto index =
        std::ranges::find(from_.inputs.vars, node.inputs[0]) - from_.inputs.vars.begin();
    const Declaration& cache = from_.inputs.declared[index];
    DimExprs others = ShapeOf(node.inputs[1]);
    const DimExpr count = std::exchange(others[axis], 0);
    if (!NumbersOf(others) || count != DimExpr::Named(Exported::kFurther) + 1) {
      return BadInput("it must add one row of a fixed shape to ", cache.name, " for each token");
    }
    std::vector<Dim> shape = DimsOf(others);
    shape[axis] = Decoder::kCapacity;
    const Var state = graph_.State(cache.name, cache.dtype, shape, cache.placement);
    const Var all = append(state, rows, length_, {axis}).Named(cache.name + "/append");
    // The reshape says that the window is never larger than the capacity.
    shape[axis] = Decoder::kWindow;
    return reshape(slice(all, {axis, 0, Decoder::kWindow}), shape);
  }

  absl::StatusOr<Var> Sliced(const Node& node, Var x) {
    const int axis = AxisOf(node);
    const DimExpr begin =
        SliceBound(DimExpr::Of(AttributeOf<Dim>(*node.op, "start")), ShapeOf(node.inputs[0])[axis]);
    if (!Grows(begin)) return Padded(node, {x})[0];
    const DimExpr& count = ShapeOf(node.outputs[0])[axis];
    if (Grows(count)) return Unsupported();
    ABSL_ASSIGN_OR_RETURN(const Var first, ValueOf(begin));
    return gather(x, arange(graph_, InWindow(count)) + first, {axis});
  }

  absl::StatusOr<Var> Joined(const Node& node, const std::vector<Var>& parts) {
    const int axis = AxisOf(node);
    const auto grows = [&](VarId part) { return Grows(ShapeOf(part)[axis]); };
    const Var joined = Padded(node, parts)[0];
    if (std::none_of(node.inputs.begin(), node.inputs.end() - 1, grows)) return joined;
    if (parts.size() > 2 || grows(node.inputs[1])) return Unsupported();
    ABSL_ASSIGN_OR_RETURN(const Var end, ValueOf(ShapeOf(node.inputs[0])[axis]));
    return append(joined, parts[1], end, {axis});
  }

  absl::StatusOr<Var> Attended(const Node& node, const std::vector<Var>& in) {
    const DimExpr& queries = ShapeOf(node.inputs[0])[AttentionAxis::kSequence];
    const DimExpr& keys = ShapeOf(node.inputs[1])[AttentionAxis::kSequence];
    if (!Grows(keys)) return Var();
    AttentionForm form = FormOfAttention(*node.op);
    const Causal causal = std::exchange(form.causal, Causal::kNone);
    if (!AreScores({queries, keys}) ||
        (causal != Causal::kNone && causal != Causal::kBottomRight)) {
      return Unsupported();
    }
    Var mask = later_;
    if (AttentionInput::HasMask(Count(in))) {
      mask = IsFloat(in[3].dtype()) ? Hide(in[3]) : maximum(later_, cast(in[3], DType::kBool));
    }
    return ApplyAttention(form, in[0], in[1], in[2], mask);
  }

  // Checks that each padded axis of the inputs is one of the result's, or is summed over. The
  // padding of a sum's terms becomes zero.
  absl::Status IgnorePadding(const Node& node, const AxisRule& rule, std::vector<Var>& in) {
    const Kind kind = node.op->info().kind;
    const bool weighted = std::ranges::any_of(node.inputs, [&](VarId x) { return is_weights_[x]; });
    const bool keeps_zeros = kind == Kind::kCast || kind == Kind::kReshape || kind == Kind::kSelect;
    is_weights_[node.outputs[0]] = weighted && keeps_zeros;
    for (int i = 0; i < Count(in); ++i) {
      const DimExprs& shape = ShapeOf(node.inputs[i]);
      for (int axis = 0; axis < Count(shape); ++axis) {
        if (!Grows(shape[axis])) continue;
        const int label = rule.inputs[i][axis];
        if (label == kWhole || std::ranges::count(rule.coupled, label) > 0) return Unsupported();
        const Labels& result = rule.outputs[0];
        if (const auto kept = std::ranges::find(result, label); kept != result.end()) {
          if (ShapeOf(node.outputs[0])[kept - result.begin()] != shape[axis]) return Unsupported();
        } else if (kind != Kind::kMatMul && (!rule.linear || IsFloat(in[i].dtype()))) {
          return Unsupported();  // Of the sums of floats, some are means.
        } else if (!weighted) {
          ABSL_ASSIGN_OR_RETURN(const Var end, ValueOf(shape[axis]));
          Var real = less(arange(graph_, InWindow(shape[axis])), end);
          for (int inner = axis + 1; inner < Count(shape); ++inner) real = AsColumn(real);
          in[i] = where(real, in[i], ScalarLike(in[i], 0));
        }
      }
    }
    return absl::OkStatus();
  }

  std::vector<Var> Padded(Node node, const std::vector<Var>& inputs) {
    BindDims(node, [](const Dim& dim) { return InWindow(DimExpr::Of(dim)); }).IgnoreError();
    return AddNode(node.op, inputs, {}, &graph_.program());
  }

  // Returns a size as a scalar, for the past that a run really has.
  absl::StatusOr<Var> ValueOf(const DimExpr& value) {
    const DimExpr past = DimExpr::Named(Exported::kPast);
    const DimExpr base = value.Substitute({{Exported::kPast, 0}});
    if (!Grows(value)) return size(graph_, InWindow(base));
    const DimExpr slope = value.Substitute({{Exported::kPast, 1}}) - base;
    if (base + slope * past != value) return Unsupported();
    const Var part = slope == 1 ? length_ : length_ * size(graph_, InWindow(slope));
    return part + size(graph_, InWindow(base));
  }

  // One sequence has no padding, so its mask is all ones. Looking those up would be the slowest
  // part of a step's arithmetic on the whole window.
  bool IsMask(VarId var) {
    Match x(from_, producers_, reads_, var);
    while (Is(x, Kind::kCast) || Is(x, Kind::kReshape)) x = x[0];
    return x.var().id() == mask_;
  }

  Var Ones(VarId like) {
    std::vector<Dim> shape;
    for (const DimExpr& size : ShapeOf(like)) shape.push_back(InWindow(size));
    return expand(constant(graph_, 1, from_.vars[like].dtype), shape);
  }

  // Hides from each query the keys after its own, which include all the padding.
  Var Hide(Var scores) const {
    return where(later_, ScalarLike(scores, -std::numeric_limits<double>::infinity()), scores);
  }

  static bool AreScores(const DimExprs& shape) {
    const DimExpr queries = DimExpr::Named(Exported::kFurther) + 1;
    return shape.size() >= 2 && shape.end()[-2] == queries &&
           shape.back() == DimExpr::Named(Exported::kPast) + queries;
  }

  static absl::Status Unsupported() {
    return BadInput("it depends on the length of the past in a way that generation cannot follow");
  }

  const DimExprs& ShapeOf(VarId var) const { return *from_.vars[var].symbolic_shape; }
  int AxisOf(const Node& node) const {
    return *ResolveAxis(AttributeOf<int64_t>(*node.op, "axis"), Count(ShapeOf(node.inputs[0])));
  }

  Program from_;
  Match::Producers producers_;
  const std::vector<int> reads_;
  Graph graph_;
  // These are indexed by the vars of `from_`. A cache has no var.
  std::vector<Var> vars_;
  std::vector<bool> is_weights_;  // It is a softmax's result, whose padding is zero already.
  VarId mask_ = kNone;
  Var length_;
  Var later_;
};

}  // namespace

absl::StatusOr<Program> WithFixedWindow(Program exported) {
  return WindowFixer(std::move(exported)).Fix();
}

}  // namespace plait::internal
