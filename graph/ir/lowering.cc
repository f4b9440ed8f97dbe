#include "plait/graph/ir/lowering.h"

namespace plait::internal {
namespace {

// Returns the distribution of an output whose pieces are the terms of a sum, or null.
const Distribution* TermsOf(const Lowering& node) {
  for (const Pieces* output : node.outputs) {
    if (output->distribution.is_term()) return &output->distribution;
  }
  return nullptr;
}

bool Finishes(const Mesh& mesh, const Distribution& terms, int position) {
  const std::optional<MicroBatch>& turn = terms.micro_batch;
  return mesh.RankIn(terms.partial, position) == mesh.SizeOf(terms.partial) - 1 &&
         (!turn || turn->axis || turn->index == turn->count - 1);
}

}  // namespace

std::vector<Piece> Lowering::pieces() {
  std::vector<Piece> all;
  for (int position = 0; position < mesh.size(); ++position) {
    if (outputs[0]->distribution.Includes(position)) all.emplace_back(*this, position);
  }
  return all;
}

void Lowering::EndRelays() {
  if (!reproducible() || relays->empty()) return;
  for (Pieces* output : outputs) {
    const Distribution& placed = output->distribution;
    for (int position = 0; placed.is_term() && position < mesh.size(); ++position) {
      if (!placed.Includes(position) || Finishes(mesh, placed, position)) continue;
      output->at[position] = plan.Nothing(position, placed.BoxAt(mesh, position).shape);
    }
  }
  std::erase_if(*relays,
                [&](const auto& entry) { return Finishes(mesh, *TermsOf(*this), entry.first); });
}

Relay Piece::relay() const {
  const Distribution* terms = node_->reproducible() ? TermsOf(*node_) : nullptr;
  if (terms == nullptr) return {};
  const Mesh& mesh = node_->mesh;
  const int positions = mesh.SizeOf(terms->partial);
  const int finisher = mesh.Peer(terms->partial, position_, positions - 1);
  Relay::Sums& sums = (*node_->relays)[finisher];
  if (sums == nullptr) sums = std::make_shared<Relay::Sums::element_type>();
  return {sums, positions, finisher, Finishes(mesh, *terms, position_)};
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
  if (values.dtype() == output.distribution.StorageOf(output.dtype)) {
    return SetOutput(values, index);
  }
  const MemoryOrder order(std::span(&values, 1));
  plan().Copy(order.Sorted(values), order.Sorted(NewOutput(index, order)));
}

}  // namespace plait::internal
