#include <absl/status/status_macros.h>
#include <absl/strings/str_cat.h>

#include "plait/tools/bench/cases.h"

namespace plait::bench {
namespace {

// An output that is an input is one cudaMemcpyAsync.
absl::StatusOr<Timer> DeviceCopyLimit(const std::string& gpu, int64_t traffic) {
  Graph graph;
  graph.Output("y", graph.Input("x", DType::kU8, {traffic / 2}));
  ABSL_ASSIGN_OR_RETURN(const Trial copy, TrialOf(graph, {.devices = {gpu}}));
  return copy.timer;
}

// `flops` at cuBLASLt's rate on square matrices.
absl::StatusOr<Timer> DeviceProductLimit(const std::string& gpu, DType dtype, int64_t side,
                                         double flops) {
  Graph graph;
  graph.Output(
      "y", matmul(graph.Input("a", dtype, {side, side}), graph.Input("b", dtype, {side, side})));
  ABSL_ASSIGN_OR_RETURN(const Trial trial, TrialOf(graph, {.devices = {gpu}}));
  return [=, product = trial.timer]() -> absl::StatusOr<double> {
    ABSL_ASSIGN_OR_RETURN(const double seconds, product());
    return seconds * flops / (2 * static_cast<double>(side * side * side));
  };
}

Case RowCase(const std::string& gpu, bool norm, bool backward, DType dtype, int64_t width,
             int64_t bytes) {
  const std::vector<Dim> shape = {bytes / SizeOf(dtype) / width, width};
  const auto build = [=](Graph& graph) {
    std::vector<Var> inputs = {graph.Input("x", dtype, shape)};
    if (norm) inputs.push_back(graph.Input("gamma", DType::kF32, {width}));
    const Var y = norm ? rms_norm(inputs[0], inputs[1]) : softmax(inputs[0]);
    OutputAll(graph, {y});
    if (backward) OutputAll(graph, grad({y}, inputs, {graph.Input("dy", dtype, shape)}));
  };
  return {absl::StrCat(norm ? "rms_norm " : "softmax ", dtype, " rows of ", width,
                       backward ? " with backward" : ""),
          Building(1, build, gpu),
          {Limit(1 / 0.85, [=] { return DeviceCopyLimit(gpu, (backward ? 5 : 2) * bytes); })}};
}

Case LossCase(const std::string& gpu, DType dtype, int64_t pairs) {
  constexpr int64_t kFeatures = 512;
  const auto build = [=](Graph& graph) {
    const Var image = graph.Input("image", dtype, {pairs, kFeatures});
    const Var text = graph.Input("text", dtype, {pairs, kFeatures});
    const Var scale = constant(graph, 0.1);
    const Var loss = clip_loss(image, text, scale);
    OutputAll(graph, {loss});
    OutputAll(graph, grad(loss, {image, text, scale}));
  };
  const auto flops = static_cast<double>(pairs * pairs * kFeatures * 2 * 4);
  return {absl::StrCat("clip_loss ", dtype, " [", pairs, ", 512] with backward"),
          Building(1, build, gpu),
          {Limit(1 / 0.7, [=] { return DeviceProductLimit(gpu, dtype, pairs / 2, flops); })}};
}

}  // namespace

// tools/gpu/pytorch.py has the same cases.
std::vector<Case> GpuCases(const std::string& gpu, int64_t mebibytes) {
  std::vector<Case> cases;
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    for (const int64_t width : {4096, 16384}) {
      for (const bool norm : {false, true}) {
        for (const bool backward : {false, true}) {
          cases.push_back(RowCase(gpu, norm, backward, dtype, width, mebibytes << 20));
        }
      }
    }
    cases.push_back(LossCase(gpu, dtype, 32 * mebibytes));
  }
  return cases;
}

}  // namespace plait::bench
