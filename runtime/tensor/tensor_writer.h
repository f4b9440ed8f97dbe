// Saving tensors: whole, or a part at a time.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "plait/runtime/io/on_link.h"
#include "plait/runtime/tensor/tensor.h"

namespace plait {

// A safetensors file has this text beside its tensors.
using Metadata = std::map<std::string, std::string>;

// A writer saves tensors that need never be in memory whole. It reserves their room at the start,
// and they appear only at `Commit`. It must stay on one thread. Errors name the path.
class TensorWriter {
 public:
  struct Entry {
    DType dtype;
    Shape shape;
  };
  using Entries = std::map<std::string, Entry, std::less<>>;

  static absl::StatusOr<TensorWriter> Safetensors(const std::string& path, const Entries& entries,
                                                  const Metadata& metadata = {},
                                                  OnLink on_link = OnLink::kFollow);
  // The folder is the same as `SaveNpyFolder` writes.
  static absl::StatusOr<TensorWriter> NpyFolder(const std::string& folder, const Entries& entries);
  // Returns the name of a tensor's file in such a folder.
  static std::string NpyName(std::string_view name);

  TensorWriter(TensorWriter&&) noexcept;
  TensorWriter& operator=(TensorWriter&&) noexcept;
  ~TensorWriter();

  // Writes the next slice along `axis` of that tensor. All its slices must be along one axis.
  absl::Status Append(std::string_view name, const Tensor& slice, int axis = 0);
  // It fails unless every tensor is complete.
  absl::Status Commit() &&;

 private:
  struct State;

  explicit TensorWriter(const std::string& path);

  std::unique_ptr<State> state_;
};

// The file appears complete or not at all.
absl::Status SaveSafetensors(const std::string& path, const TensorMap& tensors,
                             const Metadata& metadata = {}, OnLink on_link = OnLink::kFollow);

// Writes NAME.npy for each tensor, all or none, and leaves other files alone. NumPy has no bf16,
// so that is saved as f32. A "/", a "%" or a control character in a name is percent-encoded.
absl::Status SaveNpyFolder(const std::string& folder, const TensorMap& tensors);

}  // namespace plait
