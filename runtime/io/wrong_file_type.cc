#include "plait/runtime/io/wrong_file_type.h"

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>

#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::Status DiagnoseWrongFileType(std::string_view start) {
  start = start.substr(0, kTellingBytes);
  if (start.empty()) return BadInput("the file is empty; if it is a download, that failed");
  if (start.find_first_not_of('\0') == std::string_view::npos) {
    return BadInput("the file starts with nothing but zeros, like a download that is unfinished");
  }
  if (start.starts_with("version https://git-lfs")) {
    return BadInput("this is a Git LFS pointer, not the file itself; run `git lfs pull`");
  }
  constexpr std::string_view kUnsafe =
      ", which Plait does not read, since that could run any code; save its tensors as safetensors";
  if (start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5) {
    return BadInput("this is a Python pickle", kUnsafe);
  }
  // PyTorch pads the header of each entry with a field "FB" full of Zs.
  if (start.starts_with("PK\x03\x04") &&
      (absl::StrContains(start, "/data.pkl") ||
       (absl::StrContains(start, "FB") && absl::StrContains(start, "ZZZZ")))) {
    return BadInput("this is a PyTorch checkpoint, a zipped pickle", kUnsafe);
  }
  if (start.starts_with("\x1F\x8B")) return BadInput("this is a gzip archive; unpack it first");
  const std::string_view text = absl::StripLeadingAsciiWhitespace(start);
  if (absl::StartsWithIgnoreCase(text, "<!doctype html") ||
      absl::StartsWithIgnoreCase(text, "<html")) {
    return BadInput("this is a web page, not the file itself; download that from its direct link");
  }
  return absl::OkStatus();
}

}  // namespace plait::internal
