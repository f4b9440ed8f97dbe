#include <algorithm>
#include <limits>
#include <map>
#include <queue>
#include <ranges>
#include <unordered_map>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/passes/passes.h"

namespace plait::internal {
namespace {

using Role = GradientSum::Role;

// Finds the nodes on the paths between two sets of vars, without a walk over the whole program.
class PathFinder {
 public:
  explicit PathFinder(const Program& program) : program_(program) {}

  // Returns the ancestors of `to` in program order, starting at the first node that reads any of
  // `from`.
  std::vector<int> Between(std::span<const VarId> from, std::span<const VarId> to) {
    IndexNewNodes();
    int earliest = kNever;
    for (const VarId var : from) earliest = std::min(earliest, vars_[var].first_reader);
    std::priority_queue<int> pending;
    for (const VarId var : to) pending.push(vars_[var].producer);
    std::vector<int> found;
    while (!pending.empty() && pending.top() >= earliest) {
      const int index = found.emplace_back(pending.top());
      while (!pending.empty() && pending.top() == index) pending.pop();
      for (const VarId input : program_.nodes[index].inputs) pending.push(vars_[input].producer);
    }
    std::ranges::reverse(found);
    return found;
  }

 private:
  static constexpr int kNever = std::numeric_limits<int>::max();

  struct Links {
    int producer = kNone;
    int first_reader = kNever;
  };

  void IndexNewNodes() {
    vars_.resize(program_.vars.size());
    for (; indexed_nodes_ < Count(program_.nodes); ++indexed_nodes_) {
      for (const VarId input : program_.nodes[indexed_nodes_].inputs) {
        vars_[input].first_reader = std::min(vars_[input].first_reader, indexed_nodes_);
      }
      for (const VarId output : program_.nodes[indexed_nodes_].outputs) {
        vars_[output].producer = indexed_nodes_;
      }
    }
  }

  const Program& program_;
  int indexed_nodes_ = 0;
  std::vector<Links> vars_;
};

// All the `grad` nodes with the same `of` and seeds share one reverse pass. A pass for each node
// would take quadratic time, and `Simplify` would only merge the copies again.
class ReversePass {
 public:
  ReversePass(Program& program, const Node& first_request, const Grad& grad)
      : program_(program), request_(first_request), grad_(grad) {}

  void Expect(std::span<const VarId> wrt) { wrt_.insert(wrt_.end(), wrt.begin(), wrt.end()); }

  // Appends the nodes that produce this request's outputs. The first request also builds the pass.
  absl::Status Answer(const Node& request, const Grad& grad, PathFinder& paths) {
    if (&request == &request_) ABSL_RETURN_IF_ERROR(Build(paths));
    const std::span<const VarId> wrt = grad.wrt(request);
    for (int i = 0; i < Count(wrt); ++i) {
      Sum(wrt[i], grad.stay_partial() ? Role::kInner : Role::kResult);
      program_.nodes.back().outputs = {request.outputs[i]};
      SetPurpose(Count(program_.nodes) - 1,
                 absl::StrCat(program_.NameOf(request.outputs[i]), " (grad)"));
    }
    answered_ += Count(wrt);
    if (answered_ == Count(wrt_)) terms_ = decltype(terms_)();
    return program_.status;
  }

 private:
  absl::Status Build(PathFinder& paths) {
    const int forward_nodes = Count(program_.nodes);
    const std::span<const VarId> of = grad_.of(request_);
    const std::vector<int> between = paths.Between(wrt_, of);
    MarkWhatVaries(between);

    const std::span<const VarId> seeds = grad_.seeds(request_);
    for (int i = 0; i < Count(of); ++i) {
      if (!Varies(of[i])) continue;
      const Var seed = seeds.empty() ? Sum(of[i], Role::kOnes) : Handle(seeds[i]);
      terms_[of[i]].push_back(seed);
    }
    SetPurpose(forward_nodes, program_.Label(request_));

    for (const int index : std::views::reverse(between)) ABSL_RETURN_IF_ERROR(Differentiate(index));
    return absl::OkStatus();
  }

  Var Handle(VarId var) const { return {&program_, var}; }

  bool Varies(VarId var) const { return terms_.contains(var); }

  bool Flows(const Node& node, int input) const {
    return Varies(node.inputs[input]) && node.op->info().PassesGradientTo(input);
  }

  void MarkWhatVaries(std::span<const int> nodes) {
    terms_.reserve(nodes.size());
    for (const VarId var : wrt_) terms_.try_emplace(var);
    for (const int index : nodes) {
      if (!AnyFlows(program_.nodes[index])) continue;
      for (const VarId output : program_.nodes[index].outputs) {
        if (IsFloat(program_.vars[output].dtype)) terms_.try_emplace(output);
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
    const auto has_terms = [&](VarId var) { return Varies(var) && !terms_[var].empty(); };
    if (std::ranges::none_of(program_.nodes[index].outputs, has_terms) ||
        !AnyFlows(program_.nodes[index])) {
      return absl::OkStatus();
    }
    const Node node = program_.nodes[index];  // The rule appends to the nodes, so this is a copy.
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
      return Annotate(absl::StrCat(program_.Label(request_), ": cannot differentiate ", label),
                      built);
    }
    for (int i = 0; i < Count(*gradients); ++i) {
      if ((*gradients)[i] && Flows(node, i)) terms_[node.inputs[i]].push_back((*gradients)[i]);
    }
    SetPurpose(first_new, "gradient of " + label);
    return absl::OkStatus();
  }

  void SetPurpose(int first_node, std::string purpose) {
    const auto shared = std::make_shared<const std::string>(std::move(purpose));
    for (Node& node : std::span(program_.nodes).subspan(first_node)) node.purpose = shared;
  }

  Program& program_;
  const Node& request_;
  const Grad& grad_;
  std::vector<VarId> wrt_;  // This holds the `wrt` of all the requests.
  int answered_ = 0;
  // For each var that depends on some `wrt`, this holds the terms whose sum is its gradient.
  std::unordered_map<VarId, std::vector<Var>> terms_;
};

}  // namespace

absl::StatusOr<Program> ExpandGradients(Program program) {
  std::vector<Node> nodes = std::exchange(program.nodes, {});
  std::map<std::pair<std::vector<VarId>, std::vector<VarId>>, ReversePass> passes;
  const auto pass_for = [&](const Node& node, const Grad& grad) -> ReversePass& {
    const std::span<const VarId> of = grad.of(node);
    const std::span<const VarId> seeds = grad.seeds(node);
    const std::pair key(std::vector(of.begin(), of.end()), std::vector(seeds.begin(), seeds.end()));
    return passes.try_emplace(key, program, node, grad).first->second;
  };
  for (const Node& node : nodes) {
    if (const Grad* grad = AsGrad(node)) {
      pass_for(node, *grad).Expect(grad->wrt(node));
    }
  }
  PathFinder paths(program);
  for (Node& node : nodes) {
    if (const Grad* grad = AsGrad(node)) {
      const size_t first_new = program.nodes.size();
      ABSL_RETURN_IF_ERROR(pass_for(node, *grad).Answer(node, *grad, paths));
      for (Node& built : std::span(program.nodes).subspan(first_new)) built.backward = true;
    } else {
      program.nodes.push_back(std::move(node));
    }
  }
  return program;
}

}  // namespace plait::internal
