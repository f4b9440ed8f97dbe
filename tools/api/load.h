// Opens graph files and ONNX models, and the models that graph files name.
#pragma once

#include <string>
#include <vector>

#include "plait/graph/file/graph_file.h"

namespace plait::internal {

class Loader {
 public:
  explicit Loader(const Registry& operators) : operators_(operators) {}

  // Errors name the file.
  absl::StatusOr<Graph> Load(const std::string& path);
  // The result knows its file, and its params hold the values that its weights have.
  absl::StatusOr<Graph> LoadModel(const std::string& path);

  ReadContext context() {
    return {operators_, [this](const std::string& path) { return LoadModel(path); }};
  }

 private:
  const Registry& operators_;
  std::vector<std::string> open_;  // Each of these files names the next.
};

}  // namespace plait::internal
