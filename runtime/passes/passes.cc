#include "plait/runtime/passes/passes.h"

#include <utility>

#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::StatusOr<Plan> FinishPlan(PlanBuilder builder, bool join_kernels) {
  ABSL_ASSIGN_OR_RETURN(Plan plan, std::move(builder).Build());
  if (join_kernels) plan = JoinChains(JoinLaunches(std::move(plan)));
  for (Instruction& launch : plan.instructions) {
    if (launch.kind != Instruction::Kind::kLaunch) continue;
    const Signature signature = plan.SignatureOf(launch);
    if (!plan.topology.OnGpu(launch.comp_node)) {
      plan.AddScratch(launch, launch.kernel.ScratchBytes(signature));
    } else if constexpr (kBuiltWithCuda) {
      plan.AddScratch(launch, cuda::ScratchBytes(launch.kernel, signature));
    }
  }
  plan = Synchronise(Allocate(std::move(plan)));
  ABSL_RETURN_IF_ERROR(PlanBuilder::CheckCount(Count(plan.instructions)));
  ABSL_RETURN_IF_ERROR(Verify(plan));
  return plan;
}

}  // namespace plait::internal
