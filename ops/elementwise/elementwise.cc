#include "plait/ops/elementwise/elementwise.h"

#include <algorithm>
#include <array>
#include <numbers>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/elementwise/kernels.h"
#include "plait/ops/elementwise/patterns.h"
#include "plait/ops/reduce/reduce.h"
#include "plait/ops/source/source.h"

namespace plait {
namespace internal {
namespace {

// A derivative is written in terms of these vars. The only input of a unary function is `a`.
struct Terms {
  Var a, b, c, y, dy;

  Var number(double value) const { return ScalarLike(dy, value); }
};

enum Trait : uint8_t {
  kPlain,
  kLinear,
  kGivesBool,
  kMultiStep,  // The derivative takes several steps, which must not be rounded to a half type.
};

// The derivative returns gradients of the output's shape. They are then summed over the axes that
// were broadcast.
struct Definition {
  Function function;
  OperatorInfo info;
  Takes takes;
  Trait trait;
  Gradients (*derivative)(const Terms&) = nullptr;
};

// The input that was not chosen gets no gradient, and equal inputs share it.
Gradients OfExtremum(const Terms& t, Var a_loses, Var b_loses) {
  const Var share = where(equal(t.a, t.b), t.dy * t.number(0.5), t.dy);
  return {where(a_loses, t.number(0), share), where(b_loses, t.number(0), share)};
}

// The sign of NaN is 0, as in PyTorch.
Var SignOf(const Terms& t) {
  const Var zero = t.number(0);
  return where(less(zero, t.a), t.number(1), where(less(t.a, zero), t.number(-1), zero));
}

// The gradient goes to the input that was chosen, which is `high` if the bounds are crossed.
Gradients OfClip(const Terms& t) {
  const auto only_if = [&](Var chosen) { return where(chosen, t.dy, t.number(0)); };
  const Var crossed = less(t.c, t.b);
  return {only_if(minimum(equal(t.y, t.a), logical_not(crossed))),
          only_if(minimum(less(t.a, t.b), less(t.b, t.c))),
          only_if(maximum(less(t.c, t.a), crossed))};
}

// Where the formulas would give 0 times infinity, the gradients are 0, as in PyTorch.
Gradients OfPower(const Terms& t) {
  const Var zero = t.number(0);
  const Var flat = minimum(equal(t.a, zero), equal(t.b, abs(t.b)));
  return {where(equal(t.b, zero), zero, t.dy * (t.b * pow(t.a, t.b - t.number(1)))),
          where(flat, zero, t.dy * (t.y * log(t.a)))};
}

constexpr Kind KindOf(Function function) {
  if (function == Function::kAdd) return Kind::kAdd;
  if (function == Function::kSub) return Kind::kSubtract;
  if (function == Function::kMul) return Kind::kMultiply;
  return function == Function::kWhere ? Kind::kSelect : Kind::kOther;
}

constexpr std::array kDefinitions = {
#define PLAIT_FUNCTION(Id, name, inputs, onnx, takes, trait, summary, value, ...) \
  Definition{Function::k##Id,                                                     \
             {#name, PLAIT_TEXT inputs, summary, KindOf(Function::k##Id)},        \
             Takes::takes,                                                        \
             trait,                                                               \
             __VA_OPT__([]([[maybe_unused]] const Terms& t) { return Gradients{__VA_ARGS__}; })},
#include "plait/ops/elementwise/functions.inc"
};

const Definition& Find(Function function) { return kDefinitions[static_cast<int>(function)]; }

// A GPU reads a large transposed input well only through shared memory, which its copy kernel uses.
bool IsTransposed(const Layout& view) {
  constexpr int64_t kFewestElements = 1 << 16;  // A smaller input is read from the cache.
  const Layout merged = MergeAxes(std::array{view})[0];
  return view.size() >= kFewestElements && merged.strides.back() > 1 &&
         std::ranges::count(merged.strides, 1) > 0;
}

class Elementwise final : public Cloneable<Elementwise> {
 public:
  explicit Elementwise(Function function, GeluOptions options = {})
      : function_(&Find(function)), options_(options) {}

  Function function() const { return function_->function; }

  OperatorInfo info() const override { return function_->info; }
  Attributes attributes() override {
    if (function() != Function::kGelu) return {};
    return {{"approximate", &options_.approximate}};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    const int last = in.size() - 1;
    const DType dtype = in[last].dtype;
    const bool has_condition = function_->function == Function::kWhere;
    for (int i = has_condition ? 1 : 0; i < last; ++i) {
      ABSL_RETURN_IF_ERROR(RequireSameType(in, i, last));
    }
    if (has_condition && IsFloat(in[0].dtype)) {
      return BadInput("the condition is ", in[0].dtype, " but must be bool or an integer");
    }
    if (function_->takes == Takes::kFloats) ABSL_RETURN_IF_ERROR(RequireFloat(in.NameOf(0), in[0]));
    if (function_->takes == Takes::kNumbers && dtype == DType::kBool) {
      return BadInput(in.NameOf(0), " is bool; use cast");
    }
    DimExprs shape = in[0].shape;
    for (int i = 1; i <= last; ++i) {
      ABSL_ASSIGN_OR_RETURN(shape, in.Broadcast(shape, in[i].shape));
    }
    return Types{{function_->trait == kGivesBool ? DType::kBool : dtype, shape}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return node.Elementwise(function_->trait == kLinear);
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    if (chosen().derivative == nullptr) return Operator::Gradient(node);
    const DType dtype = node.outputs[0].dtype();
    const bool widen = IsHalf(dtype) && chosen().trait == kMultiStep;
    const auto term = [&](const Var& var) { return widen ? cast(var, DType::kF32) : var; };
    std::array<Var, 3> in;
    std::ranges::transform(node.inputs, in.begin(), term);
    Gradients gradients =
        chosen().derivative({in[0], in[1], in[2], term(node.outputs[0]), term(node.grads[0])});
    for (int i = 0; i < Count(gradients); ++i) {
      if (!gradients[i]) continue;
      gradients[i] = Unbroadcast(gradients[i], TypeOf(in[i]).shape);
      if (widen) gradients[i] = cast(gradients[i], dtype);
    }
    return gradients;
  }

  Var Decompose(const std::vector<Var>& in) const override {
    if (function() == Function::kSilu) return in[0] * sigmoid(in[0]);
    if (function() != Function::kGelu) return {};
    const Var v = cast(in[0], DType::kF32);
    const auto number = [&](double value) { return ScalarLike(v, value); };
    const Var gate = options_.approximate
                         ? sigmoid(v * (number(kGeluLinear) + number(kGeluCubic) * v * v))
                         : number(0.5) * (number(1) + erf(v / number(std::numbers::sqrt2)));
    return cast(v * gate, in[0].dtype());
  }

  void LowerPiece(Piece& piece) const override {
    const Shape shape = piece.output_box(0).shape;
    std::vector<Operand> inputs;
    inputs.reserve(piece.input_count());
    for (int i = 0; i < piece.input_count(); ++i) inputs.push_back(piece.input(i).Broadcast(shape));
    const MemoryOrder order(inputs);
    for (Operand& x : inputs) {
      x = order.Sorted(x);
      const Operand distinct = x.With(x.layout.WithoutRepeats(x.layout.rank()));
      if (piece.plan().OnGpu(piece.position()) && IsTransposed(distinct.layout)) {
        x = piece.plan().Dense(distinct).Broadcast(x.shape());
      }
    }
    piece.plan().Launch(ElementwiseKernel{chosen().function}, std::move(inputs),
                        {order.Sorted(piece.NewOutput(0, order))});
  }

 private:
  const Definition& chosen() const {
    return options_.approximate ? Find(Function::kGeluTanh) : *function_;
  }

  const Definition* function_;
  GeluOptions options_;
};

bool IsNumber(const ArgOrNumber& x) { return !std::holds_alternative<std::monostate>(x.number); }

Tensor TensorOf(const ArgOrNumber& x) {
  const auto* real = std::get_if<double>(&x.number);
  return real != nullptr ? *Tensor::Of<double>({}, {*real})
                         : *Tensor::Of<int64_t>({}, {std::get<int64_t>(x.number)});
}

bool Fits(const ArgOrNumber& x, DType dtype) {
  const Tensor exact = *Cast(TensorOf(x), DType::kF64);
  return *exact.data<double>() == *Cast(*Cast(exact, dtype), DType::kF64)->data<double>();
}

// Only `where` can have numbers for all its values. They are then f32, or i64 if all are integers.
DType DTypeOfNumbers(std::span<const ArgOrNumber> values) {
  DType dtype = DType::kI64;
  for (const ArgOrNumber& value : values) {
    if (value) return value.dtype();
    if (std::holds_alternative<double>(value.number)) dtype = DType::kF32;
  }
  return dtype;
}

}  // namespace

std::string_view ElementwiseKernel::name() const { return Find(function).info.name; }

Var ApplyFunction(Function function, std::span<const ArgOrNumber> inputs) {
  const auto op = std::make_shared<Elementwise>(function);
  const SourceLocation where = inputs[0].where;
  std::vector<Var> vars(inputs.begin(), inputs.end());
  const auto some_var = std::ranges::find_if(vars, &Var::operator bool);
  if (some_var == vars.end() || std::ranges::none_of(inputs, IsNumber)) {
    return AddNode(op, vars, where)[0];
  }
  const Var beside = *some_var;
  const int first = function == Function::kWhere ? 1 : 0;
  const std::span<const ArgOrNumber> values = inputs.subspan(first);
  const DType dtype = DTypeOfNumbers(values);
  // A comparison with a half sees the number rounded, as in PyTorch, so that 0.1 equals 0.1.
  const auto is_inexact = [&](const ArgOrNumber& x) { return IsNumber(x) && !Fits(x, dtype); };
  const auto is_typed_alike = [&](const ArgOrNumber& x) { return !x || x.dtype() == dtype; };
  const bool widen =
      IsHalf(dtype) && first == 0 && kDefinitions[static_cast<int>(function)].trait != kGivesBool &&
      std::ranges::any_of(values, is_inexact) && std::ranges::all_of(values, is_typed_alike);
  for (int i = 0; const ArgOrNumber& input : inputs) {
    const DType wanted = i < first ? DType::kBool : (widen ? DType::kF32 : dtype);
    if (IsNumber(input)) {
      vars[i] = ConstantBeside(beside, TensorOf(input), wanted, where);
    } else if (widen) {
      vars[i] = cast({input, where}, wanted);
    }
    ++i;
  }
  const Var result = AddNode(op, vars, where)[0];
  return widen ? cast({result, where}, dtype) : result;
}

std::optional<Function> FunctionOf(const Operator& op) {
  const auto* elementwise = dynamic_cast<const Elementwise*>(&op);
  return elementwise != nullptr ? std::optional(elementwise->function()) : std::nullopt;
}

bool Is(const Match& x, Function function) {
  const auto* op = x.op<Elementwise>();
  return op != nullptr && op->function() == function;
}

void RegisterElementwise(Builtins& builtins) {
  for (const Definition& row : kDefinitions) {
    if (!row.info.summary.empty()) builtins.operators.Add(Elementwise(row.function));
  }
  builtins.patterns.push_back(FuseActivation);
}

}  // namespace internal

Var gelu(Arg x, GeluOptions options) {
  return internal::Apply(internal::Elementwise(internal::Function::kGelu, options), {x});
}

}  // namespace plait
