// Tensors in files: safetensors, sharded safetensors, and NumPy's .npy and .npz.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "plait/runtime/tensor/tensor.h"
#include "plait/runtime/tensor/tensor_writer.h"

namespace plait {
namespace internal {

class ByteSource;

// This says where a tensor is stored. `layout` is an error if Plait cannot read its type, which
// matters only to a caller that asks for the tensor.
struct StoredTensor {
  std::shared_ptr<const ByteSource> file;
  int64_t offset = 0;
  absl::StatusOr<Layout> layout;
  bool big_endian = false;
};

using StoredTensors = std::map<std::string, StoredTensor, std::less<>>;

}  // namespace internal

// These are the parts of a tensor that a reader needs. Without a value, it needs the whole tensor.
using TensorParts = std::optional<std::set<internal::Box>>;

// The tensors of an open file are read on demand. Errors name the file. Once the file has
// been changed in place, reads fail with kDataLoss.
class TensorFile {
 public:
  // Tells the format from the contents. The one tensor of a .npy file is named "".
  static absl::StatusOr<TensorFile> Open(const std::string& path);

  std::vector<std::string> names() const;
  bool Has(std::string_view name) const { return tensors_.contains(name); }
  absl::StatusOr<Shape> ShapeOf(std::string_view name) const;
  // Elements outside `parts` may be left as zeros, which cost neither reading nor memory.
  absl::StatusOr<Tensor> Read(std::string_view name, const TensorParts& parts = {}) const;
  // This is internal. It reads a whole tensor that, if it has this dtype, will be kept as weights.
  absl::StatusOr<Tensor> ReadWeights(std::string_view name, DType dtype) const;
  // Reads only the indices from `begin` up to `end` of its first axis. `parts` count from `begin`.
  absl::StatusOr<Tensor> ReadRows(std::string_view name, int64_t begin, int64_t end,
                                  const TensorParts& parts = {}) const;
  // This is false for a tensor in an archive, where each read unpacks all that comes before it.
  bool IsSeekable(std::string_view name) const;

  const Metadata& metadata() const { return metadata_; }

 private:
  absl::StatusOr<const internal::StoredTensor*> Find(std::string_view name) const;

  std::string path_;
  internal::StoredTensors tensors_;
  Metadata metadata_;
};

}  // namespace plait
