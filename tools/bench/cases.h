// The work that is timed, and what it is held against.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "plait/plait.h"
#include "plait/tools/bench/limits.h"

namespace plait::bench {

class Peers;

// Plait's side, ready to be timed.
struct Trial {
  Timer timer;
  TensorMap tensors;  // Its inputs and outputs, for a peer to check.
};

struct Rival {
  std::string name;
  std::optional<double> target;  // The most that Plait's figure may be, as a share of this one's.
  // It gives kUnimplemented for work that it cannot do.
  std::function<absl::StatusOr<Timer>(const Trial&)> start;
};

struct Case {
  std::string name;
  std::function<absl::StatusOr<Trial>()> start;
  std::vector<Rival> rivals;
  int turns = 15;
  bool in_bytes = false;
};

// With no peers, the cases that need them are left out, and so are they as rivals.
std::vector<Case> OperatorCases(Peers* peers);
std::vector<Case> ModelCases(Peers& peers);

inline Rival Limit(double target, std::function<absl::StatusOr<Timer>()> limit) {
  return {"the limit", target, [limit = std::move(limit)](const Trial&) { return limit(); }};
}

inline Rival Budget(double seconds) {
  return {"its budget", 1, [=](const Trial&) -> Timer { return [=] { return seconds; }; }};
}

inline void OutputAll(Graph& graph, const std::vector<Var>& vars) {
  for (const Var& var : vars) graph.Output("y" + std::to_string(graph.outputs().size()), var);
}

// Whether the name has any of the filter's parts, which are between |.
bool Picks(std::string_view filter, std::string_view name);

// Floats are normal, a quarter of bools are true, and integers are below `ids`.
struct Broadcast {
  float deviation = 1;
  int64_t ids = 2;
};
absl::StatusOr<Tensor> RandomTensor(DType dtype, const Shape& shape, Broadcast spread = {});

// `inputs`, with random values for the others that the graph has.
absl::StatusOr<TensorMap> WithRandom(TensorMap inputs, const Graph& graph);

// Warm runs, with inputs and outputs in place.
absl::StatusOr<Trial> TrialOf(const Graph& graph,
                              const SessionOptions& options = {.threads = kThreads},
                              TensorMap inputs = {});

// The same for a graph that `build` makes, on a mesh whose one axis is "dp".
std::function<absl::StatusOr<Trial>()> Building(int comp_nodes, std::function<void(Graph&)> build,
                                                const std::string& device = "cpu");

// Another trial of Plait's, as a rival.
Rival Itself(std::string name, double target, std::function<absl::StatusOr<Trial>()> start);

}  // namespace plait::bench
