#include "plait/graph/passes/passes.h"

#include <utility>

#include "plait/graph/ir/registry.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::StatusOr<Program> Prepare(Program program, const DimSizes& sizes, const Mesh& mesh,
                                Optimisations optimisations) {
  ABSL_ASSIGN_OR_RETURN(program, ExpandOptimisers(std::move(program)));
  ABSL_ASSIGN_OR_RETURN(program, Specialise(std::move(program), sizes));
  ABSL_ASSIGN_OR_RETURN(program,
                        (optimisations.fuse ? FusePatterns : Decompose)(std::move(program)));
  ABSL_ASSIGN_OR_RETURN(program,
                        GetBuiltins().mix_precision(std::move(program), optimisations.precision));
  ABSL_ASSIGN_OR_RETURN(program, ExpandGradients(std::move(program)));
  ABSL_ASSIGN_OR_RETURN(program, Partition(Recompute(Simplify(std::move(program))), mesh));
  ABSL_ASSIGN_OR_RETURN(program, CutIntoMicroBatches(ScatterEarly(std::move(program)), mesh));
  return GatherAhead(std::move(program));
}

}  // namespace plait::internal
