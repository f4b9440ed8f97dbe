#include "plait/runtime/files/tensor_file.h"

#include <algorithm>
#include <bit>

#include <absl/strings/match.h>

#include "plait/runtime/files/formats.h"
#include "plait/runtime/files/impostor.h"
#include "plait/runtime/status.h"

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
  if (!zip || !absl::StrContains(start, ".npy")) ABSL_RETURN_IF_ERROR(RefuseImpostor(start));
  if (zip) return ListNpz(file);
  if (path.ends_with(".json") || start.starts_with('{')) return ListShards(*file);
  ABSL_RETURN_IF_ERROR(file->Require(kShortestFile));
  return BadInput("this is neither safetensors nor an index of them, a .npy or a .npz file");
}

absl::StatusOr<Tensor> Load(const StoredTensor& stored, const Layout& layout) {
  ABSL_ASSIGN_OR_RETURN(const Tensor tensor, Tensor::Allocate(layout.dtype, layout.shape));
  ABSL_RETURN_IF_ERROR(stored.file->Read(stored.offset, layout.bytes(), tensor.data()));
  const int64_t width = SizeOf(layout.dtype);
  for (int64_t at = 0; stored.big_endian && at < layout.bytes(); at += width) {
    std::reverse(tensor.data() + at, tensor.data() + at + width);
  }
  return tensor.View(layout);
}

}  // namespace

absl::Status AppendElements(const OutputFile& file, const Tensor& tensor, DType dtype) {
  ABSL_ASSIGN_OR_RETURN(const Tensor dense, tensor.To(dtype));
  return file.Append({dense.data<char>(), static_cast<size_t>(dense.layout().bytes())});
}

}  // namespace internal

using internal::StoredTensor;
using internal::Within;

absl::StatusOr<TensorFile> TensorFile::Open(const std::string& path) {
  TensorFile file;
  file.path_ = path;
  ABSL_ASSIGN_OR_RETURN(
      file.tensors_,
      Within(path, internal::Guarded([&] { return internal::List(path, file.metadata_); })));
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
    return Within(path_, internal::UnknownName("tensor", name, known));
  }
  ABSL_RETURN_IF_ERROR(Within(path_, Within(name, found->second.layout.status())));
  return &found->second;
}

absl::StatusOr<Shape> TensorFile::ShapeOf(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* stored, Find(name));
  return stored->layout->shape;
}

absl::StatusOr<Tensor> TensorFile::Read(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* stored, Find(name));
  return Within(stored->file->path(), internal::Load(*stored, *stored->layout));
}

absl::StatusOr<Tensor> TensorFile::Map(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* stored, Find(name));
  const internal::Layout& layout = *stored->layout;
  if (stored->big_endian || stored->offset % SizeOf(layout.dtype) != 0) return Read(name);
  std::shared_ptr<void> pages = stored->file->Map(stored->offset, layout.bytes());
  return pages == nullptr ? Read(name) : Tensor::Share(std::move(pages), layout);
}

}  // namespace plait
