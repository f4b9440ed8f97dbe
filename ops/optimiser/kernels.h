#pragma once

#include <string>

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// What an optimiser's kernel may find not to be finite. It then fails the run.
enum class StepFault : uint8_t { kNone, kLoss, kNorm, kGradient, kResult };
std::string Refusal(StepFault fault, std::string_view param = {});

// steps, loss, norm -> steps + 1
// It checks what all the params' steps share. The first is an i64 scalar, the second one float of
// any type, and the third an f32 scalar.
struct BeginStepKernel {
  static std::string_view name() { return "begin_step"; }
  KernelFn ForCpu(const Signature& signature) const;
  static cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup);
};

// The formula of a step.
struct DescentRule {
  // What all elements share in one step.
  struct Factors {
    float gradient;  // For clipping.
    float rate;
    float decay;
    float beta1, beta2;
    float rest1, rest2;   // 1 - beta.
    float first, second;  // They undo the moments' bias, and the first includes the rate.
    float eps;
  };

  double lr;
  double weight_decay;
  double clip_norm;
  int64_t warmup_steps;
  int64_t total_steps;
  double beta1;  // Or the momentum.
  double beta2;
  double eps;
  bool adam;

  constexpr Factors FactorsAt(int64_t step, float norm) const {
    const auto share = [](int64_t part, int64_t all) {
      return part <= 0 ? 0 : static_cast<double>(part) / static_cast<double>(all);
    };
    double rate = lr;
    if (step <= warmup_steps) {
      rate *= share(step, warmup_steps);
    } else if (total_steps > 0) {
      rate *= share(total_steps + 1 - step, total_steps - warmup_steps);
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
            f(eps)};
  }

  static constexpr double Power(double base, int64_t exponent) {
    double power = 1;
    for (; exponent > 0; exponent /= 2, base *= base) power *= exponent % 2 == 1 ? base : 1;
    return power;
  }
};

// step, norm, weight, gradient, state... -> weight, state...
// The first is an i64 scalar that counts from 1, and the second an f32 scalar. The rest are dense,
// and of one shape. The weight and its gradient have one type. The state is f32: first, if the
// weight is of a half type, what rounding took off it; then nothing, a momentum, or AdamW's
// moments.
//
// A gradient or a momentum that is not finite spoils the new weight, so the kernel need only check
// that and the variance. An infinite weight, as in a mask, may stay as it is.
struct DescentKernel {
  DescentRule rule;
  std::string param;  // Its name, for errors.

  std::string_view name() const { return rule.adam ? "adamw" : "sgd"; }
  KernelFn ForCpu(const Signature& signature) const;
  cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup) const;
};

// Dense floats of any shapes -> the sum of the squares in each chunk of each, as f32.
struct SquaresKernel {
  static constexpr int64_t kChunk = 1 << 15;
  static constexpr int kMaxInputs = 112;  // A GPU kernel's arguments have room for this many.

  static std::string_view name() { return "squares"; }
  KernelFn ForCpu(const Signature& signature) const;
  static cuda::KernelFn ForCuda(const Signature& signature, cuda::Setup& setup);
};

}  // namespace plait::internal
