#include "plait/tools/bench/cases.h"

#include <algorithm>
#include <random>

#include <absl/status/status_macros.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

namespace plait::bench {

bool Picks(std::string_view filter, std::string_view name) {
  const std::vector<std::string_view> parts = absl::StrSplit(filter, '|');
  return std::ranges::any_of(parts, [&](auto part) { return absl::StrContains(name, part); });
}

// This repeats a million values, since drawing them all would take longer than the benchmark.
absl::StatusOr<Tensor> RandomTensor(DType dtype, const Shape& shape, Spread spread) {
  static std::minstd_rand bits(1);
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, shape));
  std::normal_distribution<float> normal(0, spread.deviation);
  std::vector<float> drawn(std::min<int64_t>(tensor.size(), 1'000'003));
  for (float& value : drawn) {
    value = IsFloat(dtype)          ? normal(bits)
            : dtype == DType::kBool ? static_cast<float>(bits() % 4 == 0)
                                    : static_cast<float>(bits() % spread.ids);
  }
  ABSL_ASSIGN_OR_RETURN(Tensor pattern, Tensor::Of({std::ssize(drawn)}, drawn));
  ABSL_ASSIGN_OR_RETURN(pattern, pattern.To(dtype));
  const int64_t width = SizeOf(dtype);
  for (int64_t at = 0; at < tensor.size(); at += pattern.size()) {
    std::copy_n(pattern.data(), std::min(pattern.size(), tensor.size() - at) * width,
                tensor.data() + at * width);
  }
  return tensor;
}

absl::StatusOr<TensorMap> WithRandom(TensorMap inputs, const Graph& graph) {
  for (const Declaration& input : graph.inputs()) {
    if (inputs.contains(input.name)) continue;
    Shape shape;
    for (const Dim& dim : input.shape) shape.push_back(dim.size);
    ABSL_ASSIGN_OR_RETURN(inputs[input.name], RandomTensor(input.dtype, shape));
  }
  return inputs;
}

absl::StatusOr<Trial> TrialOf(const Graph& graph, const SessionOptions& options, TensorMap inputs) {
  Trial trial;
  ABSL_ASSIGN_OR_RETURN(trial.tensors, WithRandom(std::move(inputs), graph));
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph, options));
  ABSL_ASSIGN_OR_RETURN(BoundRun bound, session.Bind(trial.tensors));
  // A GPU captures the second run.
  for (int i = 0; i < 2; ++i) ABSL_RETURN_IF_ERROR(bound.Run());
  ABSL_ASSIGN_OR_RETURN(TensorMap outputs, bound.Outputs());
  trial.tensors.merge(outputs);
  trial.timer =
      Repeating([run = std::make_shared<BoundRun>(std::move(bound))] { return run->Run(); });
  return trial;
}

std::function<absl::StatusOr<Trial>()> Building(int comp_nodes, std::function<void(Graph&)> build,
                                                const std::string& device) {
  return [=, build = std::move(build)] {
    Graph graph({{"dp", comp_nodes}});
    build(graph);
    return TrialOf(graph, {.devices = {device}, .threads = kThreads});
  };
}

Rival Itself(std::string name, double target, std::function<absl::StatusOr<Trial>()> start) {
  return {std::move(name), target,
          [start = std::move(start)](const Trial&) -> absl::StatusOr<Timer> {
            ABSL_ASSIGN_OR_RETURN(const Trial other, start());
            return other.timer;
          }};
}

}  // namespace plait::bench
