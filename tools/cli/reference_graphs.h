// The graphs that `plait check` compares a graph with.
#pragma once

#include <string>
#include <vector>

#include "plait/plait.h"

namespace plait::cli {

// The names of the vars of one `grad` node.
struct GradientRequest {
  std::vector<std::string> of;
  std::vector<std::string> seeds;
  std::vector<std::string> wrt;
  std::vector<std::string> out;
};

std::vector<GradientRequest> GradientRequests(const Graph& graph);

// Returns, for each output, the least precise float type that it depends on.
std::vector<DType> CoarsestTypes(const Graph& graph);

// Returns the graph with an output for each result of each node outside a loop, in their order,
// which is named like "probs (softmax)".
Graph WithEveryVar(const Graph& graph);

// Returns the graph in f32. Its outputs are the vars of the request and the results of `stop_grad`.
Graph Unperturbed(const Graph& graph, const GradientRequest& request);

// Returns the graph in f32, with the input `PerturbationOf(var)` added to each var of `wrt`. The
// results of `stop_grad` are inputs too, so a perturbation does not reach them. Its outputs are
// `of`. `values` are the outputs of the unperturbed graph.
Graph Perturbed(const Graph& graph, const GradientRequest& request, const TensorMap& values);
inline std::string PerturbationOf(const std::string& var) { return var + " (perturbation)"; }

}  // namespace plait::cli
