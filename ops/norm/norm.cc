#include "plait/ops/norm/norm.h"

#include <algorithm>

#include "plait/graph/ir/operator.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/elementwise/patterns.h"
#include "plait/ops/norm/kernels.h"
#include "plait/ops/reduce/emit.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/source/source.h"
#include "plait/ops/statistics/statistics.h"
#include "plait/runtime/kernel/sum_order.h"

namespace plait {
namespace internal {
namespace {

// layer_norm is rms_norm with the mean taken out first and beta added last.
struct Settings : RmsNormOptions {
  bool centered = false;

  int statistics() const { return centered ? 2 : 1; }
  // Adding -0 changes nothing, not even the sign of a zero.
  NormParameters parameters() const { return {centered, eps, zero_centered ? 1 : -0.0F}; }

  Attributes attributes() {
    if (centered) return {{"eps", &eps}};
    return {{"eps", &eps}, {"zero_centered", &zero_centered}};
  }
};

// The labels of x, and of the tensors that have one value for each of its rows or columns.
struct NormLabels {
  explicit NormLabels(int rank) : rows(Consecutive(rank - 1)), x(rows) { x.push_back(kWhole); }

  Labels rows;
  Labels x;
  Labels columns = {kWhole};
};

Operand Weights(const Piece& piece, int input) {
  PlanBuilder& plan = piece.plan();
  const Operand& given = piece.input(input);
  return plan.Dense(plan.OnGpu(piece.position()) ? given : plan.As(DType::kF32, given));
}

Operand DenseRows(const Piece& piece, int input) {
  return piece.plan().Dense(piece.input(input), piece.input(input).layout.rank() - 1);
}

// On a GPU, a chunk has few enough rows to be summed accurately in f32, and to give every
// multiprocessor some work.
int64_t ChunkRows(const Piece& piece, int64_t rows, int64_t width) {
  if (piece.plan().KeepsOrder(piece.position())) return kRowLeaf;
  const int64_t chunks = std::max<int64_t>((2 << 20) / std::max<int64_t>(width, 128), 256);
  return std::clamp<int64_t>(CeilDiv(rows, chunks), 4, 256);
}

// dgamma and dbeta lack the labels of the rows, so they are partial wherever the rows are split.
// Sequence parallelism needs nothing more.
class NormGrad final : public Cloneable<NormGrad> {
 public:
  NormGrad(Settings settings, DType beta_dtype) : settings_(settings), beta_dtype_(beta_dtype) {}

  OperatorInfo info() const override {
    return {.name = settings_.centered ? "layer_norm_grad" : "rms_norm_grad",
            .inputs = "x, dy, gamma, rstd, mean?",
            .outputs = 3};
  }
  Attributes attributes() override {
    Attributes all = settings_.attributes();
    all.push_back({"beta_dtype", &beta_dtype_});
    return all;
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    return Types{in[0], in[2], {beta_dtype_, in[2].shape}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const NormLabels l(node.in[0].rank());
    return node.Follow({.inputs = {l.x, l.x, l.columns, l.rows, l.rows},
                        .outputs = {l.x, l.columns, l.columns},
                        .running = true});
  }

  void LowerPiece(Piece& piece) const override {
    PlanBuilder& plan = piece.plan();
    const int64_t width = piece.input(2).layout.size();
    const int64_t rows = piece.input(3).layout.size();
    const int64_t leaf = ChunkRows(piece, rows, width);
    std::vector<Operand> inputs = {DenseRows(piece, 0), DenseRows(piece, 1), Weights(piece, 2)};
    for (int i = 3; i < piece.input_count(); ++i) inputs.push_back(plan.Dense(piece.input(i)));
    // The parts of dx are boxes of a matrix, as the verifier requires.
    Operand dx = piece.Temporary(inputs[0].dtype(), {piece.needed(0) ? rows : 0, width});
    if (piece.needed(0)) piece.SetOutput(dx = plan.Reshape(dx, inputs[0].shape()));

    // The leaves of dgamma and dbeta lie side by side.
    Relay relay = piece.relay();
    RunningSum& sum = relay.Next();
    const int64_t leaves =
        rows == 0 && !relay.finishes() ? 0 : CeilDiv(sum.terms % leaf + rows, leaf);
    const int wanted = (piece.needed(1) ? 1 : 0) + (piece.needed(2) ? 1 : 0);
    const Operand all = piece.Temporary(DType::kF32, {wanted, leaves, width});
    const auto of = [&](int output, int64_t first, int64_t count) {
      if (!piece.needed(output)) return piece.Temporary(DType::kF32, {0, width});
      return plan.Reshape(all.Slice(0, output == 1 ? 0 : wanted - 1, 1).Slice(1, first, count),
                          {count, width});
    };
    int64_t closed = 0;
    for (const Stretch& part : sum.Advance(rows, leaf, relay.finishes())) {
      const int64_t count = part.resumes ? 1 : CeilDiv(part.length, leaf);
      if (part.resumes) plan.Copy(plan.Linger(sum.open), all.Slice(1, 0, 1));
      Launch(plan, {settings_.parameters(), leaf, part.resumes}, part, inputs,
             {dx, of(1, closed, count), of(2, closed, count)});
      if (part.closes) {
        closed += count;
      } else {
        sum.open = all.Slice(1, closed, 1);
      }
    }
    for (const int i : {1, 2}) {
      EmitSum(plan, of(i, 0, closed), AxisSet().set(0), piece.NewOutputIfNeeded(i), relay);
    }
  }

 private:
  // Launches the kernel on some of the rows.
  static void Launch(PlanBuilder& plan, const NormGradKernel& kernel, const Stretch& part,
                     std::vector<Operand> inputs, std::vector<Operand> outputs) {
    const int64_t width = inputs[2].layout.size();
    const int64_t rows = inputs[3].layout.size();
    const auto cut = [&](Operand& x, const Shape& flat) {
      if (part.length == rows || x.layout.size() == 0) return;
      x = plan.Reshape(x, flat).Slice(0, part.begin, part.length);
    };
    for (Operand& x : std::span(inputs).first(2)) cut(x, {rows, width});
    cut(outputs[0], {rows, width});
    for (Operand& statistic : std::span(inputs).subspan(3)) cut(statistic, {rows});
    if (kernel.resumes) inputs.insert(inputs.end(), outputs.begin() + 1, outputs.end());
    if (part.length > 0) plan.Launch(kernel, std::move(inputs), std::move(outputs));
  }

  Settings settings_;
  DType beta_dtype_;
};

class Norm final : public Cloneable<Norm> {
 public:
  explicit Norm(Settings settings) : settings_(settings) {}

  const Settings& settings() const { return settings_; }

  OperatorInfo info() const override {
    if (settings_.centered) {
      return {.name = "layer_norm",
              .inputs = "x, gamma, beta",
              .summary = "(x - mean) / sqrt(variance + eps) * gamma + beta, over the last axis.",
              .saved_outputs = 2};
    }
    return {.name = "rms_norm",
            .inputs = "x, gamma",
            .summary = "x / sqrt(mean(x^2) + eps) * gamma, over the last axis.",
            .saved_outputs = 1};
  }
  Attributes attributes() override { return settings_.attributes(); }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    const SymbolicType& x = in[0];
    ABSL_RETURN_IF_ERROR(RequireFloat("x", x));
    if (x.rank() == 0) return BadInput("x is a scalar, but it needs a last axis");
    if (!(settings_.eps >= 0)) return BadInput("eps is ", settings_.eps, " but must be at least 0");
    for (int i = 1; i < in.size(); ++i) {
      const char* role = i == 1 ? "gamma" : "beta";
      if (in[i].dtype != x.dtype && in[i].dtype != DType::kF32) {
        return BadInput(role, " is ", in[i].dtype, " but must be f32 or, like x, ", x.dtype);
      }
      if (!in.MayEqual(in[i].shape, std::span(x.shape).last(1))) {
        return BadInput(role, " has shape ", ToString(in[i].shape), " but the last axis of x has ",
                        x.shape.back(), " elements");
      }
    }
    Types types(1 + settings_.statistics(), {DType::kF32, {x.shape.begin(), x.shape.end() - 1}});
    types[0] = x;
    return types;
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const NormLabels l(node.in[0].rank());
    return node.Follow({{l.x, l.columns, l.columns}, {l.x, l.rows, l.rows}});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    std::vector<Var> inputs = {node.inputs[0], node.grads[0], node.inputs[1]};
    inputs.insert(inputs.end(), node.outputs.begin() + 1, node.outputs.end());
    Gradients gradients =
        AddNode(std::make_shared<NormGrad>(settings_, node.inputs.back().dtype()), inputs, {});
    gradients.resize(node.inputs.size());
    return gradients;
  }

  Var Decompose(const std::vector<Var>& in) const override {
    const ReduceOptions rows{.axes = {-1}, .keepdims = true};
    Var x = cast(in[0], DType::kF32);
    if (settings_.centered) x = x - mean(x, rows);
    const Var gamma = settings_.zero_centered ? cast(in[1], DType::kF32) + ScalarLike(x, 1)
                                              : cast(in[1], DType::kF32);
    const Var y = x * rsqrt(mean(x * x, rows) + ScalarLike(x, settings_.eps)) * gamma;
    return cast(settings_.centered ? y + cast(in[2], DType::kF32) : y, in[0].dtype());
  }

  void LowerPiece(Piece& piece) const override {
    std::vector<Operand> inputs = {DenseRows(piece, 0)};
    std::vector<Operand> outputs = {piece.NewOutput(0)};
    for (int i = 1; i <= settings_.statistics(); ++i) {
      inputs.push_back(Weights(piece, i));
      outputs.push_back(piece.NewOutput(i));
    }
    piece.plan().Launch(NormKernel{settings_.parameters()}, std::move(inputs), std::move(outputs));
  }

 private:
  Settings settings_;
};

Var FilledRow(const Match& x, double value) {
  return expand(ScalarLike(x.var(), value), {x.shape().back()});
}

bool IsFilledRow(const Match& x, double value) {
  return Is(x, Kind::kBroadcast) && NumberOf(x[0]) == value;
}

// Matches x / sqrt(`variance`) as a norm whose gamma is 1 and whose beta is 0.
Var BareNorm(const Match& x, const Match& variance) {
  return EitherOrder(variance, Function::kAdd, [&](const Match& mean, const Match& addend) {
    const double eps = NumberOf(addend).value_or(-1);
    if (!(eps >= 0) || !IsRowMean(mean) || !Is(mean[0], Function::kMul) || mean[0][0] != x ||
        mean[0][1] != x) {
      return Var();
    }
    if (Is(x, Function::kSub) && IsRowMean(x[1]) && x[1][0] == x[0]) {
      return layer_norm(x[0].var(), FilledRow(x, 1), FilledRow(x, 0), {eps});
    }
    return rms_norm(x.var(), FilledRow(x, 1), {eps});
  });
}

// A bare norm absorbs its gamma, and then its beta, when the pass reaches the nodes that apply
// them.
Var NormTimes(const Match& x, const Match& factor) {
  if (Is(factor, Function::kRsqrt)) return BareNorm(x, factor[0]);
  if (Is(factor, Function::kDiv) && NumberOf(factor[0]) == 1 && Is(factor[1], Function::kSqrt)) {
    return BareNorm(x, factor[1][0]);
  }
  const auto* norm = x.op<Norm>();
  if (norm == nullptr || norm->settings().zero_centered || !IsFilledRow(x[1], 1) ||
      (norm->settings().centered && !IsFilledRow(x[2], 0)) || factor.shape() != x[1].shape()) {
    return {};
  }
  std::vector<Var> inputs = x.inputs();
  inputs[1] = factor.var();
  return x.With(inputs);
}

Var NormPlus(const Match& x, const Match& beta) {
  const auto* norm = x.op<Norm>();
  if (norm == nullptr || !norm->settings().centered || !IsFilledRow(x[2], 0) ||
      beta.shape() != x[2].shape()) {
    return {};
  }
  return x.With({x[0].var(), x[1].var(), beta.var()});
}

Var FuseNorm(const Match& y) {
  if (Is(y, Function::kDiv) && Is(y[1], Function::kSqrt)) return BareNorm(y[0], y[1][0]);
  const Var scaled = EitherOrder(y, Function::kMul, NormTimes);
  return scaled ? scaled : EitherOrder(y, Function::kAdd, NormPlus);
}

}  // namespace

void RegisterNorm(Builtins& builtins) {
  builtins.operators.Add(Norm({}));
  builtins.operators.Add(Norm({{}, /*centered=*/true}));
  builtins.patterns.push_back(FuseNorm);
}

}  // namespace internal

Var rms_norm(Arg x, Arg gamma, RmsNormOptions options) {
  return Apply(internal::Norm({options}), {x, gamma});
}

Var layer_norm(Arg x, Arg gamma, Arg beta, LayerNormOptions options) {
  return Apply(internal::Norm({{options.eps}, /*centered=*/true}), {x, gamma, beta});
}

}  // namespace plait
