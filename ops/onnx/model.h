// An ONNX model as plain data. A library of its own fills this in, so that only a process that
// opens a model gets protobuf, which may clash with the host's.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace plait::internal::onnx {

struct StoredValue {
  std::string name;
  int type = 0;  // A TensorProto.DataType.
  std::vector<int64_t> shape;
  std::shared_ptr<std::string> bytes;
  std::map<std::string, std::string> external;  // This says where the bytes are instead.
};

// It is empty for a graph, and for the kinds that no supported operator has.
using AttributeValue = std::variant<std::monostate, int64_t, double, std::string, StoredValue,
                                    std::vector<int64_t>, std::vector<double>>;

struct ModelGraph;

struct ModelNode {
  std::string op;  // Its domain and a dot come first, unless that is ONNX's own.
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  std::map<std::string, AttributeValue, std::less<>> attributes;
  std::vector<ModelGraph> subgraphs;
  std::string scopes;  // PyTorch's newer exporter lists the modules that the node is in here.
};

struct ModelInput {
  using Axis = std::variant<std::monostate, int64_t, std::string>;

  std::string name;
  int type = 0;
  std::optional<std::vector<Axis>> shape;
};

struct ModelGraph {
  std::string attribute;  // A subgraph is the value of this attribute of its node.
  std::vector<ModelInput> inputs;
  std::vector<StoredValue> initializers;
  std::vector<ModelNode> nodes;
  std::vector<std::string> outputs;
  std::string signature;  // PyTorch's newer exporter tells its parameters from its buffers here.
  // For each value that it computed in advance, it lists those that went into it here.
  std::map<std::string, std::string> folded_from;
};

struct Model : ModelGraph {
  int64_t opset = 0;
};

// Fills a buffer with up to so many bytes, and returns their count: 0 at the end, -1 on an error.
using ByteSource = std::function<int(void*, int)>;

// Returns false if the bytes are not a model. The name changes with the structs above.
extern "C" bool PlaitParseOnnx3(const ByteSource& source, Model& model);

// Takes so many bytes, and returns false on an error.
using ByteSink = std::function<bool(const void*, int)>;

// Copies a model, with whatever `edit` leaves as the bytes or the external place of each
// initializer and constant of numbers. Returns false if any of the three fails.
extern "C" bool PlaitEditOnnx1(const ByteSource& source,
                               const std::function<bool(std::vector<StoredValue>&)>& edit,
                               const ByteSink& sink);

}  // namespace plait::internal::onnx
