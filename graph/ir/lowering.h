// The interface through which operators emit their instructions.
#pragma once

#include <map>
#include <utility>
#include <vector>

#include "plait/comm/collectives/redistribute.h"
#include "plait/graph/ir/relay.h"
#include "plait/runtime/plan/memory_order.h"

namespace plait::internal {

class Piece;

// A node whose inputs are placed as its sharding rule asked. The operator fills in the pieces of
// the outputs.
struct Lowering {
  PlanBuilder& plan;
  const Mesh& mesh;
  std::vector<const Pieces*> inputs;
  std::vector<Pieces*> outputs;
  std::vector<bool> needed;  // An output that nothing reads may be left without pieces.
  bool spend_memory = true;  // If this is not set, an operator keeps nothing that it can recompute.
  bool in_place = false;     // The first input is state, and the first output must be its memory.
  // This is set in a reproducible run. It has the node's running sums, by their last position.
  std::map<int, Relay::Sums>* relays = nullptr;

  bool reproducible() const { return relays != nullptr; }
  // Returns a `Piece` for each mesh position that holds the first output.
  std::vector<Piece> pieces();
  // Follows the operator's lowering. A piece that only passed a sum on adds nothing to the output.
  void EndRelays();
};

// A node's work at one mesh position.
class Piece {
 public:
  Piece(Lowering& node, int position) : node_(&node), position_(position) {}

  PlanBuilder& plan() const { return node_->plan; }
  int position() const { return position_; }

  int input_count() const { return Count(node_->inputs); }
  const Operand& input(int index) const { return node_->inputs[index]->at[position_]; }
  // These return the shape of the whole input, and the part of it that this position holds.
  Shape whole_input(int index) const { return node_->inputs[index]->distribution.shape(); }
  Box input_box(int index) const;

  bool needed(int output) const { return node_->needed[output]; }
  Shape whole_output(int index) const { return node_->outputs[index]->distribution.shape(); }
  Box output_box(int index) const;

  // Gives an output a new buffer, which is dense in this order.
  Operand NewOutput(int index = 0, const MemoryOrder& order = MemoryOrder());
  // Returns a new output if something reads it. Otherwise it returns an empty operand, which
  // kernels skip.
  Operand NewOutputIfNeeded(int index) {
    return needed(index) ? NewOutput(index) : Temporary(DType::kF32, {0});
  }
  // Makes an output a view of an existing buffer.
  void SetOutput(Operand view, int index = 0) {
    node_->outputs[index]->at[position_] = std::move(view);
  }

  // Converts `values`, which may have a wider dtype, into an output.
  void ConvertToOutput(const Operand& values, int index = 0);

  // An operator whose rule is `running` adds up its terms with this. The positions must take their
  // turns in order.
  Relay relay() const;

  Operand Temporary(DType dtype, Shape shape) const {
    return plan().New(position_, dtype, std::move(shape));
  }

 private:
  Lowering* node_;
  int position_;
};

}  // namespace plait::internal
