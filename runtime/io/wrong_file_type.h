// Recognising the files that users often give by mistake.
#pragma once

#include <cstdint>
#include <string_view>

#include <absl/status/status.h>

namespace plait::internal {

// So many bytes at the start of a file identify its type.
inline constexpr int64_t kTellingBytes = 512;

// Returns an error if a file with these first bytes is a Git LFS pointer, a pickle, a web page, a
// compressed archive or a download that never began. A valid safetensors file can start like any of
// them, so rule that out first.
absl::Status DiagnoseWrongFileType(std::string_view start);

}  // namespace plait::internal
