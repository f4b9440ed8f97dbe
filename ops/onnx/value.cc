#include "plait/ops/onnx/value.h"

#include <algorithm>
#include <utility>

#include "plait/graph/passes/passes.h"
#include "plait/graph/session/session.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/onnx/refusal.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/source/source.h"

namespace plait::internal::onnx {
namespace {

std::optional<Shape> Numbers(const Sizes& sizes) {
  Shape numbers;
  for (const Size& size : sizes) {
    const std::optional<int64_t> number = size.number();
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

}  // namespace

Value Value::Input(Graph& graph, const std::string& name, DType dtype, const Sizes& shape) {
  return Value({&graph, dtype, shape, false, graph.Input(name, dtype, DimsOf(shape))});
}

Value Value::Stored(Graph& graph, const std::string& name, const Tensor& tensor, bool is_weight) {
  constexpr int64_t kLongestConstant = 256;
  State state{&graph, tensor.dtype(), {tensor.shape().begin(), tensor.shape().end()}, true};
  state.tensor = tensor;
  if (is_weight || tensor.size() > kLongestConstant) state.param = name;
  if (IsTracked(tensor.dtype()) && tensor.size() <= kMostTracked) {
    const std::vector<int64_t> values = Must(tensor.Values<int64_t>());
    state.elements.emplace(values.begin(), values.end());
  }
  return Value(std::move(state));
}

Value Value::Known(Graph& graph, DType dtype, Sizes shape, Sizes elements) {
  if (Product(shape, 0, Count(shape)) != Count(elements)) {
    Refuse("a shape does not hold its elements");
  }
  return Value(
      {&graph, dtype, std::move(shape), Numbers(elements).has_value(), {}, std::move(elements)});
}

Value Value::Computed(Var var, DType dtype, Sizes shape, const std::vector<Value>& sources) {
  Must(CheckShape(Shape(shape.size())));
  const bool fixed = Numbers(shape) && std::ranges::all_of(sources, &Value::fixed);
  return Value({&sources.at(0).graph(), dtype, std::move(shape), fixed, var});
}

Value Value::Arange(Graph& graph, const Size& count) {
  return Value(
      {&graph, DType::kI64, {count}, count.number().has_value(), arange(graph, count.dim())});
}

int Value::Axis(int64_t axis) const { return Must(ResolveAxis(axis, rank())); }

Var Value::var() const {
  if (!state_->var) state_->var = Materialise();
  return state_->var;
}

Var Value::Materialise() const {
  if (!IsGraphType(dtype())) Refuse("it computes in ", dtype(), ", which Plait does not");
  const State& state = *state_;
  // A graph file could not tell the shape of an empty literal.
  if (std::ranges::count(shape(), 0) > 0) {
    return expand(constant(graph(), 0, dtype()), DimsOf(shape()));
  }
  if (state.tensor && !state.param.empty()) {
    return graph().Param(state.param, dtype(), state.tensor->shape(), {.value = state.tensor});
  }
  if (fixed()) return constant(graph(), Evaluate(), dtype());
  std::vector<Var> parts;
  for (const Size& element : ToSizes()) parts.push_back(plait::size(graph(), element.dim()));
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

Tensor Value::Evaluate() const {
  if (!fixed()) Refuse("an input that decides a shape must follow from shapes and constants alone");
  if (const std::optional<Tensor>& stored = tensor()) return *stored;
  if (const std::optional<Sizes>& known = elements()) {
    return Must(
        Must(Tensor::Of(Numbers(shape()).value_or(Shape()), Numbers(*known).value_or(Shape())))
            .To(dtype()));
  }
  Graph part;
  part.program() = graph().program();
  part.program().outputs = {{"value", state_->var.id()}};
  part.program().inputs = {};
  DropUnused(part.program());
  constexpr int64_t kMostBytes = 1 << 28;
  const Session session = Must(Compile(part, {.threads = 1, .max_memory = kMostBytes}));
  return Must(session.Run({})).at("value");
}

Sizes Value::ToSizes() const {
  if (const std::optional<Sizes>& known = elements()) return *known;
  const std::vector<int64_t> values = ToIntegers();
  return {values.begin(), values.end()};
}

std::vector<int64_t> Value::ToIntegers() const { return Must(Evaluate().Values<int64_t>()); }

Value Value::Scalar(double value) const {
  return Stored(graph(), "", Must(Cast(Must(Tensor::Of<double>({}, {value})), dtype())), false);
}

Value Value::Redeclared(const Shape& shape) const {
  return Stored(graph(), state_->param, Evaluate().View(Layout::Dense(dtype(), shape)), true);
}

void DropUnused(Program& program) {
  program = Simplify(std::move(program));
  std::vector<bool> used(program.vars.size());
  for (const Program::Output& output : program.outputs) used[output.var] = true;
  for (const Node& node : program.nodes) {
    for (const VarId input : node.inputs) used[input] = true;
  }
  Program::Sources all = std::exchange(program.params, {});
  for (int i = 0; i < Count(all.vars); ++i) {
    if (!used[all.vars[i]]) continue;
    program.params.vars.push_back(all.vars[i]);
    program.params.declared.push_back(std::move(all.declared[i]));
  }
}

}  // namespace plait::internal::onnx
