// The table of elementwise functions. The builders, the operator, both back ends and the ONNX
// importer each define PLAIT_FUNCTION to pick the columns that they need, and include this file.
//
// - Id names the value in `Function`.
// - name is the name of the operator in graph files, and of its builder in C++.
// - inputs lists one to three inputs.
// - onnx is the ONNX operator of one input that means exactly this. It is empty if there is none,
//   or if the importer has a rule of its own.
// - takes says which dtypes it accepts, and trait is explained in elementwise.cc.
// - summary is for `plait ops`. Graph files cannot name a function whose summary is empty.
// - value computes the result from a, b and c, with the functions of formulas-inl.h.
// - The remaining columns build the gradient of each input, if there is one. They use the vars
//   t.a, t.b and t.c, the result t.y, and its gradient t.dy.

// These rows are internal, or have a hand-written builder in elementwise.h.
#ifndef PLAIT_FUNCTION_WITHOUT_BUILDER
#define PLAIT_FUNCTION_WITHOUT_BUILDER PLAIT_FUNCTION
#endif
// `PLAIT_TEXT inputs` is a string such as "a, b".
#define PLAIT_TEXT(...) #__VA_ARGS__

// clang-format off
PLAIT_FUNCTION(Add, add, (a, b), "", kAnything, kLinear, "a + b.",
               a + b, t.dy, t.dy)
PLAIT_FUNCTION(Sub, sub, (a, b), "", kNumbers, kLinear, "a - b.",
               a - b, t.dy, -t.dy)
PLAIT_FUNCTION(Neg, neg, (x), "", kNumbers, kLinear, "-x.",
               Neg(a), -t.dy)
PLAIT_FUNCTION(Mul, mul, (a, b), "", kAnything, kPlain, "a * b.",
               a * b, t.dy * t.b, t.dy * t.a)
PLAIT_FUNCTION(Div, div, (a, b), "", kFloats, kMultiStep, "a / b.",
               a / b, t.dy / t.b, -(t.dy * (t.y / t.b)))
PLAIT_FUNCTION(DivTrunc, div_trunc, (a, b), "", kNumbers, kPlain, "a / b, rounded towards zero. An integer divided by 0 is 0.",
               Quotient(a, b), Var())
PLAIT_FUNCTION(Fmod, fmod, (a, b), "", kNumbers, kMultiStep, "What div_trunc leaves of a, which has the sign of a.",
               Remainder(a, b), t.dy, -(t.dy * div_trunc(t.a, t.b)))
PLAIT_FUNCTION(Floor, floor, (x), "Floor", kFloats, kPlain, "x, rounded down.",
               Floor(a), Var())
PLAIT_FUNCTION(Round, round, (x), "Round", kFloats, kPlain, "The nearest integer, or the even one of two.",
               Round(a), Var())
PLAIT_FUNCTION(Maximum, maximum, (a, b), "", kAnything, kPlain, "The larger, or NaN if either is.",
               Greatest(a, b), OfExtremum(t, less(t.a, t.b), less(t.b, t.a)))
PLAIT_FUNCTION(Minimum, minimum, (a, b), "", kAnything, kPlain, "The smaller, or NaN if either is.",
               Least(a, b), OfExtremum(t, less(t.b, t.a), less(t.a, t.b)))
PLAIT_FUNCTION(Clip, clip, (x, low, high), "", kNumbers, kPlain, "minimum(maximum(x, low), high). At a bound, x has the whole gradient.",
               Least(Greatest(a, b), c), OfClip(t))
PLAIT_FUNCTION(Abs, abs, (x), "", kNumbers, kPlain, "The absolute value, with a gradient of 0 at 0.",
               IfThenElse(V() < a, a, V() - a), t.dy * SignOf(t))
PLAIT_FUNCTION(Equal, equal, (a, b), "", kAnything, kGivesBool, "a == b, as bool.",
               Truth(a == b))
PLAIT_FUNCTION(Less, less, (a, b), "", kAnything, kGivesBool, "a < b, as bool.",
               Truth(a < b))
PLAIT_FUNCTION_WITHOUT_BUILDER(Not, not, (x), "", kAnything, kGivesBool, "x == 0, as bool.",
               Truth(a == V()))
PLAIT_FUNCTION(Where, where, (condition, a, b), "", kAnything, kPlain, "a where the condition is nonzero, else b.",
               IfThenElse(a == V(), c, b), Var(), where(t.a, t.dy, t.number(0)), where(t.a, t.number(0), t.dy))
PLAIT_FUNCTION(Exp, exp, (x), "Exp", kFloats, kPlain, "e to the power x.",
               Exp(a), t.dy * t.y)
PLAIT_FUNCTION(Log, log, (x), "Log", kFloats, kPlain, "The natural logarithm.",
               Log(a), t.dy / t.a)
PLAIT_FUNCTION(Expm1, expm1, (x), "", kFloats, kMultiStep, "exp(x) - 1, accurate near 0.",
               Expm1(a), t.dy * exp(t.a))
PLAIT_FUNCTION(Log1p, log1p, (x), "", kFloats, kMultiStep, "log(1 + x), accurate near 0.",
               Log1p(a), t.dy / (t.a + t.number(1)))
PLAIT_FUNCTION(Sqrt, sqrt, (x), "Sqrt", kFloats, kMultiStep, "The square root.",
               Sqrt(a), t.dy / (t.y + t.y))
PLAIT_FUNCTION(Rsqrt, rsqrt, (x), "", kFloats, kMultiStep, "1 / sqrt(x).",
               Splat(1) / Sqrt(a), t.dy * t.number(-0.5) * t.y * t.y * t.y)
PLAIT_FUNCTION(Sin, sin, (x), "Sin", kFloats, kMultiStep, "The sine.",
               Sin(a), t.dy * cos(t.a))
PLAIT_FUNCTION(Cos, cos, (x), "Cos", kFloats, kMultiStep, "The cosine.",
               Cos(a), -(t.dy * sin(t.a)))
PLAIT_FUNCTION(Tanh, tanh, (x), "Tanh", kFloats, kMultiStep, "The hyperbolic tangent.",
               Tanh(a), t.dy * (t.number(1) - t.y) * (t.number(1) + t.y))
PLAIT_FUNCTION(Sigmoid, sigmoid, (x), "Sigmoid", kFloats, kMultiStep, "1 / (1 + exp(-x)).",
               Sigmoid(a), t.dy * (t.number(1) - t.y) * t.y)
PLAIT_FUNCTION(Erf, erf, (x), "Erf", kFloats, kMultiStep, "The error function.",
               Erf(a), t.dy * t.number(2 * std::numbers::inv_sqrtpi) * exp(-(t.a * t.a)))
PLAIT_FUNCTION(Pow, pow, (a, b), "", kFloats, kMultiStep, "a to the power b.",
               Pow(a, b), OfPower(t))
PLAIT_FUNCTION(Relu, relu, (x), "Relu", kNumbers, kPlain, "maximum(x, 0), with a gradient of 0 at 0.",
               IfThenElse(Or(V() < a, IsNaN(a)), a, V()), where(equal(t.y, t.number(0)), t.number(0), t.dy))
PLAIT_FUNCTION(Silu, silu, (x), "", kFloats, kPlain, "x * sigmoid(x).",
               a * Sigmoid(a), ApplyFunction(Function::kSiluGrad, {t.a, t.dy}))
PLAIT_FUNCTION_WITHOUT_BUILDER(Gelu, gelu, (x), "", kFloats, kPlain, "x * Phi(x), or its tanh approximation.",
               a * NormalCdf(a), ApplyFunction(Function::kGeluGrad, {t.a, t.dy}))
PLAIT_FUNCTION_WITHOUT_BUILDER(GeluTanh, gelu_tanh, (x), "", kFloats, kPlain, "",
               a * Sigmoid(GeluGate(a)), ApplyFunction(Function::kGeluTanhGrad, {t.a, t.dy}))
PLAIT_FUNCTION_WITHOUT_BUILDER(SiluGrad, silu_grad, (x, dy), "", kFloats, kPlain, "",
               b * GatedSlope(a, a, Splat(1)))
PLAIT_FUNCTION_WITHOUT_BUILDER(GeluGrad, gelu_grad, (x, dy), "", kFloats, kPlain, "",
               b * MulAdd(a, NormalDensity(a), NormalCdf(a)))
PLAIT_FUNCTION_WITHOUT_BUILDER(GeluTanhGrad, gelu_tanh_grad, (x, dy), "", kFloats, kPlain, "",
               b * GatedSlope(a, GeluGate(a), GeluGateSlope(a)))
// clang-format on

#undef PLAIT_FUNCTION
#undef PLAIT_FUNCTION_WITHOUT_BUILDER
#undef PLAIT_TEXT
