#include "plait/runtime/tensor/tensor_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <utility>

#include <absl/strings/match.h>

#include "plait/runtime/base/status.h"
#include "plait/runtime/io/wrong_file_type.h"
#include "plait/runtime/tensor/formats.h"
#include "plait/runtime/tensor/weight_memory.h"

namespace plait {
namespace internal {
namespace {

static_assert(std::endian::native == std::endian::little);

absl::StatusOr<StoredTensors> List(const std::string& path, Metadata& metadata) {
  constexpr int64_t kShortestFile = 10;  // This is a safetensors file with no tensors.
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

// Reads a box of a dense tensor, which starts at byte `first` of the file, to the same place in
// `to`. Short gaps are read too, since that is faster than skipping them.
absl::Status ReadBox(const ByteSource& file, int64_t first, const Layout& box, std::byte* to) {
  constexpr int64_t kShortGap = 16 << 10;
  const int64_t width = SizeOf(box.dtype);
  int64_t span = 1;
  int split = -1;  // This is the outermost axis with long gaps.
  for (int axis = box.rank() - 1; axis >= 0; --axis) {
    if (box.shape[axis] > 1 && (box.strides[axis] - span) * width > kShortGap) split = axis;
    span += (box.shape[axis] - 1) * box.strides[axis];
  }
  if (split < 0) {
    return file.Read(first + box.offset * width, span * width, to + box.offset * width);
  }
  for (int64_t i = 0; i < box.shape[split]; ++i) {
    ABSL_RETURN_IF_ERROR(ReadBox(file, first, box.Slice(split, i, 1), to));
  }
  return absl::OkStatus();
}

// The file is read and not mapped, since using a mapping of a truncated file raises SIGBUS.
absl::StatusOr<Tensor> LoadBoxes(const StoredTensor& stored, Layout rows,
                                 const std::set<Box>& boxes) {
  const int64_t first = stored.offset + std::exchange(rows.offset, 0) * SizeOf(rows.dtype);
  // Anonymous pages take no memory until they are written.
  const size_t bytes = rows.bytes();
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) return PastLimit("out of memory: cannot reserve ", bytes, " bytes");
  Tensor tensor = Tensor::Share({pages, [bytes](void* start) { munmap(start, bytes); }}, rows);
  for (const Box& box : boxes) {
    if (Count(box.shape) != rows.rank()) return BadInput("a part has another rank than its tensor");
    const Layout view = rows.Slice(box.Intersect(Box::Whole(rows.shape)));
    if (view.size() > 0) ABSL_RETURN_IF_ERROR(ReadBox(*stored.file, first, view, tensor.data()));
  }
  return tensor;
}

// Reads `part`, which is the stored layout or a range of its first axis.
absl::StatusOr<Tensor> Load(const StoredTensor& stored, Layout part, const TensorParts& needed,
                            bool as_weights = false) {
  if (needed && part.size() > 0 && stored.layout->IsDense() && stored.file->seekable() &&
      !stored.big_endian && !needed->contains(Box::Whole(part.shape))) {
    return LoadBoxes(stored, std::move(part), *needed);
  }
  ABSL_ASSIGN_OR_RETURN(Tensor tensor,
                        (as_weights ? AllocateWeights : Tensor::Allocate)(part.dtype, part.shape));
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

absl::StatusOr<Tensor> TensorFile::Read(std::string_view name, const TensorParts& parts) const {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* stored, Find(name));
  return Annotate(stored->file->path(), internal::Load(*stored, *stored->layout, parts));
}

absl::StatusOr<Tensor> TensorFile::ReadWeights(std::string_view name, DType dtype) const {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* stored, Find(name));
  const internal::Layout& layout = *stored->layout;
  return Annotate(stored->file->path(),
                  internal::Load(*stored, layout, {}, layout.dtype == dtype && layout.IsDense()));
}

absl::StatusOr<Tensor> TensorFile::ReadRows(std::string_view name, int64_t begin, int64_t end,
                                            const TensorParts& parts) const {
  ABSL_ASSIGN_OR_RETURN(const StoredTensor* stored, Find(name));
  const internal::Layout& layout = *stored->layout;
  if (layout.rank() == 0 || begin < 0 || begin > end || end > layout.shape[0]) {
    return internal::BadInput(path_, ": ", name, ": ", ToString(layout.shape), " has no rows from ",
                              begin, " up to ", end);
  }
  return Annotate(stored->file->path(),
                  internal::Load(*stored, layout.Slice(0, begin, end - begin), parts));
}

bool TensorFile::IsSeekable(std::string_view name) const {
  const absl::StatusOr<const StoredTensor*> stored = Find(name);
  return stored.ok() && (*stored)->file->seekable();
}

}  // namespace plait
