#include "plait/tools/cli/reference_graphs.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>

namespace plait::cli {
namespace {

std::vector<std::string> NamesOfVars(std::span<const Var> vars) {
  std::vector<std::string> names;
  names.reserve(vars.size());
  for (const Var& var : vars) names.push_back(var.name());
  return names;
}

std::set<std::string> StoppedVars(const Graph& graph) {
  std::set<std::string> names;
  for (const NodeDescription& node : graph.nodes()) {
    if (node.op == "stop_grad") names.insert(node.outputs[0].name());
  }
  return names;
}

}  // namespace

std::vector<GradientRequest> GradientRequests(const Graph& graph) {
  std::vector<GradientRequest> requests;
  for (const NodeDescription& node : graph.nodes()) {
    if (node.op != "grad") continue;
    const std::span<const Var> in = node.inputs;
    const size_t wrt = node.outputs.size();
    const size_t seeds = (in.size() - wrt) / 2;  // Each of `of` has one, unless it is one scalar.
    const size_t of = in.size() - wrt - seeds;
    requests.push_back({NamesOfVars(in.first(of)), NamesOfVars(in.last(seeds)),
                        NamesOfVars(in.subspan(of, wrt)), NamesOfVars(node.outputs)});
  }
  return requests;
}

std::vector<DType> CoarsestTypes(const Graph& graph) {
  std::map<int, DType> behind;  // A var that is not here has only f32 behind it.
  // f32, f16 and bf16 are in that order in `DType`, from fine to coarse.
  const auto coarsest = [&](const Var& var) {
    return std::max(behind[var.id()], IsHalf(var.dtype()) ? var.dtype() : DType::kF32);
  };
  for (const NodeDescription& node : graph.nodes()) {
    // Activations that are rounded to 8 bits are about as coarse as bf16.
    const bool rounds = node.op == "quantized_matmul" &&
                        (node.attributes.at("round_x") == "true" || node.inputs.size() > 4);
    DType dtype = rounds ? DType::kBF16 : DType::kF32;
    for (const Var& input : node.inputs) dtype = std::max(dtype, coarsest(input));
    for (const Var& output : node.outputs) behind[output.id()] = dtype;
  }
  std::vector<DType> types;
  for (const Var& output : graph.output_vars()) types.push_back(coarsest(output));
  return types;
}

Graph WithEveryVar(const Graph& graph) {
  Graph copy = graph.Copy({.results = false});
  for (const NodeDescription& node : copy.nodes()) {
    if (node.in_loop) continue;
    for (const Var& var : node.outputs) copy.Output(var.name() + " (" + node.op + ")", var);
  }
  return copy;
}

Graph Unperturbed(const Graph& graph, const GradientRequest& request) {
  std::set<std::string> wanted = StoppedVars(graph);
  for (const auto* names : {&request.of, &request.seeds, &request.wrt, &request.out}) {
    wanted.insert(names->begin(), names->end());
  }
  const auto fetch = [&](Graph& copy, Var original, Var copied) {
    if (wanted.contains(original.name())) copy.Output(original.name(), copied);
    return copied;
  };
  return graph.Copy({.unsharded = true, .in_f32 = true, .results = false, .replace = fetch});
}

Graph Perturbed(const Graph& graph, const GradientRequest& request, const TensorMap& values) {
  const std::set<std::string> stopped = StoppedVars(graph);
  const std::set<std::string> wrt(request.wrt.begin(), request.wrt.end());
  const auto perturb = [&](Graph& copy, Var original, Var var) {
    const std::string name = original.name();
    const auto input_like = [&](const std::string& input, const Placement& placement) {
      const Tensor& value = values.at(name);
      return copy.Input(input, value.dtype(), {value.shape().begin(), value.shape().end()},
                        placement);
    };
    // Some operators take only pinned vars, and on one device every operator takes those.
    if (stopped.contains(name)) var = input_like(name, Placement::Pinned(0));
    if (wrt.contains(name)) var = var + input_like(PerturbationOf(name), {});
    if (std::ranges::count(request.of, name) > 0) copy.Output(name, var);
    return var;
  };
  return graph.Copy({.unsharded = true, .in_f32 = true, .results = false, .replace = perturb});
}

}  // namespace plait::cli
