#include "plait/tools/bench/cases.h"

#include <algorithm>
#include <random>

#include <absl/status/status_macros.h>

namespace plait::bench {
namespace {

// A million values, repeated: drawing them all would take longer than the benchmark.
absl::StatusOr<Tensor> RandomInput(const Declaration& input, std::minstd_rand& bits) {
  Shape shape;
  for (const Dim& dim : input.shape) shape.push_back(dim.size);
  std::normal_distribution<float> normal;
  std::vector<float> drawn(1'000'003);
  for (float& value : drawn) {
    value = IsFloat(input.dtype) ? normal(bits) : bits() % 4 == 0 ? 1.0F : 0.0F;
  }
  ABSL_ASSIGN_OR_RETURN(Tensor pattern, Tensor::Of({std::ssize(drawn)}, drawn));
  ABSL_ASSIGN_OR_RETURN(pattern, pattern.To(input.dtype));
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(input.dtype, shape));
  const int64_t width = SizeOf(input.dtype);
  for (int64_t at = 0; at < tensor.size(); at += pattern.size()) {
    std::copy_n(pattern.data(), std::min(pattern.size(), tensor.size() - at) * width,
                tensor.data() + at * width);
  }
  return tensor;
}

}  // namespace

absl::StatusOr<TensorMap> WithRandom(TensorMap inputs, const Graph& graph) {
  std::minstd_rand bits(1);
  for (const Declaration& input : graph.inputs()) {
    if (inputs.contains(input.name)) continue;
    ABSL_ASSIGN_OR_RETURN(inputs[input.name], RandomInput(input, bits));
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
