// A program is what a graph holds and what the passes work on. It is a plain value.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "plait/comm/sharding/distribution.h"
#include "plait/graph/dims/dim_expr.h"
#include "plait/graph/ir/graph.h"

namespace plait::internal {

class Operator;

using VarId = int;

struct TensorType {
  DType dtype = DType::kF32;
  Shape shape;

  int rank() const { return Count(shape); }
};

// A var has its dtype from the start. `Specialise` fills in the shape, and `Partition` the
// distribution.
struct VarNode : TensorType {
  std::string name;
  Distribution distribution;
  // The shape in terms of named dims. It is null if the var follows from a mistake, or if it was
  // added to a specialised program.
  std::shared_ptr<const DimExprs> symbolic_shape;
};

struct Node {
  // `reads` comes from `Program::CountReads`.
  bool IsComputed(std::span<const int> reads) const;
  // Returns whether the node was added together with the var `first`, or later.
  bool IsFrom(VarId first) const { return !outputs.empty() && outputs[0] >= first; }

  std::shared_ptr<const Operator> op;
  std::vector<VarId> inputs;
  std::vector<VarId> outputs;  // The user's outputs come before those saved for the gradient.
  SourceLocation where;        // The line is 0 if the node came from a file.
  // If a pass made the node, this describes it in terms of the user's nodes.
  std::shared_ptr<const std::string> purpose;
  bool backward = false;  // This is set if a gradient rule built the node.
  // Loops are numbered from 1. The nodes of one are neighbours, and run once for each micro-batch.
  int loop = 0;
};

struct Program {
  static constexpr int kMaxNodes = 1'000'000;

  // Inputs, params or states, and their vars.
  struct Sources {
    bool Has(VarId var) const { return std::ranges::binary_search(vars, var); }

    std::vector<Declaration> declared;
    std::vector<VarId> vars;
  };

  struct Output {
    std::string name;
    VarId var;
  };

  struct Update {
    int param;  // This is an index into `params`.
    VarId var;
  };

  // A span holds the nodes that depend on some var of `from` and lead to some var of `to`.
  struct Span {
    std::vector<VarId> from;
    std::vector<VarId> to;
  };

  std::vector<MeshAxis> mesh;
  std::string weights;
  // This many params were declared before the weights were named. The weights override their
  // values.
  int overridden_params = 0;
  DimSizes max_sizes;
  Sources inputs;
  Sources params;
  Sources states;
  // These inputs have a default. Each is a param or was folded into the nodes.
  std::vector<std::string> optional_inputs;
  // These initializers of an imported model became part of the nodes, so weights cannot change
  // them.
  TensorMap folded;
  // The exporter computed these constants from these params, or from unnamed ones under "".
  std::multimap<std::string, std::string> constants_from;
  std::map<std::string, std::string> models;  // `Graph::models` describes this.
  // Patterns matched these params, but left them out for these reasons.
  std::map<std::string, std::string_view> left_out;
  std::vector<VarNode> vars;
  std::vector<Node> nodes;  // Each node comes after the nodes that it reads.
  std::vector<Output> outputs;
  std::vector<Update> updates;
  std::vector<Span> recomputed;
  // This many params and updates, at the ends of their lists, were added by optimisers.
  int optimiser_params = 0;
  int optimiser_updates = 0;
  bool applies_updates = true;  // Even if this is false, other runs still change those params.
  // These inputs are fed as pieces, in a distribution that the caller chose.
  std::map<VarId, Distribution> fed_as;
  // These params are stored split over `dp`, and are read in the placement that they had before.
  std::map<VarId, Placement> fully_sharded;
  int64_t micro_batch = 0;    // A micro-batch has this many rows, unless it is 0.
  int micro_batches = 1;      // `CutIntoMicroBatches` sets this number of turns for every loop.
  bool reproducible = false;  // Every mesh must give the bits of one device.

  absl::Status status;  // This holds the first mistake made in building.
  // Once this is set, shape rules read and write shapes in numbers.
  bool specialised = false;

  VarId NewVar(std::string name = "");
  VarId Declare(Sources& sources, Declaration declaration);
  // Returns the var's index among the params, or kNone.
  int ParamOf(VarId var) const;
  // Returns whether a tensor in the weights wins over the param's value, whoever saved the weights.
  bool WeightsOverride(int param) const;
  // Nothing may read or update the param.
  void RemoveParam(int index);
  std::array<Sources*, 3> AllSources() { return {&inputs, &params, &states}; }
  std::array<const Sources*, 3> AllSources() const { return {&inputs, &params, &states}; }
  // Returns "input", "param" or "state".
  std::string_view RoleOf(const Sources& sources) const;
  // Returns whether the node changes its first input in place. Every run computes such a node.
  bool WritesState(const Node& node) const;

  // Counts the params that the graph itself declares, without the optimisers' state.
  int own_params() const { return Count(params.vars) - optimiser_params; }

  std::vector<std::string> OutputNames() const;
  // Returns the vars that a run computes: the outputs, the updates and the new states.
  std::vector<VarId> Results() const;
  // Returns, for each var, whether some result depends on it.
  std::vector<bool> LiveVars() const;
  // Returns, for each var, how often its value is read in computing `results`, counting each of
  // those once. A live node may only lend its type and distribution, and then it is not computed.
  std::vector<int> CountReads(std::span<const VarId> results) const;
  // Makes the outputs, updates and spans refer to `replacement[var]` in place of each var.
  void Redirect(std::span<const VarId> replacement);

  // Returns a label such as "probs (softmax)", with the source line if there is one.
  std::string Label(const Node& node) const;
  // Returns the var's name, or "%id" if it has none.
  std::string NameOf(VarId var) const;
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
                         SourceLocation where, Program* program = nullptr);

// Returns the type of a var of a specialised program.
TensorType TypeOf(Var var);

// Returns one line for each node, with whatever the passes have worked out.
std::string Listing(const Program& program);

}  // namespace plait::internal
