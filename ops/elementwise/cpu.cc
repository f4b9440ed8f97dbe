#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "plait/ops/elementwise/kernels.h"
#include "plait/runtime/cpu/map.h"
#include "plait/runtime/status.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "plait/ops/elementwise/cpu.cc"
#include <hwy/foreach_target.h>
// After foreach_target.h, which compiles them for each instruction set.
#include <hwy/contrib/math/math-inl.h>

#include "plait/runtime/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {
namespace {

Vec Truth(Mask mask) { return hn::IfThenElseZero(mask, Splat(1)); }
Mask IsZero(Vec x) { return hn::Eq(x, Splat(0)); }

// Highway's functions hold only within a range. Lanes outside it are rare, and go to libm.
HWY_NOINLINE Vec Patch(Vec x, Vec y, float low, float high, float (*exact)(float)) {
  HWY_ALIGN std::array<float, kLanes> arguments;
  HWY_ALIGN std::array<float, kLanes> results;
  hn::Store(x, kFloats, arguments.data());
  hn::Store(y, kFloats, results.data());
  for (int64_t i = 0; i < kLanes; ++i) {
    const bool valid = arguments[i] >= low && arguments[i] <= high;
    if (!valid) results[i] = exact(arguments[i]);
  }
  return hn::Load(kFloats, results.data());
}

HWY_INLINE Vec ValidIn(Vec x, Vec y, float low, float high, float (*exact)(float)) {
  if (hn::AllTrue(kFloats, hn::And(hn::Ge(x, Splat(low)), hn::Le(x, Splat(high))))) return y;
  return Patch(x, y, low, high, exact);
}

Vec Add(Vec a, Vec b) { return hn::Add(a, b); }
Vec Sub(Vec a, Vec b) { return hn::Sub(a, b); }
Vec Mul(Vec a, Vec b) { return hn::Mul(a, b); }
Vec Div(Vec a, Vec b) { return hn::Div(a, b); }
Vec Neg(Vec x) { return hn::Neg(x); }
Vec Minimum(Vec a, Vec b) { return hn::Neg(MaxOrNaN(hn::Neg(a), hn::Neg(b))); }
Vec Equal(Vec a, Vec b) { return Truth(hn::Eq(a, b)); }
Vec Less(Vec a, Vec b) { return Truth(hn::Lt(a, b)); }
Vec Not(Vec x) { return Truth(IsZero(x)); }
Vec Where(Vec condition, Vec a, Vec b) { return hn::IfThenElse(IsZero(condition), b, a); }
Vec Relu(Vec x) { return MaxOrNaN(x, Splat(0)); }
Vec Sqrt(Vec x) { return hn::Sqrt(x); }
Vec Rsqrt(Vec x) { return hn::Div(Splat(1), hn::Sqrt(x)); }

Vec Exp(Vec x) { return ValidIn(x, hn::Exp(kFloats, x), -kInfinity, 88, expf); }
Vec Log(Vec x) { return ValidIn(x, hn::Log(kFloats, x), 1e-37F, 1e38F, logf); }
Vec Sin(Vec x) { return ValidIn(x, hn::Sin(kFloats, x), -8192, 8192, sinf); }
Vec Cos(Vec x) { return ValidIn(x, hn::Cos(kFloats, x), -8192, 8192, cosf); }
Vec Tanh(Vec x) { return ValidIn(x, hn::Tanh(kFloats, x), -1e38F, 1e38F, tanhf); }

// These two are rare outside the patterns that replace them.
void Erf(const float* const* in, float* out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] = std::erf(in[0][i]);
}
void Pow(const float* const* in, float* out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] = std::pow(in[0][i], in[1][i]);
}

// sigmoid(x) and 1 - sigmoid(x), each accurate where it is small.
struct Logistic {
  Vec rising;
  Vec falling;
};

HWY_INLINE Logistic LogisticOf(Vec x) {
  const Vec e = BoundedExp(hn::Neg(hn::Abs(x)));
  const Vec large = hn::Div(Splat(1), hn::Add(Splat(1), e));
  const Vec small = hn::Mul(e, large);
  const Mask negative = hn::Lt(x, Splat(0));
  return {hn::IfThenElse(negative, small, large), hn::IfThenElse(negative, large, small)};
}

// dy times the derivative of x * sigmoid(u), where `slope` is du / dx.
HWY_INLINE Vec GatedGrad(Vec x, Vec u, Vec slope, Vec dy) {
  const Logistic s = LogisticOf(u);
  return hn::Mul(dy, hn::MulAdd(hn::Mul(hn::Mul(s.rising, s.falling), x), slope, s.rising));
}

Vec Sigmoid(Vec x) { return LogisticOf(x).rising; }
Vec Silu(Vec x) { return hn::Mul(x, Sigmoid(x)); }
Vec SiluGrad(Vec x, Vec dy) { return GatedGrad(x, x, Splat(1), dy); }

Vec GeluGate(Vec x) { return hn::Mul(x, Polynomial(hn::Mul(x, x), kGeluLinear, kGeluCubic)); }
Vec GeluTanh(Vec x) { return hn::Mul(x, Sigmoid(GeluGate(x))); }
Vec GeluTanhGrad(Vec x, Vec dy) {
  return GatedGrad(x, GeluGate(x), Polynomial(hn::Mul(x, x), kGeluLinear, 3 * kGeluCubic), dy);
}

HWY_INLINE Vec Gaussian(Vec x) { return BoundedExp(hn::Mul(hn::Mul(x, Splat(-0.5F)), x)); }

// Phi(x). Its tail is exp(-x^2 / 2) times a minimax fit in 1 / (1 + |x| / 4), good to 5e-8.
HWY_INLINE Vec NormalCdf(Vec x) {
  const Vec t = hn::Div(Splat(1), Polynomial(hn::Abs(x), 1.0F, 0.25F));
  const Vec fit =
      Polynomial(t, 0.0998048961F, 0.0983967751F, 0.104566428F, 0.0298426164F, 0.208770984F,
                 -0.215658788F, 0.304553533F, -0.156808207F, 0.0265317377F);
  const Vec tail = hn::Mul(hn::Mul(fit, t), Gaussian(x));
  return hn::IfThenElse(hn::Lt(x, Splat(0)), tail, hn::Sub(Splat(1), tail));
}

Vec Gelu(Vec x) { return hn::Mul(x, NormalCdf(x)); }
Vec GeluGrad(Vec x, Vec dy) {
  const Vec density = hn::Mul(Gaussian(x), Splat(0.398942280F));
  return hn::Mul(dy, hn::MulAdd(x, density, NormalCdf(x)));
}

template <auto kFunction>
HWY_FLATTEN void Block(const float* const* in, float* out, int64_t count) {
  const float* a = in[0];
  const float* b = in[1];
  const float* c = in[2];
  ForEachVector(0, count, [=](int64_t i, auto lanes) PLAIT_SIMD {
    // Ones pad a short vector, since every function takes those on its fast path.
    const Vec first = Keep(Read(a + i, lanes), Splat(1), lanes);
    if constexpr (requires { kFunction(first); }) {
      Write(kFunction(first), out + i, lanes);
    } else if constexpr (requires { kFunction(first, first); }) {
      Write(kFunction(first, Read(b + i, lanes)), out + i, lanes);
    } else {
      Write(kFunction(first, Read(b + i, lanes), Read(c + i, lanes)), out + i, lanes);
    }
  });
}

BlockFunction<float> FloatFunction(std::string_view name) {
  // clang-format off
  static constexpr auto kTable = std::to_array<std::pair<std::string_view, BlockFunction<float>>>({
      {"add", Block<Add>},         {"sub", Block<Sub>},          {"mul", Block<Mul>},
      {"div", Block<Div>},         {"maximum", Block<MaxOrNaN>}, {"minimum", Block<Minimum>},
      {"equal", Block<Equal>},     {"less", Block<Less>},        {"not", Block<Not>},
      {"where", Block<Where>},     {"neg", Block<Neg>},          {"relu", Block<Relu>},
      {"exp", Block<Exp>},         {"log", Block<Log>},          {"sqrt", Block<Sqrt>},
      {"rsqrt", Block<Rsqrt>},     {"sin", Block<Sin>},          {"cos", Block<Cos>},
      {"tanh", Block<Tanh>},       {"sigmoid", Block<Sigmoid>},
      {"erf", Erf},                {"pow", Pow},
      {"silu", Block<Silu>},       {"silu_grad", Block<SiluGrad>},
      {"gelu", Block<Gelu>},       {"gelu_grad", Block<GeluGrad>},
      {"gelu_tanh", Block<GeluTanh>}, {"gelu_tanh_grad", Block<GeluTanhGrad>},
  });
  // clang-format on
  for (const auto& [known, function] : kTable) {
    if (known == name) return function;
  }
  return nullptr;
}

}  // namespace
}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace plait::internal {
namespace cpu {
namespace {

HWY_EXPORT(FloatFunction);

// One element of each input.
struct Integers {
  int64_t operator[](int input) const { return in[input][index]; }
  uint64_t bits(int input) const { return (*this)[input]; }  // Arithmetic on these wraps.

  const int64_t* const* in;
  int64_t index;
};

template <class Function>
BlockFunction<int64_t> IntegerBlock(Function /*stateless*/) {
  return [](const int64_t* const* in, int64_t* out, int64_t count) {
    for (int64_t i = 0; i < count; ++i) out[i] = static_cast<int64_t>(Function{}(Integers{in, i}));
  };
}

BlockFunction<int64_t> IntegerFunction(std::string_view name) {
  if (name == "add") return IntegerBlock([](Integers x) { return x.bits(0) + x.bits(1); });
  if (name == "sub") return IntegerBlock([](Integers x) { return x.bits(0) - x.bits(1); });
  if (name == "mul") return IntegerBlock([](Integers x) { return x.bits(0) * x.bits(1); });
  if (name == "neg") return IntegerBlock([](Integers x) { return -x.bits(0); });
  if (name == "maximum") return IntegerBlock([](Integers x) { return std::max(x[0], x[1]); });
  if (name == "minimum") return IntegerBlock([](Integers x) { return std::min(x[0], x[1]); });
  if (name == "relu") return IntegerBlock([](Integers x) { return x[0] > 0 ? x[0] : 0; });
  if (name == "equal") return IntegerBlock([](Integers x) { return x[0] == x[1]; });
  if (name == "less") return IntegerBlock([](Integers x) { return x[0] < x[1]; });
  if (name == "not") return IntegerBlock([](Integers x) { return x[0] == 0; });
  if (name == "where") return IntegerBlock([](Integers x) { return x[0] != 0 ? x[1] : x[2]; });
  return nullptr;
}

absl::StatusOr<Routine> Prepare(std::string_view name, const Signature& signature) {
  const DType dtype = signature.inputs.back().dtype;
  if (IsFloat(dtype)) {
    if (const auto function = HWY_DYNAMIC_DISPATCH(FloatFunction)(name)) {
      return Map(signature, function);
    }
  } else if (const auto function = IntegerFunction(name)) {
    return Map(signature, function);
  }
  return absl::UnimplementedError(absl::StrCat(name, " has no CPU kernel for ", dtype));
}

}  // namespace
}  // namespace cpu

absl::StatusOr<Routine> ElementwiseKernel::ForCpu(const Signature& signature) const {
  return cpu::Prepare(function, signature);
}

}  // namespace plait::internal
#endif
