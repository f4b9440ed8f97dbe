#include "plait/ops/attention/attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "plait/graph/ir/registry.h"
#include "plait/ops/attention/operators.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/matmul/matmul.h"
#include "plait/ops/shape/shape.h"
#include "plait/ops/source/source.h"

namespace plait {
namespace internal {
namespace {

// The operator and its gradients share these rules.
class AttentionRules : public Operator, protected AttentionInput, protected AttentionAxis {
 public:
  Attributes attributes() override {
    Attributes all = {{"scale", &options.scale}, {"causal", Choice(&options.causal, kCausalNames)}};
    if (options.empty_is_nan) all.push_back({"empty_is_nan", &options.empty_is_nan});
    if (options.clears_nan) all.push_back({"clears_nan", &options.clears_nan});
    return all;
  }

  double MultiplyAdds(std::span<const Shape> in, const Shape& /*out*/) const override {
    const Shape& q = in[kQueries];
    return StepsFor({q[kBatch], q[kHeads], q[kSequence]}, in[kKeys][kSequence]) *
           static_cast<double>(q[kLast] + in[kValues][kLast] + kStepsPerExponential);
  }

  AttentionForm options;

 protected:
  // Returns a rule with no outputs. The batch and the heads are their own labels, and the two
  // sequences have the labels `query` and `key`.
  AxisRule RuleFor(const ShardingContext& node, int query, int key) const {
    const Shape& q = node.in[kQueries].shape;
    const Shape& k = node.in[kKeys].shape;
    // A single key head serves any share of the heads.
    const bool shared = k[kHeads] != q[kHeads] && (k[kHeads] == 1 || q[kHeads] == 0);
    AxisRule rule{std::vector(node.in.size(), Labels{kBatch, kHeads, query, kWhole})};
    rule.inputs[kKeys] = rule.inputs[kValues] = {kBatch, shared ? kWhole : kHeads, key, kWhole};
    if (HasMask(node.in.size())) {
      const Shape& mask = node.in[node.in.size() - 1].shape;
      const Labels scores = {kBatch, kHeads, query, key};
      Labels& labels = rule.inputs.back() = {scores.end() - Count(mask), scores.end()};
      for (int axis = 0; axis < Count(mask); ++axis) {
        if (mask[axis] == 1) labels[axis] = kWhole;
      }
    }
    if (options.causal != Causal::kNone) rule.coupled = {kSequence};
    return rule;
  }

  // Every query needs every key. One side therefore stays as it is split, and the rule asks for all
  // of the other. If that side is split too, it goes round a ring instead of being gathered. Causal
  // keys always do, since the ring balances their work. Output i is placed like input `likes[i]`.
  absl::StatusOr<ShardingChoice> PlaceOnRing(const ShardingContext& node,
                                             const std::vector<int>& likes) const {
    const auto held = [&](int input) { return node.in[input].distribution.splits[kSequence]; };
    const bool few = HasFewQueries(options, node.in[kQueries].shape, node.in[kKeys].shape);
    const bool keys_stay = few && held(kKeys).over != 0 && !node.reproducible;
    AxisRule rule = keys_stay ? RuleFor(node, kWhole, kSequence) : RuleFor(node, kSequence, kWhole);
    for (const int like : likes) rule.outputs.push_back(rule.inputs[like]);
    ABSL_ASSIGN_OR_RETURN(ShardingChoice placed, node.Follow(rule));

    const MeshAxes ring = placed.inputs[keys_stay ? kKeys : kQueries].splits[kSequence].over;
    const bool balances = options.causal != Causal::kNone && !few;
    // Each position of a ring meets the chunks in another order.
    if (node.reproducible) return placed;
    if (ring == 0 || (held(kKeys).over == 0 && !balances)) return placed;
    Split chunks = held(keys_stay ? kQueries : kKeys);
    if (chunks.over != ring) chunks = Split::Even(node.mesh, ring, chunks.length());
    const auto place = [&](const Labels& labels, Distribution& distribution) {
      if (labels[kSequence] != kWhole) return;
      distribution.splits[kSequence] = chunks;
      distribution.partial &= ~ring;  // A chunk's results come home already summed.
    };
    const int unmasked = node.in.size() - (HasMask(node.in.size()) ? 1 : 0);
    for (int i = 0; i < unmasked; ++i) place(rule.inputs[i], placed.inputs[i]);
    for (int i = 0; i < Count(likes); ++i) place(rule.outputs[i], placed.outputs[i]);
    return placed;
  }
};

class AttentionGrad final : public Cloneable<AttentionGrad, AttentionRules> {
 public:
  OperatorInfo info() const override {
    return {.name = "attention_grad", .inputs = "q, k, v, y, folds, dy, mask?", .outputs = 3};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    return Types{in[kQueries], in[kKeys], in[kValues]};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return PlaceOnRing(node, {kQueries, kKeys, kValues});
  }

  void Lower(Lowering& node) const override { EmitAttentionGrad(options, node); }
};

// Given the folds, each score's gradient is independent of the others, so this needs no ring.
class AttentionBiasGrad final : public Cloneable<AttentionBiasGrad, AttentionRules> {
 public:
  OperatorInfo info() const override {
    return {"attention_bias_grad", "q, k, v, y, folds, dy, bias"};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    return Types{in[in.size() - 1]};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    AxisRule rule = RuleFor(node, kSequence, kLast);
    rule.outputs = {rule.inputs.back()};
    return node.Follow(rule);
  }

  void LowerPiece(Piece& piece) const override { EmitAttentionBiasGrad(options, piece); }
};

// The operator saves the log-sum-exp of each row for its gradient.
class Attention final : public Cloneable<Attention, AttentionRules> {
 public:
  OperatorInfo info() const override {
    return {.name = "attention",
            .inputs = "q, k, v, mask?",
            .summary = "softmax(scale * q k^T) v. A bool or u8 mask hides; a float one is added.",
            .kind = Kind::kAttention,
            .saved_outputs = 1,
            .half_inputs = 3};
  }

  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_RETURN_IF_ERROR(CheckOperands(in));
    DimExprs shape = in[kQueries].shape;
    const auto ending_in = [&](const DimExpr& size) {
      shape[kLast] = size;
      return shape;
    };
    const DimExprs scores = ending_in(in[kKeys].shape[kSequence]);
    ABSL_RETURN_IF_ERROR(CheckCausal(in, options.causal, scores));
    if (HasMask(in.size())) {
      const SymbolicType& mask = in[in.size() - 1];
      if (mask.dtype != DType::kBool && mask.dtype != DType::kU8 && !IsFloat(mask.dtype)) {
        return BadInput("the mask is ", mask.dtype, " but must be bool, u8 or a float type");
      }
      ABSL_RETURN_IF_ERROR(CheckMaskShape(in, mask.shape, "the scores'", scores));
    }
    return Types{{in[kQueries].dtype, ending_in(in[kValues].shape[kLast])},
                 {DType::kF32, ending_in(2)}};
  }

  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return PlaceOnRing(node, {kQueries, kQueries});
  }

  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    std::vector<Var> inputs = node.inputs;
    inputs.insert(inputs.begin() + kResult, {node.outputs[0], node.outputs[1], node.grads[0]});
    Gradients gradients = AddNode(With<AttentionGrad>(options).Clone(), inputs, {});
    if (HasMask(Count(inputs)) && IsFloat(inputs.back().dtype())) {
      gradients.push_back(AddNode(With<AttentionBiasGrad>(options).Clone(), inputs, {})[0]);
    }
    return gradients;
  }

  Var Decompose(const std::vector<Var>& in) const override {
    const auto [dtype, q] = TypeOf(in[kQueries]);
    const auto for_each_head = [&](Var x) {
      const Shape own = TypeOf(x).shape;
      const int64_t share = q[kHeads] / std::max<int64_t>(own[kHeads], 1);
      x = reshape(cast(x, DType::kF32), {own[kBatch], own[kHeads], 1, own[kSequence], own[kLast]});
      return reshape(expand(x, {share, 1, 1}), {q[kBatch], q[kHeads], own[kSequence], own[kLast]});
    };
    const Var dots =
        matmul(cast(in[kQueries], DType::kF32), for_each_head(in[kKeys]), {.transpose_b = true});
    std::vector<Var> scores = {dots * ScalarLike(dots, ScaleOf(options, q[kLast]))};
    if (HasMask(Count(in)) && IsFloat(in.back().dtype())) {
      scores[0] = scores[0] + cast(in.back(), DType::kF32);
    } else if (HasMask(Count(in))) {
      scores.push_back(in.back());
    }
    const Var weights = DecomposeSoftmax(scores, {.causal = options.causal});
    return cast(matmul(weights, for_each_head(in[kValues])), dtype);
  }

  void Lower(Lowering& node) const override { EmitAttention(options, node); }

 private:
  static absl::Status CheckOperands(const ShapeContext& in) {
    const DimExprs& q = in[kQueries].shape;
    const DimExprs& k = in[kKeys].shape;
    const DimExprs& v = in[kValues].shape;
    ABSL_RETURN_IF_ERROR(RequireFloat("q", in[kQueries]));
    ABSL_RETURN_IF_ERROR(RequireSameType(in, kQueries, kKeys));
    ABSL_RETURN_IF_ERROR(RequireSameType(in, kQueries, kValues));
    const auto refuse = [&](std::string_view why) {
      return BadInput(why, ": q is ", ToString(q), ", k is ", ToString(k), " and v is ",
                      ToString(v));
    };
    if (q.size() != kRank || k.size() != kRank || v.size() != kRank) {
      return refuse("each input must have the axes [batch, heads, sequence, features]");
    }
    if (!in.MayEqual(q[kBatch], k[kBatch])) return refuse("q and k must have one batch size");
    if (!in.MayEqual(q[kLast], k[kLast])) return refuse("q and k must have as many features");
    if (!in.MayEqual(std::span(k).first(kLast), std::span(v).first(kLast))) {
      return refuse("k and v must agree on all axes but the last");
    }
    if (q[kHeads] != k[kHeads] &&
        !in.MayEqual(q[kHeads] / Larger(k[kHeads], 1) * k[kHeads], q[kHeads])) {
      return refuse("the number of key heads must divide the number of heads");
    }
    return absl::OkStatus();
  }
};

}  // namespace

double ScaleOf(const AttentionOptions& options, int64_t features) {
  return options.scale.value_or(1 / std::sqrt(std::max(static_cast<double>(features), 1.0)));
}

bool HasFewQueries(const AttentionOptions& options, const Shape& q, const Shape& k) {
  const auto rows = [](const Shape& x) {
    return x[AttentionAxis::kHeads] * x[AttentionAxis::kSequence];
  };
  return options.causal != Causal::kTopLeft && rows(q) <= rows(k) / 4;
}

AttentionForm FormOfAttention(const Operator& op) {
  return dynamic_cast<const AttentionRules&>(op).options;
}

Var ApplyAttention(const AttentionForm& form, Var q, Var k, Var v, Var mask) {
  const auto op = With<Attention>(form);
  return mask ? Apply(op, {q, k, v, mask}) : Apply(op, {q, k, v});
}

void RegisterAttention(Builtins& builtins) {
  builtins.operators.Add(Attention());
  builtins.patterns.push_back(FuseAttention);
  builtins.patterns.push_back(UnrepeatInputs);
}

}  // namespace internal

Var attention(Arg q, Arg k, Arg v, AttentionOptions options) {
  return Apply(internal::With<internal::Attention>({options}), {q, k, v});
}

Var attention(Arg q, Arg k, Arg v, Arg mask, AttentionOptions options) {
  return Apply(internal::With<internal::Attention>({options}), {q, k, v, mask});
}

}  // namespace plait
