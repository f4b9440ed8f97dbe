// The graphs that are nested in a model's nodes.
#pragma once

#include "plait/ops/onnx/model.h"

namespace plait::internal::onnx {

// Gives the values of subgraphs names that no others have, and moves their initializers and their
// `Constant` nodes to the main graph, so that each is stored once however often its graph runs.
void HoistConstants(Model& model);

// Visits the nodes of a graph and of all that are nested in it.
template <class Visit>
void ForEachNode(const ModelGraph& graph, const Visit& visit) {
  for (const ModelNode& node : graph.nodes) {
    visit(node);
    for (const ModelGraph& subgraph : node.subgraphs) ForEachNode(subgraph, visit);
  }
}

}  // namespace plait::internal::onnx
