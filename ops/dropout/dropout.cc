#include "plait/ops/dropout/dropout.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "plait/graph/ir/core_operators.h"
#include "plait/graph/ir/loop.h"
#include "plait/graph/ir/registry.h"
#include "plait/ops/dropout/kernels.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/source/source.h"

namespace plait {
namespace internal {
namespace {

// This is the node that a graph has. It is the identity until `ResolveDropouts` replaces it.
class Dropout final : public Cloneable<Dropout> {
 public:
  OperatorInfo info() const override {
    return {"dropout", "x",
            "Zeroes elements at this rate, and scales the rest, in runs that update params."};
  }
  Attributes attributes() override {
    return {{"rate", &options.rate, Attribute::kRequired}, {"seed", &options.seed}};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override {
    ABSL_RETURN_IF_ERROR(RequireFloat(in.NameOf(0), in[0]));
    if (options.rate >= 0 && options.rate <= 1) return Types{in[0]};
    return BadInput("rate cannot be ", options.rate, " (valid: 0 to 1)");
  }
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return node.Elementwise(/*linear=*/true);
  }
  absl::StatusOr<Gradients> Gradient(const Backward& node) const override { return node.grads; }
  void LowerPiece(Piece& piece) const override { piece.SetOutput(piece.input(0)); }

  DropoutOptions options;
};

class ActiveDropout final : public Cloneable<ActiveDropout> {
 public:
  ActiveDropout(DropoutOptions options, int64_t number, const std::set<std::string>& loops)
      : options_(options), number_(number), turns_(loops.begin(), loops.end()) {}

  OperatorInfo info() const override { return {"active_dropout", "x, step"}; }
  Attributes attributes() override {
    return {{"rate", &options_.rate},
            {"seed", &options_.seed},
            {"number", &number_},
            {"turns", &turns_}};
  }
  absl::StatusOr<Types> Infer(const ShapeContext& in) const override { return Types{in[0]}; }
  absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const override {
    return node.Elementwise();
  }
  absl::StatusOr<Gradients> Gradient(const Backward& node) const override {
    return Gradients{Apply(*this, {node.grads[0], node.inputs[1]})};
  }

  void LowerPiece(Piece& piece) const override {
    const double rate = options_.rate;
    uint64_t key = DropoutKey::Mix(DropoutKey::Mix(options_.seed) + number_);
    for (const Dim& turn : turns_) key = DropoutKey::Mix(key + turn.size);
    const DropoutKernel kernel{
        key, static_cast<uint32_t>(std::min<double>(rate * 0x1p32, UINT32_MAX)),
        rate < 1 ? static_cast<float>(1 / (1 - rate)) : 0,
        Layout::Dense(DType::kU8, piece.whole_output(0)).Slice(piece.output_box(0))};
    piece.plan().Launch(kernel, {piece.plan().Dense(piece.input(0)), piece.input(1)},
                        {piece.NewOutput()});
  }

 private:
  DropoutOptions options_;
  int64_t number_;
  std::vector<Dim> turns_;  // These are the indices of the loops around the node.
};

// Returns a param that counts the steps: an optimiser's, or else a new one.
VarId StepCounter(Program& program) {
  const std::span<const Declaration> params = program.params.declared;
  const auto counter =
      std::ranges::find(params.subspan(program.own_params()), DType::kI64, &Declaration::dtype);
  if (counter != params.end()) return program.params.vars[counter - params.begin()];

  const std::string name = "optimiser.steps";
  const Var steps(
      &program, program.Declare(program.params,
                                {name, DType::kI64, {}, {}, name, *Tensor::Of<int64_t>({}, {0})}));
  program.updates.push_back({program.ParamOf(steps.id()), (steps + ScalarLike(steps, 1)).id()});
  ++program.optimiser_params;
  ++program.optimiser_updates;
  return steps.id();
}

void Activate(Program& program) {
  VarId step = kNone;
  LoopNesting nesting(program);
  for (int i = 0, number = 0; i < Count(program.nodes); ++i) {
    nesting.Add(program.nodes[i]);
    const auto* dropout = dynamic_cast<const Dropout*>(program.nodes[i].op.get());
    if (dropout == nullptr) continue;
    auto active = std::make_shared<ActiveDropout>(dropout->options, number++,
                                                  nesting.Around(program.nodes[i].outputs[0]));
    if (dropout->options.rate == 0) continue;
    if (step == kNone) step = StepCounter(program);
    program.nodes[i].op = std::move(active);
    program.nodes[i].inputs.push_back(step);
  }
}

// Removes the nodes that drop nothing in this run, so that patterns match across them. One stays as
// the identity if its own result is differentiated, since x may have other readers.
void RemoveIdle(Program& program, bool trains) {
  std::vector<bool> differentiated(program.vars.size());
  for (const Node& node : program.nodes) {
    if (const Grad* grad = AsGrad(node)) {
      for (const VarId var : grad->wrt(node)) differentiated[var] = true;
    }
  }
  std::vector<VarId> replacement(program.vars.size());
  std::iota(replacement.begin(), replacement.end(), 0);
  for (Node& node : std::exchange(program.nodes, {})) {
    for (VarId& input : node.inputs) input = replacement[input];
    if (IsDropout(*node.op) &&
        (!trains || dynamic_cast<const Dropout*>(node.op.get()) != nullptr)) {
      if (!differentiated[node.outputs[0]]) {
        replacement[node.outputs[0]] = node.inputs[0];
        continue;
      }
      node.op = std::make_shared<Dropout>();
      node.inputs.resize(1);
    }
    program.nodes.push_back(std::move(node));
  }
  program.Redirect(replacement);
}

// A session expands its graph once, and each kind of run expands the result again.
absl::StatusOr<Program> ResolveDropouts(Program program) {
  if (std::ranges::none_of(program.nodes, [](const Node& node) { return IsDropout(*node.op); })) {
    return program;
  }
  const bool trains = program.applies_updates && !program.updates.empty();
  if (trains) Activate(program);
  RemoveIdle(program, trains);
  return program;
}

}  // namespace

bool IsDropout(const Operator& op) {
  return dynamic_cast<const Dropout*>(&op) != nullptr ||
         dynamic_cast<const ActiveDropout*>(&op) != nullptr;
}

void RegisterDropout(Builtins& builtins) {
  builtins.operators.Add(Dropout());
  builtins.expansions.push_back(ResolveDropouts);
}

}  // namespace internal

Var dropout(Arg x, DropoutOptions options) {
  return Apply(internal::With<internal::Dropout>(options), {x});
}

}  // namespace plait
