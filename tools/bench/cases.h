// The work that is timed, and what it is held against.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plait/plait.h"
#include "plait/tools/bench/limits.h"

namespace plait::bench {

struct Case {
  std::string name;
  int comp_nodes;
  std::function<void(Graph&)> build;
  std::function<absl::StatusOr<Timer>()> limit;
  double target;
  int rounds = 21;
  int runs_per_round = 1;
};

inline void OutputAll(Graph& graph, const std::vector<Var>& vars) {
  for (const Var& var : vars) graph.Output("y" + std::to_string(graph.outputs().size()), var);
}

// `share` is 0.5 for the median.
double Quantile(std::vector<double> values, double share);

std::vector<Case> CpuCases(const std::string& onnxruntime_script);

// The streaming cases work on tensors of `mebibytes` each.
std::vector<Case> GpuCases(const std::string& gpu, int64_t mebibytes);

// A run of the graph on random inputs.
absl::StatusOr<BoundRun> BindRandom(const Graph& graph, const SessionOptions& options);

// Times a warm run of the graph, on random inputs.
absl::StatusOr<Timer> TimerOf(const Graph& graph, const SessionOptions& options);

}  // namespace plait::bench
