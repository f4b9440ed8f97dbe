#include "plait/ops/elementwise/elementwise.h"

#include <algorithm>
#include <array>
#include <numbers>

#include "plait/graph/operator.h"
#include "plait/ops/builtin.h"
#include "plait/ops/elementwise/kernels.h"
#include "plait/ops/fusion/patterns.h"
#include "plait/ops/fusion/twins.h"
#include "plait/ops/reduce/reduce.h"
#include "plait/ops/source/source.h"

namespace plait {
namespace internal {
namespace {

// What a derivative is written in terms of. For one input, that is `a`.
struct Terms {
  Var a, b, c, y, dy;

  Var number(double value) const { return ScalarLike(dy, value); }
};

enum Takes : uint8_t { kAnything, kNumbers, kFloats };

enum Trait : uint8_t {
  kPlain,
  kLinear,
  kGivesBool,
  kChained,  // Its derivative takes several steps, which must not be rounded to a half type.
};

// The derivative gives gradients of the output's shape, which are then summed over what was
// broadcast.
struct Function {
  OperatorInfo info;
  Takes takes;
  Gradients (*derivative)(const Terms&) = nullptr;
  Trait trait = kPlain;
};

Var Build(std::string_view name, std::initializer_list<Arg> inputs);

// The loser gets no gradient, and a tie splits it.
Gradients ToWinner(const Terms& t, Var a_loses, Var b_loses) {
  const Var share = where(equal(t.a, t.b), t.dy * t.number(0.5), t.dy);
  return {where(a_loses, t.number(0), share), where(b_loses, t.number(0), share)};
}

// Where the formulas would give 0 times infinity, the gradients are 0, as in PyTorch.
Gradients OfPower(const Terms& t) {
  const Var zero = t.number(0);
  const Var flat = minimum(equal(t.a, zero), logical_not(less(t.b, zero)));
  return {where(equal(t.b, zero), zero, t.dy * t.b * pow(t.a, t.b - t.number(1))),
          where(flat, zero, t.dy * t.y * log(t.a))};
}

// clang-format off
#define PLAIT_DERIVATIVE(...) [](const Terms& t) { return Gradients{__VA_ARGS__}; }
constexpr std::array<Function, 28> kFunctions = {{
    {{"add", "a, b", "a + b."}, kAnything, PLAIT_DERIVATIVE(t.dy, t.dy), kLinear},
    {{"sub", "a, b", "a - b."}, kNumbers, PLAIT_DERIVATIVE(t.dy, -t.dy), kLinear},
    {{"neg", "x", "-x."}, kNumbers, PLAIT_DERIVATIVE(-t.dy), kLinear},
    {{"mul", "a, b", "a * b."}, kAnything, PLAIT_DERIVATIVE(t.dy * t.b, t.dy * t.a)},
    {{"div", "a, b", "a / b."}, kFloats, PLAIT_DERIVATIVE(t.dy / t.b, -(t.dy / t.b * t.y)), kChained},
    {{"maximum", "a, b", "The larger, or NaN if either is."}, kAnything,
     PLAIT_DERIVATIVE(ToWinner(t, less(t.a, t.b), less(t.b, t.a)))},
    {{"minimum", "a, b", "The smaller, or NaN if either is."}, kAnything,
     PLAIT_DERIVATIVE(ToWinner(t, less(t.b, t.a), less(t.a, t.b)))},
    {.info = {"equal", "a, b", "a == b, as bool."}, .takes = kAnything, .trait = kGivesBool},
    {.info = {"less", "a, b", "a < b, as bool."}, .takes = kAnything, .trait = kGivesBool},
    {.info = {"not", "x", "x == 0, as bool."}, .takes = kAnything, .trait = kGivesBool},
    {{"where", "condition, a, b", "a where the condition is nonzero, else b."}, kAnything,
     PLAIT_DERIVATIVE(Var(), where(t.a, t.dy, t.number(0)), where(t.a, t.number(0), t.dy))},
    {{"exp", "x", "e to the power x."}, kFloats, PLAIT_DERIVATIVE(t.dy * t.y)},
    {{"log", "x", "The natural logarithm."}, kFloats, PLAIT_DERIVATIVE(t.dy / t.a)},
    {{"sqrt", "x", "The square root."}, kFloats, PLAIT_DERIVATIVE(t.dy / (t.y + t.y)), kChained},
    {{"rsqrt", "x", "1 / sqrt(x)."}, kFloats,
     PLAIT_DERIVATIVE(t.dy * t.number(-0.5) * t.y * t.y * t.y), kChained},
    {{"sin", "x", "The sine."}, kFloats, PLAIT_DERIVATIVE(t.dy * cos(t.a)), kChained},
    {{"cos", "x", "The cosine."}, kFloats, PLAIT_DERIVATIVE(-(t.dy * sin(t.a))), kChained},
    {{"tanh", "x", "The hyperbolic tangent."}, kFloats,
     PLAIT_DERIVATIVE(t.dy * (t.number(1) - t.y) * (t.number(1) + t.y)), kChained},
    {{"sigmoid", "x", "1 / (1 + exp(-x))."}, kFloats,
     PLAIT_DERIVATIVE(t.dy * (t.number(1) - t.y) * t.y), kChained},
    {{"erf", "x", "The error function."}, kFloats,
     PLAIT_DERIVATIVE(t.dy * t.number(2 * std::numbers::inv_sqrtpi) * exp(-(t.a * t.a))), kChained},
    {{"pow", "a, b", "a to the power b."}, kFloats, PLAIT_DERIVATIVE(OfPower(t)), kChained},
    {{"relu", "x", "maximum(x, 0), with a gradient of 0 at 0."}, kNumbers,
     PLAIT_DERIVATIVE(where(equal(t.y, t.number(0)), t.number(0), t.dy))},
    {{"silu", "x", "x * sigmoid(x)."}, kFloats, PLAIT_DERIVATIVE(Build("silu_grad", {t.a, t.dy}))},
    {{"gelu", "x", "x * Phi(x), or its tanh approximation."}, kFloats,
     PLAIT_DERIVATIVE(Build("gelu_grad", {t.a, t.dy}))},
    // Those with no summary are not for graph files.
    {{"gelu_tanh", "x"}, kFloats, PLAIT_DERIVATIVE(Build("gelu_tanh_grad", {t.a, t.dy}))},
    {{"silu_grad", "x, dy"}, kFloats},
    {{"gelu_grad", "x, dy"}, kFloats},
    {{"gelu_tanh_grad", "x, dy"}, kFloats},
}};
#undef PLAIT_DERIVATIVE
// clang-format on

const Function& Find(std::string_view name) {
  return *std::ranges::find(kFunctions, name, [](const Function& f) { return f.info.name; });
}

class Elementwise final : public Cloneable<Elementwise> {
 public:
  explicit Elementwise(const Function& function, GeluOptions options = {})
      : function_(&function), options_(options) {}

  OperatorInfo info() const override { return function_->info; }
  Attributes attributes() override {
    if (info().name != "gelu") return {};
    return {{"approximate", &options_.approximate}};
  }

  absl::StatusOr<Types> Infer(const VarNodes& in) const override {
    const int last = in.size() - 1;
    const DType dtype = in[last].dtype;
    if (last > 0) ABSL_RETURN_IF_ERROR(RequireSameType(in, last - 1, last));
    if (last == 2 && IsFloat(in[0].dtype)) {
      return BadInput("the condition is ", in[0].dtype, " but must be bool or an integer");
    }
    if (function_->takes == kFloats) ABSL_RETURN_IF_ERROR(RequireFloat(in.NameOf(0), in[0]));
    if (function_->takes == kNumbers && dtype == DType::kBool) {
      return BadInput(in.NameOf(0), " is bool; use cast");
    }
    Shape shape = in[0].shape;
    for (int i = 1; i <= last; ++i) {
      ABSL_ASSIGN_OR_RETURN(shape, BroadcastShapes(shape, in[i].shape));
    }
    return Types{{function_->trait == kGivesBool ? DType::kBool : dtype, shape}};
  }

  absl::StatusOr<Placed> Place(const Placing& node) const override {
    return node.Elementwise(function_->trait == kLinear);
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    if (chosen().derivative == nullptr) return Operator::Gradient(node);
    const DType dtype = TypeOf(node.outputs[0]).dtype;
    const bool widen = IsHalf(dtype) && chosen().trait == kChained;
    const auto term = [&](const Var& var) { return widen ? cast(var, DType::kF32) : var; };
    std::array<Var, 3> in;
    std::ranges::transform(node.inputs, in.begin(), term);
    Gradients gradients =
        chosen().derivative({in[0], in[1], in[2], term(node.outputs[0]), term(node.grads[0])});
    for (int i = 0; i < Count(gradients); ++i) {
      if (gradients[i]) gradients[i] = Unbroadcast(gradients[i], TypeOf(in[i]).shape);
      if (widen) gradients[i] = cast(gradients[i], dtype);
    }
    return gradients;
  }

  Var Recognise(const Match& output) const override { return RecogniseElementwise(output); }

  Var Compose(const std::vector<Var>& in) const override {
    if (info().name == "gelu") return ComposedGelu(in[0], options_);
    return info().name == "silu" ? in[0] * sigmoid(in[0]) : Var();
  }

  void LowerPiece(Piece& piece) const override {
    const Operand y = piece.NewOutput();
    std::vector<Operand> inputs;
    inputs.reserve(piece.input_count());
    for (int i = 0; i < piece.input_count(); ++i) {
      inputs.push_back(piece.input(i).Broadcast(y.shape()));
    }
    piece.plan().Launch(ElementwiseKernel{chosen().info.name}, std::move(inputs), {y});
  }

 private:
  const Function& chosen() const { return options_.approximate ? Find("gelu_tanh") : *function_; }

  const Function* function_;
  GeluOptions options_;
};

class CastOp final : public Cloneable<CastOp> {
 public:
  explicit CastOp(DType dtype = DType::kF32) : dtype_(dtype) {}

  OperatorInfo info() const override {
    return {"cast", "x",
            "Rounds to a float; truncates and saturates to an integer; nonzero to bool."};
  }
  Attributes attributes() override { return {{"dtype", &dtype_, Attribute::kRequired}}; }
  absl::StatusOr<Types> Infer(const VarNodes& in) const override {
    return Types{{dtype_, in[0].shape}};
  }
  absl::StatusOr<Placed> Place(const Placing& node) const override {
    return node.Elementwise(/*linear=*/node.in[0].dtype == dtype_);
  }
  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{cast(node.grads[0], TypeOf(node.inputs[0]).dtype)};
  }
  void LowerPiece(Piece& piece) const override { piece.ConvertToOutput(piece.input(0)); }

 private:
  DType dtype_;
};

Var Build(std::string_view name, std::initializer_list<Arg> inputs) {
  return Apply(Elementwise(Find(name)), inputs);
}

}  // namespace

void RegisterElementwise(Registry& registry) {
  for (const Function& function : kFunctions) {
    if (!function.info.summary.empty()) registry.Add(Elementwise(function));
  }
  registry.Add(CastOp());
}

}  // namespace internal

Var add(Arg a, Arg b) { return internal::Build("add", {a, b}); }
Var sub(Arg a, Arg b) { return internal::Build("sub", {a, b}); }
Var mul(Arg a, Arg b) { return internal::Build("mul", {a, b}); }
Var div(Arg a, Arg b) { return internal::Build("div", {a, b}); }
Var pow(Arg a, Arg b) { return internal::Build("pow", {a, b}); }
Var maximum(Arg a, Arg b) { return internal::Build("maximum", {a, b}); }
Var minimum(Arg a, Arg b) { return internal::Build("minimum", {a, b}); }
Var equal(Arg a, Arg b) { return internal::Build("equal", {a, b}); }
Var less(Arg a, Arg b) { return internal::Build("less", {a, b}); }
Var logical_not(Arg x) { return internal::Build("not", {x}); }
Var where(Arg condition, Arg a, Arg b) { return internal::Build("where", {condition, a, b}); }
Var neg(Arg x) { return internal::Build("neg", {x}); }
Var exp(Arg x) { return internal::Build("exp", {x}); }
Var log(Arg x) { return internal::Build("log", {x}); }
Var sqrt(Arg x) { return internal::Build("sqrt", {x}); }
Var rsqrt(Arg x) { return internal::Build("rsqrt", {x}); }
Var sin(Arg x) { return internal::Build("sin", {x}); }
Var cos(Arg x) { return internal::Build("cos", {x}); }
Var erf(Arg x) { return internal::Build("erf", {x}); }
Var tanh(Arg x) { return internal::Build("tanh", {x}); }
Var sigmoid(Arg x) { return internal::Build("sigmoid", {x}); }
Var relu(Arg x) { return internal::Build("relu", {x}); }
Var silu(Arg x) { return internal::Build("silu", {x}); }

Var gelu(Arg x, GeluOptions options) {
  return internal::Apply(internal::Elementwise(internal::Find("gelu"), options), {x});
}

Var cast(Arg x, DType dtype) { return internal::Apply(internal::CastOp(dtype), {x}); }

}  // namespace plait
