// Times operators against the machine's limits. docs/performance.md explains the method.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include <absl/status/status_macros.h>
#include <absl/strings/numbers.h>

#include "plait/tools/bench/cases.h"
#include "plait/tools/bench/stopping.h"

namespace plait::bench {
namespace {

constexpr const char* kUsage = R"(usage: plait-bench cpu ONNXRUNTIME_SCRIPT [FILTER]
       plait-bench cuda:N MEBIBYTES [FILTER]
       plait-bench stop
)";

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

// Plait and its limit take turns, so that both meet the same noise.
absl::Status Measure(const Case& work, const std::string& device) {
  Graph graph({{"dp", work.comp_nodes}});
  work.build(graph);
  const SessionOptions options{.devices = {device}, .threads = kThreads};
  ABSL_ASSIGN_OR_RETURN(const PlanReport plan, Explain(graph, options));
  ABSL_ASSIGN_OR_RETURN(const Timer run, TimerOf(graph, options));
  ABSL_ASSIGN_OR_RETURN(const Timer limit, work.limit());

  std::vector<double> ours;
  std::vector<double> limits;
  std::vector<double> ratios;
  for (int round = 0; round < work.rounds; ++round) {
    ABSL_ASSIGN_OR_RETURN(limits.emplace_back(), limit());
    std::vector<double> times(work.runs_per_round);
    for (double& time : times) {
      ABSL_ASSIGN_OR_RETURN(time, run());
    }
    ours.push_back(Quantile(times, 0.5));
    ratios.push_back(ours.back() / limits.back());
  }
  const double ratio = Quantile(ratios, 0.5);
  std::printf("%-42s %5d %9.3f %9.3f %6.2f  %4.2f-%4.2f %6.2f %10s%s\n", work.name.c_str(),
              work.comp_nodes, 1e3 * Quantile(ours, 0.5), 1e3 * Quantile(limits, 0.5), ratio,
              Quantile(ratios, 0.25), Quantile(ratios, 0.75), work.target,
              FormatBytes(plan.workspace_bytes).c_str(), ratio > work.target ? "  SHORT" : "");
  std::fflush(stdout);
  return absl::OkStatus();
}

int Main(const std::vector<std::string>& args) {
  if (args.size() == 1 && args[0] == "stop") {
    const absl::Status status = MeasureStopping();
    if (!status.ok()) std::fprintf(stderr, "%s\n", status.ToString().c_str());
    return status.ok() ? 0 : 1;
  }
  const std::vector<DeviceInfo> devices = AvailableDevices();
  const auto device = std::ranges::find(devices, args.empty() ? "" : args[0], &DeviceInfo::name);
  const bool on_cpu = device == devices.begin();
  int64_t mebibytes = 0;
  if (args.size() < 2 || args.size() > 3 || device == devices.end() ||
      (!on_cpu && (!absl::SimpleAtoi(args[1], &mebibytes) || mebibytes <= 0))) {
    std::fputs(kUsage, stderr);
    return 2;
  }
  if (on_cpu) std::printf("f32 on %d threads; ", kThreads);
  std::printf("%s: %s\n\n", device->name.c_str(), device->description.c_str());
  std::printf("%-42s %5s %9s %9s %6s  %9s %6s %10s\n", "work", "nodes", "Plait ms", "limit ms",
              "ratio", "quartiles", "target", "workspace");
  for (const Case& work : on_cpu ? CpuCases(args[1]) : GpuCases(device->name, mebibytes)) {
    if (args.size() == 3 && work.name.find(args[2]) == std::string::npos) continue;
    if (const absl::Status status = Measure(work, device->name); !status.ok()) {
      std::fprintf(stderr, "%s: %s\n", work.name.c_str(), status.ToString().c_str());
      return 1;
    }
  }
  return 0;
}

}  // namespace

double Quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[std::lround(share * static_cast<double>(values.size() - 1))];
}

absl::StatusOr<BoundRun> BindRandom(const Graph& graph, const SessionOptions& options) {
  std::minstd_rand bits(1);
  TensorMap inputs;
  for (const Declaration& input : graph.inputs()) {
    ABSL_ASSIGN_OR_RETURN(inputs[input.name], RandomInput(input, bits));
  }
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph, options));
  return session.Bind(inputs);
}

absl::StatusOr<Timer> TimerOf(const Graph& graph, const SessionOptions& options) {
  ABSL_ASSIGN_OR_RETURN(BoundRun bound, BindRandom(graph, options));
  // A GPU captures the second run.
  for (int i = 0; i < 2; ++i) ABSL_RETURN_IF_ERROR(bound.Run());
  return [run = std::make_shared<BoundRun>(std::move(bound))]() -> absl::StatusOr<double> {
    absl::Status status;
    const double seconds = SecondsOf([&] { status = run->Run(); });
    ABSL_RETURN_IF_ERROR(status);
    return seconds;
  };
}

}  // namespace plait::bench

int main(int argc, char** argv) { return plait::bench::Main({argv + 1, argv + argc}); }
