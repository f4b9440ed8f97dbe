// What cross_entropy shares with the form that computes its own logits.
#pragma once

#include <vector>

#include "plait/graph/ir/operator.h"
#include "plait/ops/cross_entropy/cross_entropy.h"

namespace plait::internal {

// An operator's first input has the axes of the labels and one more, and its second is the labels.
// The derived class folds the logits that each position has, and this class does the rest.
class ClassLoss : public Operator {
 public:
  Attributes attributes() override {
    return {{"reduction", Choice(&options.reduction, kLossReductions)}};
  }
  void Lower(Lowering& node) const final;

  CrossEntropyOptions options;

 protected:
  enum Output : uint8_t { kLoss, kFolds, kDivisor };

  Types ResultTypes(const DimExprs& rows) const;
  // `inputs` must label the axes of the rows from 0 up.
  absl::StatusOr<ShardingChoice> PlaceRows(const ShardingContext& node,
                                           std::vector<Labels> inputs) const;
  // Returns the gradient of each row's loss, or one that all rows share.
  Var RowWeights(const Backward& node) const;

  // Returns the mesh axes over which the classes are split.
  virtual MeshAxes ClassAxes(const Lowering& node) const = 0;
  // Writes a RowFold for each row, over the classes of this position.
  virtual void FoldPiece(const Piece& piece, const Operand& folds) const = 0;

 private:
  bool averages() const { return options.reduction == LossReduction::kMean; }
  Pieces GatherFolds(Lowering& node) const;
};

// Returns the labels of a tensor that has a whole vector for each row.
Labels RowVectors(int row_axes);

// These return dense operands with an element for each row, as the kernels take them.
Operand LabelsAt(const Piece& piece);
Operand RowWeightsAt(const Piece& piece, int input);

}  // namespace plait::internal
