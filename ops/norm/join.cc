// On a GPU, a norm absorbs the additions that produce its input, such as those of a residual and a
// bias.
#include "plait/ops/elementwise/kernels.h"
#include "plait/ops/norm/kernels.h"
#include "plait/runtime/passes/join_launches.h"

namespace plait::internal {

bool NormKernel::Join(const KernelPair& pair, Instruction& joined) const {
  const auto& [sum, norm, needed, on_gpu] = pair;
  if (!on_gpu || norm.kernel.As<NormKernel>() != this || addends > 0) return false;
  const Operand& x = norm.inputs[0];
  const std::vector<int> terms = AddendsOf(sum);
  const auto made = [&](const Operand& input) { return pair.OutputUnder(input) != kNone; };
  if (terms.empty() || Count(terms) > 1 + kMaxAddends || !InSameOrder(sum.outputs[0], x) ||
      std::ranges::count_if(norm.inputs, made) > 1) {
    return false;
  }
  joined.inputs = norm.inputs;
  for (int i = 0; i < Count(terms); ++i) {
    const Operand& term = sum.inputs[terms[i]];
    const std::optional<Layout> rows = term.layout.Reshape(x.shape());
    if (!rows || !rows->IsDense(rows->rank() - 1)) return false;
    (i == 0 ? joined.inputs[0] : joined.inputs.emplace_back()) = term.With(*rows);
  }
  joined.outputs = norm.outputs;
  if (needed(x)) joined.outputs.push_back(x);
  NormKernel kernel = *this;
  kernel.addends = Count(terms) - 1;
  joined.kernel = kernel;
  return true;
}

}  // namespace plait::internal
