// What the rules support, as far as a node shows that without its inputs.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {

// It is null if the operator is not supported.
const Rule* RuleFor(std::string_view op);

// Returns a sentence for each attribute, input and output that the rule does not support.
std::vector<std::string> UnsupportedParts(const ModelNode& node, const Rule& rule);

// If the operator needs the elements of this input while it imports, this returns its name.
std::optional<std::string_view> DecidingInput(std::string_view op, int input);

// Returns whether the result depends on more than the type and the shape of an input.
inline bool ReadsElements(std::string_view op, int input) {
  return op != "Shape" && op != "Size" && op != "SequenceLength" &&
         (op != "CastLike" || input == 0);
}

// Returns whether each element of the result is an element of some input.
bool OnlyMoves(std::string_view op);

}  // namespace plait::internal::onnx
