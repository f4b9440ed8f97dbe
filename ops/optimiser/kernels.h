#pragma once

#include <limits>
#include <numbers>
#include <string>

#include "plait/runtime/kernel/signature.h"
#include "plait/runtime/kernel/sum_order.h"

namespace plait::internal {

// An optimiser's kernel fails the run if one of these values is not finite.
enum class StepFault : uint8_t { kNone, kLoss, kNorm, kGradient, kResult };
std::string StepFaultMessage(StepFault fault, std::string_view param = {});

// steps, loss, norm -> steps + 1
// The kernel checks the values that the updates of all params share. `steps` is an i64 scalar,
// `loss` is one float of any dtype, and `norm` is an f32 scalar.
struct BeginStepKernel {
  static std::string_view name() { return "begin_step"; }
  KernelFn ForCpu(const Signature& signature) const;
  static cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup);
};

// The formula of a step.
struct DescentRule {
  // All elements share these factors in one step.
  struct Factors {
    float gradient;  // This factor clips the gradient.
    float rate;
    float decay;
    float beta1, beta2;
    float rest1, rest2;  // These are 1 - beta1 and 1 - beta2.
    // These are the bias corrections of the two moments. The first includes the rate.
    float first, second;
    float eps;
    float low, high;
  };

  double lr;
  double weight_decay;
  double clip_norm;
  int64_t warmup_steps;
  int64_t total_steps;
  double beta1;  // For SGD, this is the momentum.
  double beta2;
  double eps;
  bool adam;
  bool cosine;
  // A new weight is clamped to this range if it is finite, so that a bound hides no fault.
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();

  constexpr Factors FactorsAt(int64_t step, float norm) const {
    const auto fraction = [](int64_t part, int64_t all) {
      return part <= 0 ? 0 : static_cast<double>(part) / static_cast<double>(all);
    };
    double rate = lr;
    if (step <= warmup_steps) {
      rate *= fraction(step, warmup_steps);
    } else if (total_steps > 0) {
      const double left = fraction(total_steps + 1 - step, total_steps - warmup_steps);
      rate *= cosine ? Haversine(std::numbers::pi * left) : left;
    }
    const double clip = clip_norm / (norm + 1e-6);
    const auto f = [](double value) { return static_cast<float>(value); };
    return {clip_norm == 0 || clip > 1 ? 1 : f(clip),
            f(rate),
            f(adam ? 1 - rate * weight_decay : weight_decay),
            f(beta1),
            f(beta2),
            f(1 - beta1),
            f(1 - beta2),
            f(rate / (1 - Power(beta1, step))),
            f(1 / (1 - Power(beta2, step))),
            f(eps),
            low,
            high};
  }

  // Returns (1 - cos x) / 2 for x up to pi. Taylor's series gives every device the same bits.
  static constexpr double Haversine(double x) {
    double term = -0.5;
    double sum = 0;
    for (int k = 2; k <= 22; k += 2) sum += term *= x * x * (-1.0 / (k * (k - 1)));
    return sum;
  }

  static constexpr double Power(double base, int64_t exponent) {
    double power = 1;
    for (; exponent > 0; exponent /= 2, base *= base) power *= exponent % 2 == 1 ? base : 1;
    return power;
  }
};

// step, norm, weight, gradient, state... -> weight, state...
// `step` is an i64 scalar that counts from 1, and `norm` is an f32 scalar. The other operands are
// dense and have one shape. The gradient has the weight's dtype, or is f32 if the weight is f16.
// The state is f32. If the weight has a half type, the state starts with its rounding error. SGD's
// momentum, if any, or AdamW's two moments follow.
//
// If a gradient or a momentum is not finite, neither is the new weight. The kernel therefore checks
// only the weight and the variance. An infinite weight, as in a mask, may stay as it is.
struct DescentKernel {
  DescentRule rule;
  std::string param;  // Errors name this param.

  std::string_view name() const { return rule.adam ? "adamw" : "sgd"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// Takes dense floats of any shapes, and gives the f32 sum of the squares in each chunk of each
// input.
struct SquaresKernel {
  static constexpr int64_t kChunk = kSquaresLeaf;
  static constexpr int kMaxInputs = 112;  // A GPU kernel's arguments have room for this many.

  static std::string_view name() { return "squares"; }
  KernelFn ForCpu(const Signature& signature) const;
  static cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup);
};

}  // namespace plait::internal
