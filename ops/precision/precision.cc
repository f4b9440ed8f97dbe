#include "plait/ops/precision/precision.h"

#include <utility>

#include "plait/graph/ir/program.h"
#include "plait/graph/ir/registry.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

void RegisterPrecision(Builtins& builtins) {
  builtins.mix_precision = [](Program program,
                              std::optional<DType> half) -> absl::StatusOr<Program> {
    if (half) {
      ABSL_ASSIGN_OR_RETURN(program, Autocast(std::move(program), *half));
    }
    return ScaleLosses(std::move(program));
  };
}

}  // namespace plait::internal
