// Reads an inference request of the Open Inference Protocol, with Triton's binary tensors.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "plait/plait.h"

namespace plait::serve {

// Describes a model's inputs and outputs. A size that may differ between requests is -1.
struct Signature {
  struct Port {
    std::string name;
    DType dtype;
    Shape shape;
  };

  // `fixed` sizes the dims that may not differ.
  static Signature Of(const Graph& graph, const DimSizes& fixed);

  std::vector<Port> inputs;
  std::vector<Port> optional;    // These inputs have defaults, which a request may replace.
  std::set<std::string> folded;  // The defaults of these have become part of the graph.
  std::vector<Port> outputs;
};

// A request is read in two stages, so that its tensors' memory can be reserved in between.
struct Inference {
  struct Input {
    std::string name;
    DType dtype;
    Shape shape;
    std::string_view data;  // This lies in the body.
    bool binary;
  };
  struct Output {
    std::string name;
    bool binary;
  };

  // `json_length` is the value of the header `kJsonLength`.
  static Inference Read(const Signature& model, std::string_view body,
                        const std::optional<std::string>& json_length);

  // Returns the memory that the id and the result of `ReadTensors` take.
  int64_t bytes() const;
  TensorMap ReadTensors() const;

  std::optional<std::string> id;
  std::vector<Input> inputs;
  std::set<std::string> optional;  // It feeds these optional inputs.
  std::vector<Output> outputs;
};

}  // namespace plait::serve
