// What the epilogues of all matrix products share.
#pragma once

#include <optional>

#include "plait/runtime/passes/join_launches.h"

namespace plait::internal {

// If the consumer only adds a term to the producer's float result, and writes a dense sum at the
// start of a buffer, this returns the term in the shape of that result.
std::optional<Operand> TermAddedToProduct(const KernelPair& pair);

}  // namespace plait::internal
