#include "plait/runtime/tensor/tensor_file.h"

#include <algorithm>
#include <bit>
#include <utility>

#include <absl/strings/match.h>

#include "plait/runtime/base/status.h"
#include "plait/runtime/io/wrong_file_type.h"
#include "plait/runtime/tensor/formats.h"

namespace plait {
namespace internal {
namespace {

static_assert(std::endian::native == std::endian::little);

absl::StatusOr<StoredTensors> List(const std::string& path, Metadata& metadata) {
  constexpr int64_t kShortestFile = 10;  // Safetensors, with no tensors.
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const InputFile> file, InputFile::Open(path));
  ABSL_ASSIGN_OR_RETURN(const std::string start, file->ReadStart());
  if (start.starts_with(kNpyMagic)) {
    ABSL_ASSIGN_OR_RETURN(StoredTensor stored, LocateNpy(file));
    return StoredTensors{{"", std::move(stored)}};
  }
  if (StartsSafetensors(start)) return ListSafetensors(file, metadata);
  // An array may hold any bytes, so the name of an archive's first entry decides.
  const bool zip = start.starts_with("PK\x03\x04") || start.starts_with("PK\x05\x06");
  if (!zip || !absl::StrContains(start, ".npy")) ABSL_RETURN_IF_ERROR(DiagnoseWrongFileType(start));
  if (zip) return ListNpz(file);
  if (path.ends_with(".json") || start.starts_with('{')) return ListShards(*file);
  ABSL_RETURN_IF_ERROR(file->Require(kShortestFile));
  return BadInput("this is neither safetensors nor an index of them, a .npy or a .npz file");
}

// Reads `part`, which is the stored layout or a range of its first axis.
absl::StatusOr<Tensor> Load(const StoredTensor& stored, Layout part) {
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(part.dtype, part.shape));
  if (tensor.size() == 0 && stored.layout->size() > 0) return tensor;
  const int64_t width = SizeOf(part.dtype);
  const int64_t first = stored.offset + std::exchange(part.offset, 0) * width;
  if (part.shape == stored.layout->shape || stored.layout->IsDense()) {
    ABSL_RETURN_IF_ERROR(stored.file->Read(first, part.bytes(), tensor.data()));
  } else {
    // In Fortran order, every column has a run of these rows.
    const int64_t rows = part.shape[0];
    const int64_t all_rows = stored.layout->shape[0];
    for (int64_t column = 0; column < part.size() / rows; ++column) {
      ABSL_RETURN_IF_ERROR(stored.file->Read(first + column * all_rows * width, rows * width,
                                             tensor.data() + column * rows * width));
    }
    for (int axis = 1; axis < part.rank(); ++axis) {
      part.strides[axis] = part.strides[axis] / all_rows * rows;
    }
  }
  for (int64_t at = 0; stored.big_endian && at < part.bytes(); at += width) {
    std::reverse(tensor.data() + at, tensor.data() + at + width);
  }
  return tensor.View(std::move(part));
}

}  // namespace
}  // namespace internal

using internal::Annotate;
using internal::StoredTensor;

absl::StatusOr<TensorFile> TensorFile::Open(const std::string& path) {
  TensorFile file;
  file.path_ = path;
  ABSL_ASSIGN_OR_RETURN(file.tensors_, Annotate(path, internal::CatchExceptions([&] {
                                                  return internal::List(path, file.metadata_);
                                                })));
  return file;
}

std::vector<std::string> TensorFile::names() const {
  std::vector<std::string> all;
  all.reserve(tensors_.size());
  for (const auto& [name, stored] : tensors_) all.push_back(name);
  return all;
}

absl::StatusOr<const StoredTensor*> TensorFile::Find(std::string_view name) const {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    const std::vector<std::string> all = names();
    const std::vector<std::string_view> known(all.begin(), all.end());
    return Annotate(path_, internal::UnknownName("tensor", name, known));
  }
  ABSL_RETURN_IF_ERROR(Annotate(path_, Annotate(name, found->second.layout.status())));
  return &found->second;
}

absl::StatusOr<Shape> TensorFile::ShapeOf(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* stored, Find(name));
  return stored->layout->shape;
}

absl::StatusOr<Tensor> TensorFile::Read(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* stored, Find(name));
  return Annotate(stored->file->path(), internal::Load(*stored, *stored->layout));
}

absl::StatusOr<Tensor> TensorFile::ReadRows(std::string_view name, int64_t begin,
                                            int64_t end) const {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* stored, Find(name));
  const internal::Layout& layout = *stored->layout;
  if (layout.rank() == 0 || begin < 0 || begin > end || end > layout.shape[0]) {
    return internal::BadInput(path_, ": ", name, ": ", ToString(layout.shape), " has no rows from ",
                              begin, " up to ", end);
  }
  return Annotate(stored->file->path(),
                  internal::Load(*stored, layout.Slice(0, begin, end - begin)));
}

bool TensorFile::IsSeekable(std::string_view name) const {
  const absl::StatusOr<const StoredTensor*> stored = Find(name);
  return stored.ok() && (*stored)->file->seekable();
}

absl::StatusOr<Tensor> TensorFile::Map(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* stored, Find(name));
  const internal::Layout& layout = *stored->layout;
  if (stored->big_endian || stored->offset % SizeOf(layout.dtype) != 0) return Read(name);
  std::shared_ptr<void> pages = stored->file->Map(stored->offset, layout.bytes());
  return pages == nullptr ? Read(name) : Tensor::Share(std::move(pages), layout);
}

}  // namespace plait
