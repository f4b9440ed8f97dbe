// Files that people have in place of the one they meant.
#pragma once

#include <cstdint>
#include <string_view>

#include <absl/status/status.h>

namespace plait::internal {

// So much of a file tells what it is.
inline constexpr int64_t kTellingBytes = 512;

// An error that says what a file with these first bytes is, if it is a Git LFS pointer, a pickle,
// a web page, a compressed archive or a download that never began. A valid safetensors file can
// start like any of them, so rule that out first.
absl::Status DiagnoseWrongFileType(std::string_view start);

}  // namespace plait::internal
