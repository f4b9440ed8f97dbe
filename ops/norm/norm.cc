#include "plait/ops/norm/norm.h"

#include <algorithm>
#include <array>

#include "plait/graph/ir/operator.h"
#include "plait/ops/builtin.h"
#include "plait/ops/norm/kernels.h"
#include "plait/ops/reduce/emit.h"
#include "plait/ops/rewrite/decompositions.h"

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

// The labels of x, and of what has one value for each of its rows or columns.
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

// Few enough to sum accurately in f32, and to give every thread of the device a part.
int64_t ChunkRows(const Piece& piece, int64_t rows, int64_t width) {
  constexpr int64_t kMostRows = 256;
  if (piece.plan().OnGpu(piece.position())) {
    const int64_t chunks = std::max<int64_t>((2 << 20) / std::max<int64_t>(width, 128), 256);
    return std::clamp<int64_t>(CeilDiv(rows, chunks), 4, kMostRows);
  }
  const int64_t share = CeilDiv(rows, int64_t{4} * piece.plan().team());
  return std::clamp<int64_t>(std::max(share, GrainFor(width)), 1, kMostRows);
}

// The rows' labels are missing from dgamma and dbeta, which makes those partial wherever the
// rows are split. That is all that sequence parallelism needs.
class NormGrad final : public Cloneable<NormGrad> {
 public:
  NormGrad(Settings settings, DType beta_dtype) : settings_(settings), beta_dtype_(beta_dtype) {}

  OperatorInfo info() const override {
    return {settings_.centered ? "layer_norm_grad" : "rms_norm_grad", "x, dy, gamma, rstd, mean?"};
  }
  Attributes attributes() override {
    Attributes all = settings_.attributes();
    all.push_back({"beta_dtype", &beta_dtype_});
    return all;
  }
  int OutputCount(int /*inputs*/) const override { return 3; }
  absl::StatusOr<Types> Infer(const VarNodes& in) const override {
    return Types{in[0], in[2], {beta_dtype_, in[2].shape}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const NormLabels l(node.in[0].rank());
    return node.Follow({{l.x, l.x, l.columns, l.rows, l.rows}, {l.x, l.columns, l.columns}});
  }

  void LowerPiece(Piece& piece) const override {
    PlanBuilder& plan = piece.plan();
    const int64_t width = piece.input(2).layout.size();
    const int64_t rows = piece.input(3).layout.size();
    const int64_t chunk_rows = ChunkRows(piece, rows, width);

    std::vector<Operand> inputs = {DenseRows(piece, 0), DenseRows(piece, 1), Weights(piece, 2)};
    for (int i = 3; i < piece.input_count(); ++i) inputs.push_back(plan.Dense(piece.input(i)));
    std::vector<Operand> outputs = {piece.NewOutputIfNeeded(0)};
    for (const int i : {1, 2}) {
      outputs.push_back(
          piece.Temporary(DType::kF32, {piece.needed(i) ? CeilDiv(rows, chunk_rows) : 0, width}));
    }
    plan.Launch(NormGradKernel{settings_.parameters(), chunk_rows}, std::move(inputs), outputs);
    for (const int i : {1, 2}) {
      EmitReduction(plan, {Fold::kSum}, outputs[i], AxisSet().set(0), piece.NewOutputIfNeeded(i));
    }
  }

 private:
  Settings settings_;
  DType beta_dtype_;
};

class Norm final : public Cloneable<Norm> {
 public:
  explicit Norm(Settings settings) : settings_(settings) {}

  OperatorInfo info() const override {
    if (settings_.centered) {
      return {"layer_norm", "x, gamma, beta",
              "(x - mean) / sqrt(variance + eps) * gamma + beta, over the last axis.", 2};
    }
    return {"rms_norm", "x, gamma", "x / sqrt(mean(x^2) + eps) * gamma, over the last axis.", 1};
  }
  Attributes attributes() override { return settings_.attributes(); }

  absl::StatusOr<Types> Infer(const VarNodes& in) const override {
    const TensorType& x = in[0];
    ABSL_RETURN_IF_ERROR(RequireFloat("x", x));
    if (x.rank() == 0) return BadInput("x is a scalar, but it needs a last axis");
    if (!(settings_.eps >= 0)) return BadInput("eps is ", settings_.eps, " but must be at least 0");
    for (int i = 1; i < in.size(); ++i) {
      const char* role = i == 1 ? "gamma" : "beta";
      if (in[i].dtype != x.dtype && in[i].dtype != DType::kF32) {
        return BadInput(role, " is ", in[i].dtype, " but must be f32 or, like x, ", x.dtype);
      }
      if (in[i].shape != Shape{x.shape.back()}) {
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
    Gradients gradients = AddNode(
        std::make_shared<NormGrad>(settings_, TypeOf(node.inputs.back()).dtype), inputs, {});
    gradients.resize(node.inputs.size());
    return gradients;
  }

  Var Decompose(const std::vector<Var>& in) const override { return DecomposeNorm(in, settings_); }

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

}  // namespace

void RegisterNorms(Registry& registry) {
  registry.Add(Norm({}));
  registry.Add(Norm({{}, /*centered=*/true}));
}

}  // namespace internal

Var rms_norm(Arg x, Arg gamma, RmsNormOptions options) {
  return Apply(internal::Norm({options}), {x, gamma});
}

Var layer_norm(Arg x, Arg gamma, Arg beta, LayerNormOptions options) {
  return Apply(internal::Norm({{options.eps}, /*centered=*/true}), {x, gamma, beta});
}

}  // namespace plait
