#include <algorithm>
#include <array>
#include <numeric>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/ops/cast/cast.h"
#include "plait/ops/dropout/dropout.h"
#include "plait/ops/elementwise/patterns.h"
#include "plait/ops/precision/precision.h"

namespace plait::internal {
namespace {

// Returns whether the operator loses nothing by working on inputs that are already half.
bool KeepsHalf(const Operator& op) {
  if (const std::optional<Function> function = FunctionOf(op)) {
    using enum Function;
    constexpr std::array kSafe = {kRelu, kSilu, kGelu, kGeluTanh, kMul};
    return std::ranges::count(kSafe, *function) > 0;
  }
  using enum Kind;
  constexpr std::array kMoves = {kCast, kReshape, kBroadcast, kTranspose, kSlice, kConcat};
  return std::ranges::count(kMoves, op.info().kind) > 0 || IsDropout(op);
}

// A var is "lowered" if it was f32 and is now half. Each reader gets a cast of its own, so that the
// terms of a gradient are added in f32. `Simplify` then merges the casts of the forward pass.
class Autocaster {
 public:
  Autocaster(Program& program, DType half)
      : program_(program),
        half_(half),
        lowered_(program.vars.size()),
        differentiated_(program.vars.size()),
        replacement_(program.vars.size()) {
    std::iota(replacement_.begin(), replacement_.end(), 0);
  }

  absl::Status Run() {
    for (const Node& node : program_.nodes) {
      if (const Grad* grad = AsGrad(node)) {
        for (const VarId var : grad->wrt(node)) differentiated_[var] = true;
      }
    }
    for (Node& node : std::exchange(program_.nodes, {})) ABSL_RETURN_IF_ERROR(Add(std::move(node)));
    program_.Redirect(replacement_);
    for (auto& [name, var] : program_.outputs) var = Restored(var, name + " (output)");
    for (auto& [param, var] : program_.updates) {
      var = Restored(var, program_.params.declared[param].name + " (update)");
    }
    return program_.status;
  }

 private:
  bool IsLowered(VarId var) const { return var < Count(lowered_) && lowered_[var]; }
  bool IsF32(VarId var) const { return program_.vars[var].dtype == DType::kF32; }

  // Only a param is taken for a bias, since a mask's -3.4e38 would round to infinity.
  bool IsBias(VarId var) const {
    const int param = program_.ParamOf(var);
    return IsF32(var) && param != kNone && !program_.params.declared[param].buffer &&
           program_.vars[var].rank() == 1;
  }

  // An outer product has no sum to speed up. Models compute their rotary angles with one, and a
  // half type cannot hold a position.
  bool IsOuterProduct(const Node& node) const {
    return node.op->info().kind == Kind::kMatMul &&
           program_.vars[node.inputs[0]]
                   .shape.end()[AttributeOf<bool>(*node.op, "transpose_a") ? -2 : -1] == 1;
  }

  // Returns how many of the node's first inputs it should read as halves.
  int HalfInputs(const Node& node) const {
    const OperatorInfo info = node.op->info();
    const std::vector<VarId>& in = node.inputs;
    if (IsOuterProduct(node)) return 0;
    if (info.half_inputs > 0) return IsLowered(in[0]) || IsF32(in[0]) ? info.half_inputs : 0;
    if (info.kind == Kind::kAdd) {
      return (IsLowered(in[0]) && IsBias(in[1])) || (IsBias(in[0]) && IsLowered(in[1])) ? 2 : 0;
    }
    const bool has_f32 = std::ranges::any_of(in, [&](VarId var) { return IsF32(var); });
    return !has_f32 && KeepsHalf(*node.op) ? Count(in) : 0;
  }

  VarId Cast(VarId var, DType dtype, const std::string& reader) {
    const Var result = cast(Var(&program_, var), dtype);
    program_.nodes.back().purpose = std::make_shared<const std::string>(reader);
    return result.id();
  }

  VarId Restored(VarId var, const std::string& reader) {
    return IsLowered(var) ? Cast(var, DType::kF32, reader) : var;
  }

  absl::Status Add(Node node) {
    for (VarId& input : node.inputs) input = replacement_[input];
    const std::string label = program_.Label(node);
    const int half_inputs = HalfInputs(node);
    for (int i = 0; VarId& input : node.inputs) {
      if (i++ >= half_inputs) {
        input = Restored(input, label);
      } else if (IsF32(input)) {
        input = Cast(input, half_, label);
      }
    }
    const VarId result = node.outputs[0];
    const bool was_f32 = IsF32(result);
    ABSL_RETURN_IF_ERROR(Annotate(label, InferTypes(program_, node)));
    lowered_[result] = was_f32 && !IsF32(result);
    program_.nodes.push_back(std::move(node));
    if (differentiated_[result]) replacement_[result] = Restored(result, label);
    return absl::OkStatus();
  }

  Program& program_;
  DType half_;
  std::vector<bool> lowered_;
  std::vector<bool> differentiated_;
  std::vector<VarId> replacement_;
};

}  // namespace

absl::StatusOr<Program> Autocast(Program program, DType half) {
  ABSL_RETURN_IF_ERROR(Autocaster(program, half).Run());
  return program;
}

}  // namespace plait::internal
