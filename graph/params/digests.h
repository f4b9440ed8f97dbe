// Checks that processes have loaded the same params, though each reads only its own pieces. Each
// also reads those of the next rank, in a ring. So every piece in use is compared with another
// process's file, and no process reads more than twice its share.
#pragma once

#include <string>

#include "plait/comm/process/coordinator.h"
#include "plait/graph/ir/program.h"
#include "plait/runtime/plan/topology.h"

namespace plait::internal {

class ParamDigests {
 public:
  // Adds the next param, in the order of their declarations.
  absl::Status Add(const Tensor& whole, DType dtype, const Distribution& sharding, const Mesh& mesh,
                   const Topology& topology);

  // Gives every process the same error if any two differ.
  absl::Status Compare(Coordinator& coordinator, const std::vector<Declaration>& params) const;

 private:
  // These have a digest for each param, of this rank's pieces and of the next rank's.
  std::string own_;
  std::string next_;
};

}  // namespace plait::internal
