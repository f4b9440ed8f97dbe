// The messages of the Open Inference Protocol, with Triton's extension for binary tensors.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "plait/plait.h"
#include "plait/tools/serve/http.h"

namespace plait::serve {

struct Inference {
  struct Output {
    std::string name;
    bool binary;
  };

  std::optional<std::string> id;
  TensorRefs inputs;
  std::vector<Output> outputs;
};

// `json_length` is the value of the header `kJsonLength`.
absl::StatusOr<Inference> ReadInference(const Session& session, std::string_view body,
                                        const std::optional<std::string>& json_length);

absl::StatusOr<Response> WriteOutputs(const std::string& model, const Inference& inference,
                                      const TensorMap& outputs);

// A size that may differ between requests is -1. `fixed` sizes the dims that may not.
std::string DescribeModel(const std::string& model, const Session& session, const DimSizes& fixed);

// Returns the protocol's name for a dtype, such as "FP32".
std::string_view Datatype(DType dtype);

}  // namespace plait::serve
