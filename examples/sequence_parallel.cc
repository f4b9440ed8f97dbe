// Splits the rows of a norm over two positions. The gradient of the norm's weight is a sum over all
// the rows, so Plait adds the two positions' terms.
#include <iostream>

#include <absl/status/status_macros.h>

#include "plait/plait.h"

namespace {

absl::Status Run() {
  using plait::DType;
  plait::Graph graph({{"sp", 2}});
  const plait::Var x = graph.Input("x", DType::kF32, {"rows", 2}, {{"sp", plait::Shard{0}}});
  const plait::Var gamma = graph.Input("gamma", DType::kF32, {2});
  const plait::Var loss = sum(rms_norm(x, gamma, {.eps = 0}));
  graph.Output("dgamma", grad(loss, {gamma})[0]);
  ABSL_ASSIGN_OR_RETURN(const plait::Session session, Compile(graph));

  plait::TensorMap inputs;
  ABSL_ASSIGN_OR_RETURN(inputs["x"], plait::Tensor::Of<float>({2, 2}, {3, 4, 1, 7}));
  ABSL_ASSIGN_OR_RETURN(inputs["gamma"], plait::Tensor::Of<float>({2}, {1, 1}));
  ABSL_ASSIGN_OR_RETURN(plait::TensorMap outputs, session.Run(inputs));
  const float* dgamma = outputs["dgamma"].data<float>();
  std::cout << dgamma[0] << ' ' << dgamma[1] << '\n';  // 1.04853 2.53137
  return absl::OkStatus();
}

}  // namespace

int main() {
  const absl::Status status = Run();
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
