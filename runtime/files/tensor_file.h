// Tensors in files: safetensors, sharded safetensors, and NumPy's .npy and .npz.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "plait/runtime/tensor.h"

namespace plait {
namespace internal {

class ByteSource;

// Where a tensor lies. `layout` is an error if Plait cannot read its type, which matters only
// to someone who asks for it.
struct StoredTensor {
  std::shared_ptr<const ByteSource> file;
  int64_t offset = 0;
  absl::StatusOr<Layout> layout;
  bool big_endian = false;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

}  // namespace internal

// The text that a safetensors file has beside its tensors.
using Metadata = std::map<std::string, std::string>;

// An open file, whose tensors are read when asked for. Errors name the file.
class TensorFile {
 public:
  // Tells the format from the contents. The one tensor of a .npy file is named "".
  static absl::StatusOr<TensorFile> Open(const std::string& path);

  std::vector<std::string> names() const;
  bool Has(std::string_view name) const { return tensors_.contains(name); }
  absl::StatusOr<Shape> ShapeOf(std::string_view name) const;
  absl::StatusOr<Tensor> Read(std::string_view name) const;
  // The same, but if the format allows, only the elements that are used are ever read. The tensor
  // must not be written to, and the file must not be changed in place while it lives.
  absl::StatusOr<Tensor> Map(std::string_view name) const;

  const Metadata& metadata() const { return metadata_; }

 private:
  absl::StatusOr<const internal::StoredTensor*> Find(std::string_view name) const;

  std::string path_;
  internal::StoredTensors tensors_;
  Metadata metadata_;
};

// The file appears complete or not at all.
absl::Status SaveSafetensors(const std::string& path, const TensorMap& tensors,
                             const Metadata& metadata = {});

// Writes NAME.npy for each tensor, all or none, and leaves other files alone. NumPy has no bf16,
// so that is saved as f32. A "/", a "%" or a control character in a name is percent-encoded.
absl::Status SaveNpyFolder(const std::string& folder, const TensorMap& tensors);

}  // namespace plait
