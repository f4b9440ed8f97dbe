// The operator interface. docs/adding-an-operator.md walks through it.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "plait/graph/ir/attribute.h"
#include "plait/graph/ir/lowering.h"
#include "plait/graph/ir/program.h"
#include "plait/graph/ir/sharding_rule.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

class Match;

struct OperatorInfo {
  std::string_view name;
  // "x, mask?" takes one or two; "x..." one or more; "like, terms?..." one or more too.
  std::string_view inputs;
  std::string_view summary;
  int saved_outputs = 0;  // Further outputs, which only its gradient rule sees.

  absl::Status CheckInputCount(int count) const;
};

using Types = std::vector<TensorType>;

// What a gradient rule builds from. `grads[i]` is the gradient of output i: a null var if
// nothing depends on that output, but never all of them.
struct Backward {
  std::vector<Var> inputs;
  std::vector<Var> outputs;
  std::vector<Var> grads;
};

// For each input; null or left out where it has none. Those that nobody asked for are dropped.
using Gradients = std::vector<Var>;

// An operator with its attributes. Immutable once it is in a node.
class Operator {
 public:
  enum class Use : uint8_t {
    kValue,
    kConstant,  // Read, but no gradient flows to it.
    kLike,      // Not read: only its type and distribution matter.
  };

  virtual ~Operator() = default;
  virtual std::unique_ptr<Operator> Clone() const = 0;

  virtual OperatorInfo info() const = 0;
  // Must list all the state that affects the result: nodes that agree on it are merged.
  virtual Attributes attributes() { return {}; }
  virtual int OutputCount(int /*inputs*/) const { return 1; }
  virtual Use UseOf(int /*input*/) const { return Use::kValue; }

  // The shape rule: checks the inputs and the attributes, whose dims are numbers by now, and
  // gives the type of each output. The other rules see only nodes that passed it.
  virtual absl::StatusOr<Types> Infer(const VarNodes& in) const = 0;

  // The placement rule: how the inputs must lie, and how the outputs then do.
  virtual absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const = 0;

  // The gradient rule, which builds ordinary nodes. By default it refuses.
  virtual absl::StatusOr<Gradients> Gradient(const Backward& node) const;

  // If the node ends a spelled-out form of some fused operator: the first output, built with that.
  virtual Var FusePatterns(const Match& /*output*/) const { return {}; }

  // If this is a fused operator: its first output, spelled out.
  virtual Var Decompose(const std::vector<Var>& /*inputs*/) const { return {}; }

  // An operator with state stands for other nodes, params and updates. `ExpandOptimisers` adds
  // those, before any var has a shape, and returns its first output. None of the other rules is
  // then used. `reached[i]` says whether a gradient can flow from the first input back to input i.
  virtual bool HasState() const { return false; }
  virtual absl::StatusOr<Var> ExpandOptimisers(const std::vector<Var>& /*inputs*/,
                                               const std::vector<bool>& /*reached*/) const {
    return Var();
  }

  // Emits the node's instructions. By default, `LowerPiece` for each position that takes part.
  virtual void Lower(Lowering& node) const;
  virtual void LowerPiece(Piece& /*piece*/) const {}
};

// Derive an operator from this, to get `Clone`.
template <class Derived, class Base = Operator>
class Cloneable : public Base {
 public:
  std::unique_ptr<Operator> Clone() const final {
    return std::make_unique<Derived>(static_cast<const Derived&>(*this));
  }

 private:
  friend Derived;
  Cloneable() = default;
};

// `op`, with its public member `options` set.
template <class Op>
Op With(decltype(Op::options) options, Op op = Op()) {
  op.options = std::move(options);
  return op;
}

// For reading only.
Attributes AttributesOf(const Operator& op);
// " name=value" for each attribute that is set.
std::string FormatAttributes(const Operator& op);

// Adds a node and returns its first output: the body of most builder functions.
Var Apply(const Operator& op, std::initializer_list<Arg> inputs);
std::vector<Var> ApplyAll(const Operator& op, std::initializer_list<Arg> inputs);

// Checks for shape rules. `role` is what the operator calls the input.
absl::Status RequireFloat(std::string_view role, const TensorType& type);
absl::Status RequireIntegers(std::string_view role, const TensorType& type);
absl::Status RequireSameType(const VarNodes& in, int first, int second);

}  // namespace plait::internal
