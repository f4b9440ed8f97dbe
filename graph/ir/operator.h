// The operator interface. docs/adding-an-operator.md walks through it.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "plait/graph/ir/attribute.h"
#include "plait/graph/ir/lowering.h"
#include "plait/graph/ir/program.h"
#include "plait/graph/ir/shape_rule.h"
#include "plait/graph/ir/sharding_rule.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

// What an operator computes, for the analyses and patterns that need more than its sharding rule.
// An operator that declares a kind must have the inputs and attributes that are named here.
enum class Kind : uint8_t {
  kOther,
  kLiteral,    // The result is the attribute `value`.
  kSize,       // The result is the size of the attribute `dim`.
  kIota,       // The result counts from 0 up to the attribute `stop`.
  kAdd,        // a + b
  kSubtract,   // a - b
  kMultiply,   // a * b
  kSelect,     // condition ? a : b
  kIdentity,   // The result is x, perhaps in another placement.
  kCast,       // The result is x in another dtype.
  kReshape,    // The result has the elements of x in the same row-major order.
  kBroadcast,  // The result repeats x.
  kTranspose,  // Axis i of the result is axis `perm[i]` of x.
  kSlice,      // The result is a run of x along `axis`, from `start`.
  kConcat,     // The result is the inputs side by side along `axis`.
  kAppend,     // The result is the first input with some rows replaced, in place if that is state.
  kGather,     // The result is the entries of a table at some ids, along `axis`.
  kPick,       // Each element of the result is some element of x.
  kMatMul,     // The result is a product of two tensors, summed over the axis that it lacks.
  kQuantizedMatMul,  // The same, where the inputs after the first are the parts of a matrix.
  kAttention,        // The first three inputs are [batch, heads, sequence, features].
  kConvolution,      // The second input is the weights that slide over the first.
  kOptimiser,        // The node stands for updates of params, which `ExpandOptimisers` builds.
};

// An operator's name and traits. The name is for files and messages, and no pass compares it.
struct OperatorInfo {
  static constexpr int kOnePerInput = -1;

  struct Range {
    int begin = 0;
    int end = 0;
  };

  std::string_view name;
  // "x, mask?" means one or two inputs. "x..." and "like, terms?..." both mean one or more.
  std::string_view inputs;
  std::string_view summary;
  Kind kind = Kind::kOther;
  int outputs = 1;
  int saved_outputs = 0;  // These follow the other outputs, and only the gradient rule sees them.
  Range unread_inputs;    // These give only their type and distribution, not their values.
  bool stops_gradient = false;
  // The operator multiplies matrices. Under `SessionOptions::precision`, it gets this many of its
  // first inputs in the half type.
  int half_inputs = 0;

  absl::Status CheckInputCount(int count) const;
  int OutputCount(int count) const { return outputs == kOnePerInput ? count : outputs; }
  bool Reads(int input) const { return input < unread_inputs.begin || input >= unread_inputs.end; }
  bool PassesGradientTo(int input) const { return !stops_gradient && Reads(input); }
};

// A gradient rule builds from these vars. `grads[i]` is the gradient of output i. It is null if
// nothing depends on that output, but at least one gradient is not null.
struct Backward {
  std::vector<Var> inputs;
  std::vector<Var> outputs;
  std::vector<Var> grads;
};

// The gradient of each input, which is null or left out if the input has none. The gradients that
// nobody asked for are dropped.
using Gradients = std::vector<Var>;

// An operator with its attributes. It is immutable once it is in a node.
class Operator {
 public:
  virtual ~Operator() = default;
  virtual std::unique_ptr<Operator> Clone() const = 0;

  virtual OperatorInfo info() const = 0;
  // The list must hold all that affects the result, because nodes that agree on it are merged.
  virtual Attributes attributes() { return {}; }

  // The shape rule checks the inputs and the attributes, and returns the type of each output. The
  // other rules see only nodes that passed it, and their sizes and dims are all numbers.
  virtual absl::StatusOr<Types> Infer(const ShapeContext& in) const = 0;

  // The sharding rule says how the inputs must be placed, and how the outputs then are. By
  // default, no axis is split.
  virtual absl::StatusOr<ShardingChoice> Place(const ShardingContext& node) const;

  // The gradient rule builds ordinary nodes. By default, it refuses.
  virtual absl::StatusOr<Gradients> Gradient(const Backward& node) const;

  // The cost rule estimates the multiply-adds, or like steps, of an operator whose work grows
  // faster than its tensors. It gets the shapes of the inputs and of the first output.
  virtual double MultiplyAdds(std::span<const Shape> /*in*/, const Shape& /*out*/) const {
    return 0;
  }

  // A fused operator builds its first output from simpler operators here. The others return null.
  virtual Var Decompose(const std::vector<Var>& /*inputs*/) const { return {}; }

  // Emits the node's instructions. By default, it calls `LowerPiece` for each mesh position that
  // holds the first output.
  virtual void Lower(Lowering& node) const;
  virtual void LowerPiece(Piece& /*piece*/) const {}
};

// An operator derives from this class to get `Clone`.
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

// Returns `op` with its public member `options` set.
template <class Op>
Op With(decltype(Op::options) options, Op op = Op()) {
  op.options = std::move(options);
  return op;
}

inline constexpr int64_t kStepsPerExponential = 16;
// Returns `each` steps for every element of a shape, which may be more than an integer holds.
inline double StepsFor(const Shape& shape, int64_t each = 1) {
  return static_cast<double>(ElementCount(shape)) * static_cast<double>(each);
}

// The caller must not write through the pointers in the result.
Attributes AttributesOf(const Operator& op);
// Returns the value of an attribute that the operator is known to have.
template <class T>
const T& AttributeOf(const Operator& op, std::string_view name) {
  const Attributes attributes = AttributesOf(op);
  return *std::get<T*>(std::ranges::find(attributes, name, &Attribute::name)->field);
}
// Returns " name=value" for each attribute that is set.
std::string FormatAttributes(const Operator& op);

// Adds a node and returns its first output, which is all that most builder functions do.
Var Apply(const Operator& op, std::initializer_list<Arg> inputs);
std::vector<Var> ApplyAll(const Operator& op, std::initializer_list<Arg> inputs);

}  // namespace plait::internal
