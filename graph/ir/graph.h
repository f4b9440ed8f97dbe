// Building a graph.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <source_location>
#include <string>
#include <utility>
#include <vector>

#include "plait/comm/sharding/mesh.h"
#include "plait/comm/sharding/placement.h"
#include "plait/graph/dims/dim.h"
#include "plait/runtime/tensor/tensor.h"

namespace plait {
namespace internal {
struct Program;
}

// A handle to a var node. It is valid while its graph lives, wherever that is moved.
class Var {
 public:
  Var() = default;

  explicit operator bool() const { return program_ != nullptr; }

  // These are known as soon as the var is built. A size that depends on named dims is a name or a
  // formula, which builder functions take too. If the var follows from a mistake, the shape has the
  // highest rank and unknown sizes, so that building can go on until `Compile` reports the mistake.
  DType dtype() const;
  std::vector<Dim> shape() const;

  // Gives the var the name that messages, traces and graph files use. Declared vars keep their
  // own.
  Var Named(std::string name) const;

  // The name is empty if the var has none.
  std::string name() const;
  // No other var of the same graph has this number.
  int id() const { return id_; }

  // This is for the library's own use.
  Var(internal::Program* program, int id) : program_(program), id_(id) {}
  internal::Program* program() const { return program_; }

 private:
  internal::Program* program_ = nullptr;
  int id_ = 0;
};

// Errors name the line that built a node. The file's name must outlive the graph and its sessions.
struct SourceLocation {
  SourceLocation() = default;
  SourceLocation(const char* path, int number) : file(path), line(number) {}
  SourceLocation(std::source_location call)  // NOLINT(google-explicit-constructor)
      : file(call.file_name()), line(static_cast<int>(call.line())) {}

  const char* file = "";
  int line = 0;
};

// A builder function takes a var together with the line of the call, which errors will name.
struct Arg : Var {
  // NOLINTNEXTLINE(google-explicit-constructor)
  Arg(Var var, SourceLocation call = std::source_location::current()) : Var(var), where(call) {}

  SourceLocation where;
};

struct ParamOptions {
  Placement placement;
  std::string key;              // Its name in the weights file. The default is the param's name.
  std::optional<Tensor> value;  // A scalar fills the param. See `Graph::SetWeights`.
};

// An input, a param or a state.
struct Declaration {
  // Returns whether a shell pattern matches the name or the alias, or is one of them.
  bool Matches(const std::string& pattern) const;

  std::string name;
  DType dtype;
  std::vector<Dim> shape;
  Placement placement;
  std::string key;
  std::optional<Tensor> value;
  // If an exporter made up the param's name, this is the name that it had in its framework.
  std::string alias;
  bool buffer = false;  // The param is a model's constant or statistic, which patterns leave out.
};

// An operator node. The inputs of a `grad` node are `of`, then `wrt`, then any seeds, and it has
// one output for each var of `wrt`.
struct NodeDescription {
  std::string op;  // This is the operator's name in graph files.
  std::vector<Var> inputs;
  std::vector<Var> outputs;
  std::map<std::string, std::string> attributes;  // Each value is written as in a graph file.
  bool in_loop = false;  // It is in the body of a loop, so its outputs have a value in each turn.
};

class Graph;

struct CopyOptions {
  bool unsharded = false;  // The copy has no mesh, and everything is placed on its one device.
  bool in_f32 = false;     // The copy has f32 in place of f16, bf16 and `round_x`.
  bool results = true;     // If this is false, the copy has no outputs, updates or optimisers.
  // This is called for each var but the states as soon as `copy` has it, and may add to `copy`. The
  // rest of the copy reads the var that it returns in place of `copied`.
  std::function<Var(Graph& copy, Var original, Var copied)> replace;
};

// A graph owns var nodes and operator nodes. Building reports nothing: mistakes come out of
// `Compile`, with the line that made them. One thread at a time may build a graph.
class Graph {
 public:
  explicit Graph(std::vector<MeshAxis> mesh = {});
  Graph(Graph&&) noexcept;
  Graph& operator=(Graph&&) noexcept;
  ~Graph();

  // Returns an independent graph with vars of its own. It shares only the values of params.
  Graph Copy(const CopyOptions& options = {}) const;

  // An input is fed at each run.
  Var Input(std::string name, DType dtype, std::vector<Dim> shape, Placement placement = {});
  // A param is loaded once.
  Var Param(std::string name, DType dtype, const Shape& shape, ParamOptions options = {});
  // A state stays on its devices between runs, and starts as zeros. An `append` to it writes in
  // place, and must be its only reader. `Session::NewState` makes a copy for each conversation.
  Var State(std::string name, DType dtype, std::vector<Dim> shape, Placement placement = {});
  void Output(std::string name, Var var);
  // After each run that succeeds, the param has this var's value.
  void Update(Var param, Var value);
  // Backward passes compute the values between these vars again, instead of keeping them.
  void Recompute(const std::vector<Var>& from, const std::vector<Var>& to);

  // Returns the last var that has this name. `Output` can then fetch it.
  absl::StatusOr<Var> Find(std::string_view name) const;

  // Names a tensor file. Its tensors win over the values of the params that are declared so far.
  void SetWeights(std::string path);
  // Resizes the axis, or adds it after the others.
  void SetMeshAxis(const std::string& name, int64_t size);
  // Changes how an input, a param or a state is placed.
  void SetPlacement(std::string_view name, Placement placement);
  // Calls `edit` with the name and the placement of each input, param and state.
  void EditPlacements(const std::function<void(const std::string&, Placement&)>& edit);
  // An optional input, such as one with an initializer in an ONNX model, is a param that holds its
  // default. This makes these optional inputs ones that every run is fed.
  absl::Status RequireInputs(const std::set<std::string>& names);
  // Makes runs with a larger size for the named dim an error.
  void SetMaxSize(const std::string& dim, int64_t max);

  const std::vector<MeshAxis>& mesh() const;
  const std::string& weights() const;
  const std::vector<Declaration>& inputs() const;
  const std::vector<Declaration>& params() const;
  const std::vector<Declaration>& states() const;
  const std::vector<std::string>& optional_inputs() const;
  // Gives the file of each `model` by its name. The ONNX model that the graph itself is has none.
  const std::map<std::string, std::string>& models() const;
  std::vector<std::string> outputs() const;
  std::vector<Var> output_vars() const;
  // Each node comes after the nodes that it reads.
  std::vector<NodeDescription> nodes() const;

  // Returns `known`, together with the sizes that inputs of these shapes give their named dims. It
  // is an error if a shape does not suit its input.
  absl::StatusOr<DimSizes> InferDims(const std::map<std::string, Shape>& shapes,
                                     DimSizes known = {}) const;

  // This is for the library's own use.
  internal::Program& program() const { return *program_; }

 private:
  std::unique_ptr<internal::Program> program_;
};

// Returns vector-Jacobian products, in which `seeds[i]` flows back from `of[i]`. Each result is
// typed and placed like its var in `wrt`.
std::vector<Var> grad(const std::vector<Var>& of, const std::vector<Var>& wrt,
                      const std::vector<Var>& seeds,
                      SourceLocation where = std::source_location::current());
// Returns the gradients of one scalar.
std::vector<Var> grad(Arg of, const std::vector<Var>& wrt);

}  // namespace plait
