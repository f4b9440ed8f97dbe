// Importing ONNX models. docs/onnx.md says what is supported.
#pragma once

#include <string>
#include <string_view>

#include "plait/graph/ir/graph.h"

namespace plait::internal::onnx {

// A model starts with its version, which is the integer field 1.
inline bool IsModel(std::string_view bytes) { return bytes.starts_with('\x08'); }

// It judges by the name, or else by the first byte.
bool IsModelFile(const std::string& path);

// The params hold their values.
absl::StatusOr<Graph> ReadModel(const std::string& path);
absl::StatusOr<Graph> ParseModel(std::string_view bytes);

}  // namespace plait::internal::onnx
