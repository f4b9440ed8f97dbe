// Activations. Those that are rows of the elementwise table are in math_rules.cc.
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {
namespace {

Value Gelu(const Value& x, bool approximate) {
  return Value::Computed({x}, [&](const auto& in) { return gelu(in[0], {approximate}); });
}

Value Biased(const NodeContext& n) {
  return n.has(1) ? n[0] + Required("the bias", n[1], {n[0].size(-1)}) : n[0];
}

Value Swish(const Value& x, double alpha) {
  return alpha == 1 ? Unary(silu, x) : x * Unary(sigmoid, x * x.Scalar(alpha));
}

// Returns x above the threshold, and `function` of it elsewhere. The function never sees the large
// values, at which its gradient might be infinite.
template <class Function>
Value Below(double threshold, const Value& x, const Function& function) {
  const Value above = Less(x.Scalar(threshold), x);
  return Where(above, x, function(Where(above, x.Scalar(0), x)));
}

Value Leaky(const Value& x, const Value& slope) {
  return Where(Less(x.Scalar(0), x), x, x * slope);
}

Value Elu(const Value& x, double alpha, double rate = 1) {
  return Below(0, x,
               [&](const Value& low) { return Scaled(Unary(expm1, Scaled(low, rate)), alpha); });
}

// Above 20, an f32 cannot tell log(1 + exp(x)) from x.
Value Softplus(const Value& x) {
  return Below(20, x, [](const Value& low) { return Unary(log1p, Unary(exp, low)); });
}

// The terms of these two gradients cancel, so they must not be rounded to a half type first.
Value Mish(const Value& x) {
  const Value wide = x.Wide();
  return CastTo(x.dtype(), wide * Unary(tanh, Softplus(wide)));
}

Value Softsign(const Value& x) {
  const Value wide = x.Wide();
  return CastTo(x.dtype(), wide / (wide.Scalar(1) + Absolute(wide)));
}

Value HardSigmoid(const Value& x, double alpha, double beta) {
  return Clipped(Scaled(x, alpha) + x.Scalar(beta), x.Scalar(0), x.Scalar(1));
}

Value Thresholded(const Value& x, double alpha) {
  return Where(Less(x.Scalar(alpha), x), x, x.Scalar(0));
}

}  // namespace

Rules ActivationRules() {
  return {
      {"Celu", PLAIT_RULE(Elu(n[0], n.Float("alpha", 1), 1 / n.Float("alpha", 1))), "alpha"},
      {"Elu", PLAIT_RULE(Elu(n[0], n.Float("alpha", 1))), "alpha"},
      {"Gelu", PLAIT_RULE(Gelu(n[0], n.Word("approximate", "none") == "tanh")),
       "approximate=none|tanh"},
      {"HardSigmoid", PLAIT_RULE(HardSigmoid(n[0], n.Float("alpha", 0.2F), n.Float("beta", 0.5))),
       "alpha beta"},
      {"HardSwish", PLAIT_RULE(n[0] * HardSigmoid(n[0], 1.0 / 6, 0.5))},
      {"LeakyRelu", PLAIT_RULE(Leaky(n[0], n[0].Scalar(n.Float("alpha", 0.01F)))), "alpha"},
      {"Mish", PLAIT_RULE(Mish(n[0]))},
      {"PRelu", PLAIT_RULE(Required("the result", Leaky(n[0], n[1]), n[0].shape()))},
      {"Selu",
       PLAIT_RULE(Scaled(Elu(n[0], n.Float("alpha", 1.67326324F)), n.Float("gamma", 1.05070099F))),
       "alpha gamma"},
      {"Softplus", PLAIT_RULE(Softplus(n[0]))},
      {"Softsign", PLAIT_RULE(Softsign(n[0]))},
      {"Swish", PLAIT_RULE(Swish(n[0], n.Float("alpha", 1))), "alpha"},
      {"ThresholdedRelu", PLAIT_RULE(Thresholded(n[0], n.Float("alpha", 1))), "alpha"},
      {"com.microsoft.BiasGelu", PLAIT_RULE(Gelu(Biased(n), false)), "", "x bias"},
      {"com.microsoft.FastGelu", PLAIT_RULE(Gelu(Biased(n), true)), "", "x bias"},
      {"com.microsoft.Gelu", PLAIT_RULE(Gelu(n[0], false)), "", "x"},
      {"com.microsoft.QuickGelu", PLAIT_RULE(Swish(n[0], n.Float("alpha", 1.702F))), "alpha", "x"},
  };
}

}  // namespace plait::internal::onnx
