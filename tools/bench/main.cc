// Times operators against the machine's limits. docs/performance.md explains the method.
//
//   plait-bench ONNXRUNTIME_SCRIPT [FILTER]
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include <absl/status/status_macros.h>

#include "plait/plait.h"
#include "plait/tools/bench/limits.h"

namespace plait::bench {
namespace {

struct Case {
  std::string name;
  int comp_nodes;
  std::function<void(Graph&)> build;
  std::function<absl::StatusOr<Timer>()> limit;
  double target;
  int rounds = 21;
  int runs_per_round = 1;
};

Var Rows(Graph& graph, const char* name, std::vector<Dim> shape) {
  return graph.Input(name, DType::kF32, std::move(shape), {{"dp", Shard{0}}});
}

void OutputAll(Graph& graph, const std::vector<Var>& vars) {
  for (const Var& var : vars) graph.Output("y" + std::to_string(graph.outputs().size()), var);
}

void RmsNorm(Graph& graph, bool backward) {
  const Var x = Rows(graph, "x", {8192, 4096});
  const Var gamma = graph.Input("gamma", DType::kF32, {4096});
  const Var y = rms_norm(x, gamma);
  OutputAll(graph, {y});
  if (backward) OutputAll(graph, grad({y}, {x, gamma}, {Rows(graph, "dy", {8192, 4096})}));
}

void MaskedSoftmax(Graph& graph) {
  const Var mask = graph.Input("mask", DType::kBool, {8, 1, 512, 512});
  OutputAll(graph, {softmax(Rows(graph, "x", {8, 16, 512, 512}), mask, {.scale = 0.125})});
}

void CausalSoftmax(Graph& graph) {
  const Var x = Rows(graph, "x", {8, 16, 512, 512});
  const Var y = softmax(x, {.scale = 0.125, .causal = Causal::kSquare});
  OutputAll(graph, {y, grad({y}, {x}, {Rows(graph, "dy", {8, 16, 512, 512})})[0]});
}

void Sum(Graph& graph, int64_t axis) {
  OutputAll(graph, {sum(Rows(graph, "x", {8192, 4096}), {.axes = {axis}})});
}

void AllGather(Graph& graph) {
  OutputAll(graph, all_gather({graph.Input("a", DType::kF32, {8 << 20}, Placement::Pinned(0)),
                               graph.Input("b", DType::kF32, {8 << 20}, Placement::Pinned(1))}));
}

void ClipLoss(Graph& graph) {
  const Var image = Rows(graph, "image", {8192, 512});
  const Var text = Rows(graph, "text", {8192, 512});
  const Var scale = constant(graph, 0.1);
  const Var loss = clip_loss(image, text, scale);
  OutputAll(graph, {loss});
  OutputAll(graph, grad(loss, {image, text, scale}));
}

void Chain(Graph& graph) {
  Var x = Rows(graph, "x", {1, 16});
  for (int i = 0; i < 1000; ++i) x = softmax(x);
  OutputAll(graph, {x});
}

std::vector<Case> Cases(const std::string& onnxruntime_script) {
  // Each streaming case works on tensors of 128 MiB.
  const auto passes = [](int64_t count) {
    return [=] { return MemcpyLimit(count * (128 << 20)); };
  };
  return {
      {"rms_norm [8192, 4096]", 1, [](Graph& g) { RmsNorm(g, false); }, passes(2), 1.5},
      {"rms_norm with backward", 2, [](Graph& g) { RmsNorm(g, true); }, passes(5), 1.5},
      {"masked softmax [8, 16, 512, 512]", 1, MaskedSoftmax, passes(2), 1.8},
      {"causal softmax with backward", 2, CausalSoftmax, passes(5), 1.5},
      {"sum [8192, 4096] over axis 0", 1, [](Graph& g) { Sum(g, 0); }, passes(1), 1.5},
      {"sum [8192, 4096] over axis 1", 1, [](Graph& g) { Sum(g, 1); }, passes(1), 1.5},
      {"all_gather of 2 x 32 MiB", 2, AllGather, passes(2), 1.5},
      {"clip_loss [8192, 512] with backward", 2, ClipLoss,
       [] { return MatMulLimit(4 * 2.0 * 8192 * 8192 * 512); }, 1.6, 7},
      {"chain of 1,000 softmaxes of 16", 1, Chain, [=] { return PeerLimit(onnxruntime_script); },
       1.0, 5, 500},
  };
}

absl::StatusOr<TensorMap> RandomInputs(const Graph& graph) {
  std::minstd_rand bits(1);  // NOLINT(bugprone-random-generator-seed): runs must be comparable.
  std::normal_distribution<float> normal;
  TensorMap inputs;
  for (const Declaration& input : graph.inputs()) {
    Shape shape;
    for (const Dim& dim : input.shape) shape.push_back(dim.size);
    Tensor& tensor = inputs[input.name];
    ABSL_ASSIGN_OR_RETURN(tensor, Tensor::Allocate(input.dtype, shape));
    if (input.dtype == DType::kBool) {
      std::generate_n(tensor.data<uint8_t>(), tensor.size(), [&] { return bits() % 4 == 0; });
    } else {
      std::generate_n(tensor.data<float>(), tensor.size(), [&] { return normal(bits); });
    }
  }
  return inputs;
}

double Quantile(std::vector<double> values, double share) {
  std::ranges::sort(values);
  return values[std::lround(share * static_cast<double>(values.size() - 1))];
}

// Plait and its limit take turns, so that both meet the same noise.
absl::Status Measure(const Case& work) {
  Graph graph({{"dp", work.comp_nodes}});
  work.build(graph);
  const SessionOptions options{.threads = kThreads};
  ABSL_ASSIGN_OR_RETURN(const PlanReport plan, Explain(graph, options));
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph, options));
  ABSL_ASSIGN_OR_RETURN(const TensorMap inputs, RandomInputs(graph));
  ABSL_ASSIGN_OR_RETURN(BoundRun run, session.Bind(inputs));
  ABSL_ASSIGN_OR_RETURN(const Timer limit, work.limit());
  absl::Status status = run.Run();

  std::vector<double> ours;
  std::vector<double> limits;
  std::vector<double> ratios;
  for (int round = 0; round < work.rounds && status.ok(); ++round) {
    ABSL_ASSIGN_OR_RETURN(limits.emplace_back(), limit());
    std::vector<double> times(work.runs_per_round);
    for (double& time : times) time = SecondsOf([&] { status.Update(run.Run()); });
    ours.push_back(Quantile(times, 0.5));
    ratios.push_back(ours.back() / limits.back());
  }
  ABSL_RETURN_IF_ERROR(status);
  const double ratio = Quantile(ratios, 0.5);
  std::printf("%-36s %5d %9.3f %9.3f %6.2f  %4.2f-%4.2f %6.1f %10s%s\n", work.name.c_str(),
              work.comp_nodes, 1e3 * Quantile(ours, 0.5), 1e3 * Quantile(limits, 0.5), ratio,
              Quantile(ratios, 0.25), Quantile(ratios, 0.75), work.target,
              FormatBytes(plan.workspace_bytes).c_str(), ratio > work.target ? "  SHORT" : "");
  std::fflush(stdout);
  return absl::OkStatus();
}

}  // namespace
}  // namespace plait::bench

int main(int argc, char** argv) {
  if (argc != 2 && argc != 3) {
    std::fputs("usage: plait-bench ONNXRUNTIME_SCRIPT [FILTER]\n", stderr);
    return 2;
  }
  std::printf("f32 on %d threads; this machine has %s\n\n", plait::bench::kThreads,
              plait::AvailableDevices()[0].description.c_str());
  std::printf("%-36s %5s %9s %9s %6s  %9s %6s %10s\n", "work", "nodes", "Plait ms", "limit ms",
              "ratio", "quartiles", "target", "workspace");
  for (const plait::bench::Case& work : plait::bench::Cases(argv[1])) {
    if (argc == 3 && work.name.find(argv[2]) == std::string::npos) continue;
    if (const absl::Status status = Measure(work); !status.ok()) {
      std::fprintf(stderr, "%s: %s\n", work.name.c_str(), status.ToString().c_str());
      return 1;
    }
  }
}
