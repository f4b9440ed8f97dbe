// Defines the work that is timed, and what it is compared with.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "plait/plait.h"
#include "plait/tools/bench/limits.h"

namespace plait::bench {

class Peers;

// Holds Plait's side of a case, ready to be timed.
struct Trial {
  Timer timer;
  TensorMap tensors;  // These are its inputs and outputs, for a peer to check.
};

struct Rival {
  std::string name;
  std::optional<double> target;  // Plait's figure may be at most this share of the rival's.
  // It returns kUnimplemented for work that the rival cannot do.
  std::function<absl::StatusOr<Timer>(const Trial&)> start;
};

struct Case {
  std::string name;
  std::function<absl::StatusOr<Trial>()> start;
  std::vector<Rival> rivals;
  int turns = 15;
  bool in_bytes = false;
};

// If `peers` is null, no case has a peer as a rival, and the cases that need one are left out.
std::vector<Case> OperatorCases(Peers* peers);
std::vector<Case> ModelCases(Peers& peers);
std::vector<Case> QuantizedCases(Peers& peers);

inline Rival Limit(double target, std::function<absl::StatusOr<Timer>()> limit) {
  return {"the limit", target, [limit = std::move(limit)](const Trial&) { return limit(); }};
}

inline Rival Budget(double seconds) {
  return {"its budget", 1, [=](const Trial&) -> Timer { return [=] { return seconds; }; }};
}

inline void OutputAll(Graph& graph, const std::vector<Var>& vars) {
  for (const Var& var : vars) graph.Output("y" + std::to_string(graph.outputs().size()), var);
}

// Returns whether the name contains any of the filter's parts, which are separated by |.
bool Picks(std::string_view filter, std::string_view name);

// Floats are normal, a quarter of bools are true, and integers are below `ids`.
struct Spread {
  float deviation = 1;
  int64_t ids = 2;
};
absl::StatusOr<Tensor> RandomTensor(DType dtype, const Shape& shape, Spread spread = {});

// Returns `inputs`, with random values for the graph's other inputs.
absl::StatusOr<TensorMap> WithRandom(TensorMap inputs, const Graph& graph);

// Returns a trial of warm runs, with inputs and outputs in place.
absl::StatusOr<Trial> TrialOf(const Graph& graph,
                              const SessionOptions& options = {.threads = kThreads},
                              TensorMap inputs = {});

// Starts such a trial for a graph that `build` makes, on a mesh whose one axis is "dp".
std::function<absl::StatusOr<Trial>()> Building(int comp_nodes, std::function<void(Graph&)> build,
                                                const std::string& device = "cpu");

// Returns another trial of Plait's, as a rival.
Rival Itself(std::string name, double target, std::function<absl::StatusOr<Trial>()> start);

}  // namespace plait::bench
