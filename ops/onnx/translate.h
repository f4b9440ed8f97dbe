// Applying the rules to a model's nodes. An obstacle is noted in the scope, and the work goes on.
#pragma once

#include <optional>

#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {

void Translate(Scope& scope, const ModelNode& node);

// Translates a subgraph of the node with these inputs. It has no result if it met an obstacle.
std::optional<Values> TranslateSubgraph(const NodeContext& n, const ModelGraph& graph,
                                        const Values& inputs);

}  // namespace plait::internal::onnx
