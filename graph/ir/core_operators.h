// The operators that the passes themselves deal in.
#pragma once

#include <span>

#include "plait/graph/ir/operator.h"

namespace plait::internal {

// Stands for gradients until `ExpandGradients` builds them. Its inputs are `of`, `wrt`, `seed`.
class Grad final : public Cloneable<Grad> {
 public:
  // Gradients that are to be moved anyway `stay_partial`, so that they move only once.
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
  int OutputCount(int /*inputs*/) const override { return wrt_count_; }
  absl::StatusOr<Types> Infer(const VarNodes& in) const override;
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override;

 private:
  int of_count_;
  int wrt_count_;
  bool stay_partial_;
};

// The gradient of the var `like`: the sum of the terms that its readers gave, lying as it does.
// Terms that lie alike are added where they are, before anything moves.
class GradientSum final : public Cloneable<GradientSum> {
 public:
  enum class Role : uint8_t {
    kInner,   // May stay partial, in case the rules that follow shrink it or add to it.
    kResult,  // What the user asked for. With no terms, zeros.
    kOnes,    // The seed of a scalar. It has no terms.
  };

  explicit GradientSum(Role role) : role_(role) {}

  OperatorInfo info() const override { return {"gradient_sum", "like, terms?..."}; }
  Attributes attributes() override;
  Use UseOf(int input) const override { return input == 0 ? Use::kLike : Use::kValue; }
  absl::StatusOr<Types> Infer(const VarNodes& in) const override { return Types{in[0]}; }
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override;
  absl::StatusOr<Gradients> Gradient(const Backward& node) const override;
  void Lower(Lowering& node) const override;

 private:
  Role role_;
};

// The same value, lying as `Partition` found that some node needs it.
class Reshard final : public Cloneable<Reshard> {
 public:
  OperatorInfo info() const override { return {"reshard", "x"}; }
  absl::StatusOr<Types> Infer(const VarNodes& in) const override { return Types{in[0]}; }
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return node.AsPlaced({node.out[0].distribution});
  }
  void Lower(Lowering& node) const override;
};

}  // namespace plait::internal
