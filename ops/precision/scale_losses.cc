#include <algorithm>
#include <map>
#include <numeric>
#include <ranges>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/params/scaling.h"
#include "plait/ops/cast/cast.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/precision/kernels.h"
#include "plait/ops/precision/precision.h"
#include "plait/ops/shape/shape.h"

namespace plait::internal {
namespace {

// The result is the loss itself, in its own pieces, and only its gradient is scaled.
class ScaleGradientOp final : public Cloneable<ScaleGradientOp> {
 public:
  OperatorInfo info() const override {
    return {.name = "scale_gradient", .inputs = "loss, scaling", .unread_inputs = {1, 2}};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[0]}; }
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return node.AsPlaced({node.in[0].distribution});
  }
  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    const Var scale = reshape(slice(node.inputs[1], {.stop = 1}), {});
    return Gradients{node.grads[0] * cast(scale, node.grads[0].dtype())};
  }
  void LowerPiece(Piece& piece) const override { piece.SetOutput(piece.input(0)); }
};

// The pieces of a partial gradient are f32, so they can be divided before they are added.
class UnscaleOp final : public Cloneable<UnscaleOp> {
 public:
  explicit UnscaleOp(DType dtype) : dtype_(dtype) {}

  OperatorInfo info() const override { return {"unscale", "gradient, scaling"}; }
  Attributes attributes() override { return {{"dtype", &dtype_}}; }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    return Types{{dtype_, in[0].shape}};
  }
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    const Distribution& gradient = node.in[0].distribution;
    Distribution scaling = Distribution::Replicated(node.in[1].shape);
    scaling.device = gradient.device;
    return ShardingChoice{{gradient, scaling}, {gradient}};
  }
  void LowerPiece(Piece& piece) const override {
    piece.plan().Launch(UnscaleKernel{}, {piece.plan().Dense(piece.input(0)), piece.input(1)},
                        {piece.NewOutput()});
  }

 private:
  DType dtype_;
};

// Returns, for each var, whether its gradient would pass through f16 on the way to some `wrt`.
std::vector<bool> BehindF16(const Program& program) {
  std::vector<bool> varies(program.vars.size());
  std::vector<bool> behind(program.vars.size());
  const auto mark = [&](VarId var, bool through_f16) {
    varies[var] = IsFloat(program.vars[var].dtype);
    behind[var] = behind[var] || through_f16 || program.vars[var].dtype == DType::kF16;
  };
  for (const Node& node : program.nodes) {
    if (const Grad* grad = AsGrad(node)) {
      for (const VarId var : grad->wrt(node)) mark(var, false);
    }
  }
  for (const Node& node : program.nodes) {
    const OperatorInfo info = node.op->info();
    for (int i = 0; const VarId input : node.inputs) {
      if (!info.PassesGradientTo(i++) || !varies[input]) continue;
      for (const VarId output : node.outputs) mark(output, behind[input]);
    }
  }
  return behind;
}

// Returns, for each node, whether it is a `grad` to scale. Seeds are their caller's to scale, and a
// gradient that is differentiated again would have its own gradient divided by the scale.
std::vector<bool> GradsToScale(const Program& program) {
  const std::vector<bool> behind_f16 = BehindF16(program);
  const std::vector<bool> live = program.LiveVars();
  std::vector<bool> differentiated(program.vars.size());
  std::vector<bool> chosen(program.nodes.size());
  for (int index = Count(program.nodes) - 1; index >= 0; --index) {
    const Node& node = program.nodes[index];
    const auto has_output = [&](const std::vector<bool>& marked) {
      return std::ranges::any_of(node.outputs, [&](VarId var) { return marked[var]; });
    };
    const bool inner = has_output(differentiated);
    for (const VarId input : node.inputs) differentiated[input] = differentiated[input] || inner;
    const Grad* grad = AsGrad(node);
    if (grad == nullptr || !has_output(live)) continue;
    for (const VarId var : grad->of(node)) differentiated[var] = true;
    chosen[index] = !inner && grad->seeds(node).empty() && behind_f16[node.inputs[0]];
  }
  return chosen;
}

class LossScaler {
 public:
  explicit LossScaler(Program& program) : program_(program), replacement_(program.vars.size()) {
    std::iota(replacement_.begin(), replacement_.end(), 0);
    const VarId input =
        program.Declare(program.inputs, {std::string(Scaling::kInput), DType::kF32, {2}});
    program.vars[input].shape = {2};
    scaling_ = Var(&program, input);
  }

  absl::Status Run(const std::vector<bool>& chosen) {
    for (int index = 0; Node& node : std::exchange(program_.nodes, {})) {
      for (VarId& input : node.inputs) input = replacement_[input];
      // An optimiser's gradients have become f32.
      ABSL_RETURN_IF_ERROR(InferTypes(program_, node));
      if (chosen[index++]) {
        AddScaled(std::move(node));
      } else {
        program_.nodes.push_back(std::move(node));
      }
    }
    program_.Redirect(replacement_);
    return program_.status;
  }

 private:
  void AddScaled(Node node) {
    const size_t first_new = program_.nodes.size();
    const auto purpose = std::make_shared<const std::string>(program_.Label(node));
    // The nodes that share a loss must go on sharing it, and with it their reverse pass.
    Var& scaled = scaled_losses_[node.inputs[0]];
    if (!scaled) {
      const Var loss(&program_, node.inputs[0]);
      scaled = Apply(ScaleGradientOp(), {loss, scaling_}).Named(program_.NameOf(loss.id()));
    }
    node.inputs[0] = scaled.id();
    program_.nodes.push_back(node);
    for (const VarId output : node.outputs) {
      const Var gradient(&program_, output);
      // An optimiser takes an f32 gradient, which keeps the small values that scaling has saved.
      const bool widens = AsGrad(node)->stay_partial() && gradient.dtype() == DType::kF16;
      const UnscaleOp unscale(widens ? DType::kF32 : gradient.dtype());
      replacement_[output] = Apply(unscale, {gradient, scaling_}).Named(gradient.name()).id();
    }
    for (Node& added : std::span(program_.nodes).subspan(first_new)) added.purpose = purpose;
  }

  Program& program_;
  Var scaling_;
  std::vector<VarId> replacement_;
  std::map<VarId, Var> scaled_losses_;
};

}  // namespace

absl::StatusOr<Program> ScaleLosses(Program program) {
  if (std::ranges::count(program.vars, DType::kF16, &VarNode::dtype) == 0) return program;
  const std::vector<bool> chosen = GradsToScale(program);
  if (std::ranges::count(chosen, true) > 0) ABSL_RETURN_IF_ERROR(LossScaler(program).Run(chosen));
  return program;
}

}  // namespace plait::internal
