#include "plait/ops/onnx/value.h"

#include <algorithm>
#include <map>
#include <utility>

#include "plait/graph/passes/passes.h"
#include "plait/graph/session/session.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/onnx/refusal.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/source/source.h"
#include "plait/runtime/plan/topology.h"

namespace plait::internal::onnx {
namespace {

bool AnyUnrounded(const Values& values) {
  return std::ranges::any_of(values, &Value::has_unrounded);
}

Values AllWide(Values values) {
  for (Value& value : values) value = value.Wide();
  return values;
}

// Returns the shape of a var that was just built, or refuses what its shape rule refused.
const DimExprs& ShapeOf(Var var) {
  Program& program = *var.program();
  Must(program.status);
  const std::shared_ptr<const DimExprs>& shape = program.vars[var.id()].symbolic_shape;
  if (shape == nullptr) {
    const auto failed = [&](const Node& node) {
      return program.vars[node.outputs[0]].symbolic_shape == nullptr;
    };
    Must(InferTypes(program, *std::ranges::find_if(program.nodes, failed)));
  }
  return *shape;
}

Value CastNode(DType dtype, const Value& x) {
  return Value::Built({x}, [&](const auto& in) { return cast(in[0], dtype); });
}

// Returns a graph of just the nodes and params that a var depends on. No input is among them.
Graph AncestorsOf(Var var) {
  const Program& whole = *var.program();
  // Nodes are in the order of their outputs.
  const auto producer = [&](VarId id) -> const Node& {
    const auto last_output = [](const Node& node) { return node.outputs.back(); };
    return *std::ranges::lower_bound(whole.nodes, id, {}, last_output);
  };
  std::map<VarId, Var> copies;
  for (std::vector<VarId> pending = {var.id()}; !pending.empty();) {
    const VarId id = pending.back();
    pending.pop_back();
    if (!copies.try_emplace(id).second || whole.ParamOf(id) != kNone) continue;
    std::ranges::copy(producer(id).inputs, std::back_inserter(pending));
  }
  Graph part;
  Program& program = part.program();
  for (auto& [id, copy] : copies) {
    if (const int param = whole.ParamOf(id); param != kNone) {
      copy = {&program, program.Declare(program.params, whole.params.declared[param])};
    } else {
      std::vector<Var> inputs;
      for (const VarId input : producer(id).inputs) inputs.push_back(copies[input]);
      copy = AddNode(producer(id).op, inputs, {}, &program)[0].Named(whole.vars[id].name);
    }
  }
  part.Output("value", copies[var.id()]);
  return part;
}

}  // namespace

Value::Value(State state) : state_(std::make_shared<State>(std::move(state))) {
  for (const DimExpr& size : shape()) Must(size);
  Must(ShapeContext(graph().program(), {}, nullptr).CheckShape(shape()));
  for (const DimExpr& element : elements().value_or(DimExprs())) Must(element);
}

Value Value::Input(Graph& graph, const std::string& name, DType dtype, const DimExprs& shape) {
  State state{&graph, dtype, shape, false, graph.Input(name, dtype, DimsOf(shape))};
  state.varies = true;
  return Value(std::move(state));
}

Value Value::Stored(Graph& graph, const std::string& name, const Tensor& tensor, bool is_weight) {
  State state{&graph, tensor.dtype(), {tensor.shape().begin(), tensor.shape().end()}, !is_weight};
  state.tensor = tensor;
  state.varies = is_weight;
  if (is_weight || tensor.size() > kLongestConstant) state.param = name;
  if (!is_weight && IsTracked(tensor.dtype()) && tensor.size() <= kMostTracked) {
    const std::vector<int64_t> values = Must(tensor.Values<int64_t>());
    state.elements.emplace(values.begin(), values.end());
  }
  return Value(std::move(state));
}

Value Value::Known(Graph& graph, DType dtype, DimExprs shape, DimExprs elements) {
  if (Product(shape, 0, Count(shape)) != Count(elements)) {
    Refuse("a shape does not hold its elements");
  }
  for (DimExpr& element : elements) {
    const std::optional<int64_t> number = element.number();
    if (number && dtype == DType::kI32) element = static_cast<int32_t>(*number);
  }
  return Value(
      {&graph, dtype, std::move(shape), NumbersOf(elements).has_value(), {}, std::move(elements)});
}

Value Value::Quantized(DType dtype, bool four_bits, const Value& levels) {
  State state{&levels.graph(), dtype, levels.shape(), levels.fixed()};
  state.four_bits = four_bits;
  state.levels = std::make_shared<const Value>(levels);
  state.varies = levels.varies();
  return Value(std::move(state));
}

Value Value::Double(const Value& approximation) {
  State state{&approximation.graph(), DType::kF64, approximation.shape()};
  state.approximation = std::make_shared<const Value>(approximation);
  state.varies = approximation.varies();
  return Value(std::move(state));
}

Value Value::Sequence(Graph& graph, Values items) {
  State state{&graph, DType::kF32};
  state.varies = std::ranges::any_of(items, &Value::varies);
  state.items = std::make_shared<const Values>(std::move(items));
  return Value(std::move(state));
}

Value Value::Built(const Values& sources, const Build& build) {
  std::vector<Var> vars(sources.size());
  std::ranges::transform(sources, vars.begin(), &Value::var);
  Graph& graph = sources.at(0).graph();
  const Var result = build(vars);
  const DimExprs& shape = ShapeOf(result);
  const bool fixed = NumbersOf(shape) && std::ranges::all_of(sources, &Value::fixed);
  State state{&graph, result.dtype(), shape, fixed, result};
  state.varies = std::ranges::any_of(sources, &Value::varies);
  return Value(std::move(state));
}

Value Value::Exact(const Values& sources, const Build& build) {
  Value rounded = Built(sources, build);
  if (!AnyUnrounded(sources)) return rounded;
  const Value wide = Built(AllWide(sources), build);
  return IsHalf(rounded.dtype()) ? rounded.WithUnrounded(wide) : wide;
}

Value Value::Computed(const Values& sources, const Build& build) {
  const DType dtype = sources.at(0).dtype();
  if (!IsHalf(dtype)) return Built(sources, build);
  const Value wide = Built(AllWide(sources), build);
  return (AnyUnrounded(sources) ? CastNode(dtype, wide) : Built(sources, build))
      .WithUnrounded(wide);
}

Value Value::Arange(Graph& graph, const DimExpr& count) {
  return Value(
      {&graph, DType::kI64, {count}, count.number().has_value(), arange(graph, count.dim())});
}

int Value::Axis(int64_t axis) const { return Must(ResolveAxis(axis, rank())); }

Var Value::var() const {
  if (!state_->var) ShapeOf(state_->var = Materialise());
  return state_->var;
}

void Value::RefuseType() const {
  if (items() != nullptr) Refuse("a sequence is not supported here");
  Refuse("it computes in ", four_bits() ? "4-bit integers" : Name(dtype()),
         ", which Plait does not");
}

Var Value::Materialise() const {
  if (!has_graph_type()) RefuseType();
  const State& state = *state_;
  if (state.levels != nullptr) return cast(state.levels->var(), dtype());
  // A graph file could not tell the shape of an empty literal.
  if (std::ranges::count(shape(), 0) > 0) {
    return expand(constant(graph(), 0, dtype()), DimsOf(shape()));
  }
  if (state.tensor && !state.param.empty()) {
    return graph().Param(state.param, dtype(), state.tensor->shape(), {.value = state.tensor});
  }
  if (fixed()) return constant(graph(), Evaluate(), dtype());
  std::vector<Var> parts;
  for (const DimExpr& element : ToSizes()) parts.push_back(plait::size(graph(), element.dim()));
  if (rank() > 0) {
    for (Var& part : parts) part = reshape(part, {1});
    parts = {reshape(concat(parts, 0), DimsOf(shape()))};
  }
  return dtype() == DType::kI64 ? parts[0] : cast(parts[0], dtype());
}

std::optional<double> Value::number() const {
  const bool stored = tensor() || (elements() && fixed());
  if (!stored || !state_->param.empty() || Product(shape(), 0, rank()) != 1) return std::nullopt;
  return *Must(Cast(Evaluate(), DType::kF64)).data<double>();
}

Value Value::WithFraction(const Fraction& fraction) const {
  Value result = *this;
  if (dtype() == DType::kF32 || dtype() == DType::kF64) {
    result.fraction_ = std::make_shared<const Fraction>(fraction);
  }
  return result;
}

Value Value::WithUnrounded(const Value& original) const {
  Value result = *this;
  if (IsHalf(dtype())) result.unrounded_ = std::make_shared<const Value>(original);
  return result;
}

Value Value::Rounded() const {
  Value result = *this;
  result.unrounded_ = nullptr;
  return result;
}

Value Value::Wide() const {
  if (has_unrounded()) return *unrounded_;
  if (!IsHalf(dtype())) return *this;
  if (number()) return Stored(graph(), "", Must(Cast(Evaluate(), DType::kF32)), false);
  return CastNode(DType::kF32, *this);
}

Value Value::InFourBits() const {
  State state = *state_;
  state.four_bits = true;
  return Value(std::move(state));
}

Value Value::InGraphType() const {
  const std::optional<Tensor>& stored = tensor();
  if (has_graph_type()) return *this;
  if (!stored) RefuseType();
  if (state_->in_graph_type == nullptr) {
    const DType wide = IsFloat(dtype()) ? DType::kF32 : DType::kI64;
    // A weight of bytes is converted only as it loads, since a packed form may yet replace it.
    const Tensor tensor = is_weight() && SizeOf(dtype()) == 1 ? *stored : Must(stored->To(wide));
    const Value converted = Stored(graph(), state_->param, tensor, is_weight());
    converted.state_->dtype = wide;
    state_->in_graph_type = std::make_shared<const Value>(converted);
  }
  return *state_->in_graph_type;
}

Tensor Value::Evaluate() const {
  if (!fixed()) Refuse("an input that decides a shape must follow from shapes and constants alone");
  if (const std::optional<Tensor>& stored = tensor()) return *stored;
  if (const std::optional<DimExprs>& known = elements()) {
    return Must(
        Must(Tensor::Of(NumbersOf(shape()).value_or(Shape()), NumbersOf(*known).value_or(Shape())))
            .To(dtype()));
  }
  constexpr int64_t kMostBytes = 1 << 28;
  const Session session =
      Must(Compile(AncestorsOf(var()), {.threads = 1, .max_memory = kMostBytes}));
  return Must(session.Run({})).at("value");
}

DimExprs Value::ToSizes() const {
  if (const std::optional<DimExprs>& known = elements()) return *known;
  const std::vector<int64_t> values = ToIntegers();
  return {values.begin(), values.end()};
}

std::vector<int64_t> Value::ToIntegers() const { return Must(Evaluate().Values<int64_t>()); }

Value Value::Scalar(double value) const {
  const auto as = [&](DType type) {
    return Stored(graph(), "", Must(Cast(Must(Tensor::Of<double>({}, {value})), type)), false);
  };
  const Value scalar = as(dtype());
  return scalar.number() == value ? scalar : scalar.WithUnrounded(as(DType::kF32));
}

Value Value::Redeclared(const Shape& shape) const {
  // NOLINTNEXTLINE(*-optional-access)
  return Stored(graph(), state_->param, tensor().value().View(Layout::Dense(dtype(), shape)), true);
}

void Value::FixSize(int axis, int64_t size) const {
  Program& program = graph().program();
  const auto input = std::ranges::find(program.inputs.vars, var().id());
  if (input == program.inputs.vars.end() || shape()[axis].number()) return;
  state_->shape[axis] = size;
  program.inputs.declared[input - program.inputs.vars.begin()].shape[axis] = size;
  program.vars[*input].symbolic_shape = std::make_shared<const DimExprs>(shape());
}

std::optional<int64_t> TrackedCount(const DimExprs& shape) {
  const int64_t count = ElementCount(shape).number().value_or(-1);
  const bool tracked = NumbersOf(shape) && count >= 0 && count <= kMostTracked;
  return tracked ? std::optional(count) : std::nullopt;
}

void DropUnused(Program& program) {
  program = Simplify(std::move(program));
  const std::vector<bool> used = program.LiveVars();
  Program::Sources all = std::exchange(program.params, {});
  for (int i = 0; i < Count(all.vars); ++i) {
    if (!used[all.vars[i]]) continue;
    program.params.vars.push_back(all.vars[i]);
    program.params.declared.push_back(std::move(all.declared[i]));
  }
}

}  // namespace plait::internal::onnx
