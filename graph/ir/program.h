// What a graph holds, and what the passes work on: a plain value.
#pragma once

#include <map>
#include <memory>
#include <source_location>
#include <span>
#include <string>
#include <vector>

#include "plait/comm/sharding/distribution.h"
#include "plait/graph/ir/graph.h"

namespace plait::internal {

class Operator;

using VarId = int;

struct TensorType {
  DType dtype = DType::kF32;
  Shape shape;

  int rank() const { return Count(shape); }
};

// `Specialise` fills in the type, and `Partition` the distribution.
struct VarNode : TensorType {
  std::string name;
  Distribution distribution;
};

struct Node {
  std::shared_ptr<const Operator> op;
  std::vector<VarId> inputs;
  std::vector<VarId> outputs;  // Those that the user sees, then those saved for the gradient.
  std::source_location where;  // Line 0 if it came from a file.
  // For a node that a pass made: what to call it, in terms of the user's nodes.
  std::shared_ptr<const std::string> purpose;
  bool backward = false;  // Whether a gradient rule built it.
};

struct Program {
  static constexpr int kMaxNodes = 1'000'000;

  // Inputs or params, and their vars.
  struct Sources {
    std::vector<Declaration> declared;
    std::vector<VarId> vars;
  };

  struct Output {
    std::string name;
    VarId var;
  };

  struct Update {
    int param;  // Indexes `params`.
    VarId var;
  };

  // The nodes that depend on some of `from` and lead to some of `to`.
  struct Span {
    std::vector<VarId> from;
    std::vector<VarId> to;
  };

  std::vector<MeshAxis> mesh;
  std::string weights;
  // So many params were declared before the weights were named, and give way to them.
  int overridden_params = 0;
  DimSizes max_sizes;
  Sources inputs;
  Sources params;
  // The inputs that have a default. Each is a param or was folded into the nodes.
  std::vector<std::string> optional_inputs;
  std::vector<VarNode> vars;
  std::vector<Node> nodes;  // Each after those that it reads.
  std::vector<Output> outputs;
  std::vector<Update> updates;
  std::vector<Span> recomputed;
  // So many params and updates, the last ones, are those that optimisers were unfolded into.
  int optimiser_params = 0;
  int optimiser_updates = 0;
  bool applies_updates = true;  // If not, other runs still change those params.
  // For inputs that a run is fed as pieces of its caller's choosing.
  std::map<VarId, Distribution> fed_as;

  absl::Status status;  // The first mistake made in building.
  // Once specialised, a node gets its types as it is added, so gradient rules can see shapes.
  bool specialised = false;

  VarId NewVar(std::string name = "");
  VarId Declare(Sources& sources, Declaration declaration);
  // Its index among the params, or -1.
  int ParamOf(VarId var) const;

  // The params that the graph itself declares, without the optimisers' state.
  int own_params() const { return Count(params.vars) - optimiser_params; }

  // What a run computes: the outputs, then the updates.
  std::vector<VarId> Results() const;
  // Has the outputs, updates and spans refer to `replacement[var]` in place of each var.
  void Redirect(std::span<const VarId> replacement);

  // "probs (softmax)", with the source line if there is one.
  std::string Label(const Node& node) const;
  // The var's name, or "%id".
  std::string NameOf(VarId var) const;

  // Applies the node's shape rule.
  absl::Status Infer(const Node& node);
};

// Some of a program's vars, such as a node's inputs.
class VarNodes {
 public:
  VarNodes(const Program& program, std::span<const VarId> ids) : program_(program), ids_(ids) {}

  int size() const { return Count(ids_); }
  const VarNode& operator[](int index) const { return program_.vars[ids_[index]]; }
  std::string NameOf(int index) const { return program_.NameOf(ids_[index]); }

 private:
  const Program& program_;
  std::span<const VarId> ids_;
};

// Adds a node to `program`, or else to the graph of its inputs, and returns all its outputs.
std::vector<Var> AddNode(std::shared_ptr<const Operator> op, std::span<const Var> inputs,
                         std::source_location where, Program* program = nullptr);

// The type of a var of a specialised program.
TensorType TypeOf(Var var);

// One line for each node, with whatever the passes have worked out.
std::string Listing(const Program& program);

}  // namespace plait::internal
