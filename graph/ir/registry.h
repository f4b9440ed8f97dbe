// The operators that a graph file may name, and the rewrites that come with them.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "plait/graph/ir/graph.h"

namespace plait {

// One entry of the operator reference.
struct OperatorDescription {
  std::string name;
  std::string inputs;
  std::string attributes;  // Each attribute is listed with its default, if it has one.
  std::string summary;
};

namespace internal {

class Match;
class Operator;
struct Program;

// A fusion pattern builds a faster equivalent of a var, or returns null if it does not match.
using Pattern = Var (*)(const Match& y);
// An expansion replaces all the nodes of some operator that has no kernels, such as an optimiser.
// It runs before sizes are known, and may add params and updates.
using Expansion = absl::StatusOr<Program> (*)(Program program);

// Tells the pass that quantises weights how to do that, and where they are.
struct QuantizeRequest {
  int bits;
  std::function<absl::StatusOr<Tensor>(int param)> read;  // The tensor is dense.
  bool shapes_only;  // If this is set, the weights need not exist.
};

class Registry {
 public:
  // A new registry has only `grad`, which the passes implement.
  Registry();

  // `prototype` must have its attributes at their defaults.
  void Add(const Operator& prototype);

  // Returns a new operator with its attributes at their defaults.
  absl::StatusOr<std::unique_ptr<Operator>> Make(std::string_view name) const;

  std::vector<OperatorDescription> Describe() const;

 private:
  std::map<std::string_view, std::shared_ptr<const Operator>> prototypes_;
};

// Everything that the families of ops/ contribute.
struct Builtins {
  Registry operators;
  std::vector<Pattern> patterns;
  std::vector<Expansion> expansions;
  absl::StatusOr<Graph> (*quantize)(const Graph& graph, const QuantizeRequest& request) = nullptr;
  absl::StatusOr<Program> (*mix_precision)(Program program, std::optional<DType> half) = nullptr;
};

// ops/builtin.cc.in defines this function from the list of families.
const Builtins& GetBuiltins();

}  // namespace internal
}  // namespace plait
