// Tensors in files: safetensors, sharded safetensors, and NumPy's .npy and .npz.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "plait/runtime/tensor/tensor.h"
#include "plait/runtime/tensor/tensor_writer.h"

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

// An open file, whose tensors are read when asked for. Errors name the file. Once the file has
// been changed in place, reads fail with kDataLoss.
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
  // Reads only the indices from `begin` up to `end` of its first axis.
  absl::StatusOr<Tensor> ReadRows(std::string_view name, int64_t begin, int64_t end) const;
  // False for a tensor in an archive, of which every read unpacks all that comes before.
  bool IsSeekable(std::string_view name) const;

  const Metadata& metadata() const { return metadata_; }

 private:
  absl::StatusOr<const internal::StoredTensor*> Find(std::string_view name) const;

  std::string path_;
  internal::StoredTensors tensors_;
  Metadata metadata_;
};

}  // namespace plait
