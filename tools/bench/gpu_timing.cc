#include "plait/tools/bench/gpu_timing.h"

#include <map>

#include <absl/status/status_macros.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

namespace plait::bench {
namespace {

// A GPU's timings are steady, and its time is expensive.
constexpr int kTurns = 3;
// Peers check their results at this size, since tensors reach them through a file.
constexpr int64_t kCheckedBytes = 64 << 10;

// Holds what the cases of one run share, because making it would take longer than timing them.
class GpuBench {
 public:
  GpuBench(std::string gpu, int64_t bytes) : gpu_(std::move(gpu)), bytes_(bytes) {}

  // Times warm runs, whose inputs and outputs stay on the GPU.
  absl::StatusOr<Timer> TimerOf(const GpuCase& work) {
    ABSL_ASSIGN_OR_RETURN(const Graph graph, work.build());
    ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph, OptionsOf(work, gpu_)));
    ABSL_ASSIGN_OR_RETURN(const TensorMap inputs, Inputs(work, graph));
    ABSL_ASSIGN_OR_RETURN(BoundRun bound, session.Bind(inputs));
    // Runs are replayed from the third on, or later if params swap places.
    for (int i = 0; i < 4; ++i) ABSL_RETURN_IF_ERROR(bound.Run());
    return Repeating([run = std::make_shared<BoundRun>(std::move(bound))] { return run->Run(); });
  }

  // Returns the inputs, params and results of one run. A param that changes is also "updated.NAME".
  absl::StatusOr<TensorMap> TensorsOf(const GpuCase& work) {
    ABSL_ASSIGN_OR_RETURN(const Graph graph, work.build());
    ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph, OptionsOf(work, gpu_)));
    ABSL_ASSIGN_OR_RETURN(TensorMap tensors, Inputs(work, graph));
    ABSL_ASSIGN_OR_RETURN(TensorMap params, session.Params());
    ABSL_ASSIGN_OR_RETURN(TensorMap outputs, session.Run(tensors));
    tensors.merge(params);
    tensors.merge(outputs);
    if (!session.updates()) return tensors;
    ABSL_ASSIGN_OR_RETURN(params, session.Params());
    for (const auto& [name, value] : params) tensors["updated." + name] = value;
    return tensors;
  }

  // Returns a timer of how long the work would take at the rate of the yardstick.
  absl::StatusOr<Timer> AtRateOf(const GpuCase& yardstick, const GpuCase& work) {
    Timer& timer = yardsticks_[yardstick.name];
    if (!timer) {
      ABSL_ASSIGN_OR_RETURN(timer, TimerOf(yardstick));
    }
    const double share = static_cast<double>(work.least_bytes + work.flops) /
                         static_cast<double>(yardstick.least_bytes + yardstick.flops);
    return [share, timer]() -> absl::StatusOr<double> {
      ABSL_ASSIGN_OR_RETURN(const double seconds, timer());
      return seconds * share;
    };
  }

 private:
  // The largest inputs of one type all have the same values.
  absl::StatusOr<TensorMap> Inputs(const GpuCase& work, const Graph& graph) {
    TensorMap inputs;
    for (const Declaration& input : graph.inputs()) {
      const Shape shape = ShapeOf(work, input);
      const int64_t count = bytes_ / SizeOf(input.dtype);
      if (!IsFloat(input.dtype) || ElementsOf(shape) != count) {
        ABSL_ASSIGN_OR_RETURN(inputs[input.name], RandomInput(work, input));
        continue;
      }
      Tensor& values = values_[input.dtype];
      if (values.size() == 0) {
        ABSL_ASSIGN_OR_RETURN(values, RandomTensor(input.dtype, {count}));
      }
      ABSL_ASSIGN_OR_RETURN(inputs[input.name], Tensor::Borrow(values.data(), input.dtype, shape));
    }
    return inputs;
  }

  std::string gpu_;
  int64_t bytes_;
  std::map<DType, Tensor> values_;
  std::map<std::string, Timer> yardsticks_;
};

Case Unrivalled(const std::shared_ptr<GpuBench>& bench, const GpuCase& work) {
  const auto start = [=]() -> absl::StatusOr<Trial> {
    ABSL_ASSIGN_OR_RETURN(const Timer timer, bench->TimerOf(work));
    return Trial{timer};
  };
  return {work.name, start, {}, kTurns};
}

}  // namespace

std::vector<Case> GpuLimitCases(const std::string& gpu, int64_t bytes) {
  const auto bench = std::make_shared<GpuBench>(gpu, bytes);
  std::vector<Case> cases;
  for (const GpuCase& work : GpuCases(bytes)) {
    cases.push_back(Unrivalled(bench, work));
    if (work.least_bytes + work.flops == 0) continue;
    const GpuCase yardstick = work.flops > 0 ? SquareProduct(bytes, work.dtype) : DeviceCopy(bytes);
    cases.back().rivals.push_back({yardstick.work,
                                   work.target ? std::optional(1 / *work.target) : std::nullopt,
                                   [=](const Trial&) { return bench->AtRateOf(yardstick, work); }});
  }
  return cases;
}

std::vector<Case> GpuPeerCases(const std::string& gpu, int64_t bytes, Peers& peers,
                               const std::vector<std::string>& names) {
  const auto bench = std::make_shared<GpuBench>(gpu, bytes);
  const std::vector<GpuCase> small = GpuCases(kCheckedBytes);
  std::vector<Case> cases;
  for (const GpuCase& work : GpuCases(bytes)) {
    const auto start = [=, checked = small[cases.size()]]() -> absl::StatusOr<Trial> {
      Trial trial;
      ABSL_ASSIGN_OR_RETURN(trial.tensors, bench->TensorsOf(checked));
      ABSL_ASSIGN_OR_RETURN(trial.timer, bench->TimerOf(work));
      return trial;
    };
    cases.push_back({work.name, start, {}, kTurns});
    for (const std::string& name : names) {
      const auto load = [=, &peers](const Trial& trial) -> absl::StatusOr<Timer> {
        ABSL_ASSIGN_OR_RETURN(const std::string description, Describe(work));
        return peers.Load(name, description, trial);
      };
      cases.back().rivals.push_back({name, std::nullopt, load});
    }
  }
  return cases;
}

absl::StatusOr<std::string> Describe(const GpuCase& work) {
  ABSL_ASSIGN_OR_RETURN(const Graph graph, work.build());
  const auto describe = [&](std::string* text, const Declaration& operand) {
    absl::StrAppendFormat(text, R"("%s": ["%v", %s])", operand.name, operand.dtype,
                          ToString(ShapeOf(work, operand)));
  };
  return absl::StrFormat(R"({"work": "%s", "ids": %d, "inputs": {%s}, "params": {%s}})", work.work,
                         work.ids, absl::StrJoin(graph.inputs(), ", ", describe),
                         absl::StrJoin(graph.params(), ", ", describe));
}

}  // namespace plait::bench
