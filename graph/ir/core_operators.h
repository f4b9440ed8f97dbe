// The operators that the passes themselves create or remove.
#pragma once

#include <span>

#include "plait/graph/ir/operator.h"

namespace plait::internal {

// A `grad` node stands for gradients until `ExpandGradients` builds them. Its inputs are `of`, then
// `wrt`, then `seed`.
class Grad final : public Cloneable<Grad> {
 public:
  // If the caller will redistribute the gradients, `stay_partial` lets them move only once.
  Grad(int of_count, int wrt_count, bool stay_partial = false)
      : of_count_(of_count), wrt_count_(wrt_count), stay_partial_(stay_partial) {}

  bool stay_partial() const { return stay_partial_; }

  std::span<const VarId> of(const Node& node) const {
    return std::span(node.inputs).first(of_count_);
  }
  std::span<const VarId> wrt(const Node& node) const {
    return std::span(node.inputs).subspan(of_count_, wrt_count_);
  }
  std::span<const VarId> seeds(const Node& node) const {
    return std::span(node.inputs).subspan(of_count_ + wrt_count_);
  }

  OperatorInfo info() const override;
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override;

 private:
  int of_count_;
  int wrt_count_;
  bool stay_partial_;
};

inline const Grad* AsGrad(const Node& node) { return dynamic_cast<const Grad*>(node.op.get()); }

// The gradient of the var `like` is the sum of the terms from its readers, and is placed as that
// var is. Terms with the same distribution are added locally before any data moves.
class GradientSum final : public Cloneable<GradientSum> {
 public:
  enum class Role : uint8_t {
    kInner,   // The sum may stay partial, since later rules may shrink it or add to it.
    kResult,  // The user asked for this gradient. It is zero if it has no terms.
    kOnes,    // This is the seed of a scalar, and has no terms.
  };

  explicit GradientSum(Role role) : role_(role) {}

  Role role() const { return role_; }

  OperatorInfo info() const override {
    return {.name = "gradient_sum", .inputs = "like, terms?...", .unread_inputs = {0, 1}};
  }
  Attributes attributes() override;
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[0]}; }
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override;
  absl::StatusOr<Gradients> Gradient(const Backward& node) const override;
  void Lower(Lowering& node) const override;

 private:
  Role role_;
};

inline const GradientSum* AsGradientSum(const Node& node) {
  return dynamic_cast<const GradientSum*>(node.op.get());
}

// Returns `Program::CountReads` of the results and of the scalars that are differentiated, which a
// run may check even if nothing reads them.
std::vector<int> CountReadsWithLosses(const Program& program);

// `Partition` adds this operator where a node needs a var in another distribution.
class Reshard final : public Cloneable<Reshard> {
 public:
  OperatorInfo info() const override {
    return {.name = "reshard", .inputs = "x", .kind = Kind::kIdentity};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[0]}; }
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return node.AsPlaced({node.out[0].distribution});
  }
  void Lower(Lowering& node) const override;
};

inline bool IsReshard(const Node& node) {
  return dynamic_cast<const Reshard*>(node.op.get()) != nullptr;
}

}  // namespace plait::internal
