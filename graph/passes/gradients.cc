#include <algorithm>
#include <utility>

#include "plait/graph/core_operators.h"
#include "plait/graph/passes/passes.h"

namespace plait::internal {
namespace {

using Role = GradientSum::Role;

// Appends the reverse pass for one `grad` node to the nodes that came before it.
class ReversePass {
 public:
  ReversePass(Program& program, const Node& request, const Grad& grad)
      : program_(program),
        request_(request),
        grad_(grad),
        varies_(program.vars.size()),
        terms_(program.vars.size()) {}

  absl::Status Build() {
    const int forward_nodes = Count(program_.nodes);
    MarkWhatVaries();

    const std::span<const VarId> of = grad_.of(request_);
    const std::span<const VarId> seeds = grad_.seeds(request_);
    for (int i = 0; i < Count(of); ++i) {
      if (!varies_[of[i]]) continue;
      const Var seed = seeds.empty() ? Sum(of[i], Role::kOnes) : Handle(seeds[i]);
      terms_[of[i]].push_back(seed);
    }
    Explain(forward_nodes, program_.Label(request_));

    for (int index = forward_nodes - 1; index >= 0; --index) {
      ABSL_RETURN_IF_ERROR(Differentiate(index));
    }

    const std::span<const VarId> wrt = grad_.wrt(request_);
    for (int i = 0; i < Count(wrt); ++i) {
      Sum(wrt[i], Role::kResult);
      program_.nodes.back().outputs = {request_.outputs[i]};
      Explain(Count(program_.nodes) - 1,
              absl::StrCat(program_.NameOf(request_.outputs[i]), " (grad)"));
    }
    return program_.status;
  }

 private:
  Var Handle(VarId var) const { return {&program_, var}; }

  bool Flows(const Node& node, int input) const {
    return varies_[node.inputs[input]] && node.op->UseOf(input) == Operator::Use::kValue;
  }

  void MarkWhatVaries() {
    for (const VarId var : grad_.wrt(request_)) varies_[var] = true;
    for (const Node& node : program_.nodes) {
      if (!AnyFlows(node)) continue;
      for (const VarId output : node.outputs) {
        varies_[output] = IsFloat(program_.vars[output].dtype);
      }
    }
  }

  bool AnyFlows(const Node& node) const {
    for (int i = 0; i < Count(node.inputs); ++i) {
      if (Flows(node, i)) return true;
    }
    return false;
  }

  Var Sum(VarId var, Role role) {
    std::vector<Var> inputs = {Handle(var)};
    if (role != Role::kOnes) inputs.insert(inputs.end(), terms_[var].begin(), terms_[var].end());
    return AddNode(std::make_shared<GradientSum>(role), inputs, {})[0];
  }

  absl::Status Differentiate(int index) {
    const auto has_terms = [&](VarId var) { return !terms_[var].empty(); };
    if (std::ranges::none_of(program_.nodes[index].outputs, has_terms) ||
        !AnyFlows(program_.nodes[index])) {
      return absl::OkStatus();
    }
    const Node node = program_.nodes[index];  // A copy, since the rule appends to the nodes.
    const int first_new = Count(program_.nodes);
    Backward backward;
    for (const VarId input : node.inputs) backward.inputs.push_back(Handle(input));
    for (const VarId output : node.outputs) {
      backward.outputs.push_back(Handle(output));
      backward.grads.push_back(has_terms(output) ? Sum(output, Role::kInner) : Var());
      if (has_terms(output)) terms_[output] = {backward.grads.back()};
    }
    const absl::StatusOr<Gradients> gradients = node.op->Gradient(backward);
    const absl::Status built = gradients.ok() ? program_.status : gradients.status();
    const std::string label = program_.Label(node);
    if (!built.ok()) {
      return Within(absl::StrCat(program_.Label(request_), ": cannot differentiate ", label),
                    built);
    }
    for (int i = 0; i < Count(*gradients); ++i) {
      if ((*gradients)[i] && Flows(node, i)) terms_[node.inputs[i]].push_back((*gradients)[i]);
    }
    Explain(first_new, "gradient of " + label);
    return absl::OkStatus();
  }

  void Explain(int first_node, std::string purpose) {
    const auto shared = std::make_shared<const std::string>(std::move(purpose));
    for (Node& node : std::span(program_.nodes).subspan(first_node)) node.purpose = shared;
  }

  Program& program_;
  const Node& request_;
  const Grad& grad_;
  std::vector<bool> varies_;             // By var: whether it depends on some `wrt`.
  std::vector<std::vector<Var>> terms_;  // By var: what its gradient is the sum of.
};

}  // namespace

absl::StatusOr<Program> ExpandGradients(Program program) {
  for (Node& node : std::exchange(program.nodes, {})) {
    if (const auto* grad = dynamic_cast<const Grad*>(node.op.get())) {
      ABSL_RETURN_IF_ERROR(ReversePass(program, node, *grad).Build());
    } else {
      program.nodes.push_back(std::move(node));
    }
  }
  return program;
}

}  // namespace plait::internal
