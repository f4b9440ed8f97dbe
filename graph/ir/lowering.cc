#include "plait/graph/ir/lowering.h"

namespace plait::internal {

std::vector<Piece> Lowering::pieces() {
  std::vector<Piece> all;
  for (int position = 0; position < mesh.size(); ++position) {
    if (outputs[0]->distribution.Includes(position)) all.emplace_back(*this, position);
  }
  return all;
}

Box Piece::input_box(int index) const {
  return node_->inputs[index]->distribution.BoxAt(node_->mesh, position_);
}

Box Piece::output_box(int index) const {
  return node_->outputs[index]->distribution.BoxAt(node_->mesh, position_);
}

Operand Piece::NewOutput(int index, const MemoryOrder& order) {
  Pieces& output = *node_->outputs[index];
  return output.at[position_] =
             order.New(plan(), position_, output.distribution.StorageOf(output.dtype),
                       output_box(index).shape);
}

void Piece::ConvertToOutput(const Operand& values, int index) {
  const Pieces& output = *node_->outputs[index];
  if (values.dtype() == output.distribution.StorageOf(output.dtype))
    return SetOutput(values, index);
  const MemoryOrder order(std::span(&values, 1));
  plan().Copy(order.Sorted(values), order.Sorted(NewOutput(index, order)));
}

}  // namespace plait::internal
