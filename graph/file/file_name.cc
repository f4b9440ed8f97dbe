#include "plait/graph/file/file_name.h"

#include <filesystem>

#include <absl/strings/match.h>

#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::Status CheckFileName(const std::string& path, std::string_view extension, OnLink on_link) {
  std::error_code error;
  const bool follows = on_link == OnLink::kFollow && std::filesystem::is_symlink(path, error);
  const std::string target = follows ? std::filesystem::canonical(path, error).string() : "";
  // Exporters give a model's external data the second or the third of these endings.
  for (const std::string_view other :
       {".onnx", ".onnx_data", ".onnx.data", ".json", ".npy", ".npz", ".safetensors"}) {
    if (other == extension) continue;
    const auto refuse = [&](const std::string& where, std::string_view advice) {
      return BadInput(where, ": it would be a ", extension.substr(1), " file, not ", other, "; ",
                      advice);
    };
    if (absl::EndsWithIgnoreCase(path, other)) {
      return refuse(path, absl::StrCat("give it a name that ends in ", extension));
    }
    if (absl::EndsWithIgnoreCase(target, other)) {
      return refuse(absl::StrCat(path, " is a link to ", target), "choose another name");
    }
  }
  return absl::OkStatus();
}

}  // namespace plait::internal
