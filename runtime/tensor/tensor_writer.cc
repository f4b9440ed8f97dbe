#include "plait/runtime/tensor/tensor_writer.h"

#include <filesystem>
#include <utility>
#include <vector>

#include <absl/strings/ascii.h>

#include "plait/runtime/base/status.h"
#include "plait/runtime/tensor/formats.h"

namespace plait {

using internal::Annotate;
using internal::BadInput;
using internal::CatchExceptions;
using internal::Layout;
using internal::OutputFile;

struct TensorWriter::State {
  // Any further files of a folder are opened for each write, since descriptors are few.
  static constexpr size_t kMostOpen = 64;

  // A slot says where a tensor goes.
  struct Slot {
    size_t file;
    int64_t offset;
    Layout layout;
    int64_t written = 0;  // This counts elements.
    int axis = 0;
  };

  absl::Status AddFile(const std::string& file_path, OnLink on_link, std::string_view header,
                       int64_t bytes) {
    ABSL_ASSIGN_OR_RETURN(files.emplace_back(), OutputFile::Create(file_path, on_link));
    ABSL_RETURN_IF_ERROR(files.back()->Reserve(std::ssize(header) + bytes));
    ABSL_RETURN_IF_ERROR(files.back()->Append(header));
    return files.size() > kMostOpen ? files.back()->Suspend() : absl::OkStatus();
  }

  absl::Status Append(Slot& slot, const Tensor& slice, int axis) const {
    const Layout& whole = slot.layout;
    Shape extended = slice.shape();
    const bool has_axis = axis >= 0 && axis < whole.rank() && axis < std::ssize(extended);
    if (has_axis) extended[axis] = whole.shape[axis];
    if (extended != whole.shape || slot.written + slice.size() > whole.size() ||
        (slot.written > 0 && axis != slot.axis)) {
      return BadInput(ToString(slice.shape()), " is not the next slice of ", ToString(whole.shape),
                      " along axis ", axis);
    }
    if (slice.size() == 0) return absl::OkStatus();

    // The slice is one run of bytes for each index of the axes before `axis`.
    ABSL_ASSIGN_OR_RETURN(const Tensor dense, slice.To(whole.dtype));
    const int64_t runs = has_axis && slice.size() < whole.size() ? whole.Leading(axis).size() : 1;
    const int64_t length = dense.layout().bytes() / runs;
    const int64_t first = slot.offset + slot.written / runs * SizeOf(whole.dtype);
    OutputFile& file = *files[slot.file];
    for (int64_t run = 0; run < runs; ++run) {
      const std::string_view bytes(dense.data<char>() + run * length, length);
      ABSL_RETURN_IF_ERROR(file.WriteAt(first + run * (whole.bytes() / runs), bytes));
    }
    slot.written += slice.size();
    slot.axis = axis;
    return slot.file < kMostOpen ? absl::OkStatus() : file.Suspend();
  }

  std::string path;
  std::unique_ptr<internal::OutputFolder> folder;
  std::vector<std::unique_ptr<OutputFile>> files;
  std::map<std::string, Slot, std::less<>> slots;
};

TensorWriter::TensorWriter(const std::string& path) : state_(std::make_unique<State>()) {
  state_->path = path;
}
TensorWriter::TensorWriter(TensorWriter&&) noexcept = default;
TensorWriter& TensorWriter::operator=(TensorWriter&&) noexcept = default;
TensorWriter::~TensorWriter() = default;

absl::StatusOr<TensorWriter> TensorWriter::Safetensors(const std::string& path,
                                                       const Entries& entries,
                                                       const Metadata& metadata, OnLink on_link) {
  const auto create = [&]() -> absl::StatusOr<TensorWriter> {
    ABSL_ASSIGN_OR_RETURN(const auto header, internal::SafetensorsHeaderFor(entries, metadata));
    TensorWriter writer(path);
    ABSL_RETURN_IF_ERROR(writer.state_->AddFile(path, on_link, header.text, header.data_bytes));
    for (const auto& [name, entry] : entries) {
      writer.state_->slots[name] = {0, std::ssize(header.text) + header.offsets.at(name),
                                    Layout::Dense(entry.dtype, entry.shape)};
    }
    return writer;
  };
  return Annotate(path, CatchExceptions(create));
}

absl::StatusOr<TensorWriter> TensorWriter::NpyFolder(const std::string& folder,
                                                     const Entries& entries) {
  const auto create = [&]() -> absl::StatusOr<TensorWriter> {
    TensorWriter writer(folder);
    State& state = *writer.state_;
    ABSL_ASSIGN_OR_RETURN(state.folder, internal::OutputFolder::Create(folder));
    for (const auto& [name, entry] : entries) {
      ABSL_RETURN_IF_ERROR(Annotate(name, internal::CheckShape(entry.shape)));
      const Layout layout =
          Layout::Dense(entry.dtype == DType::kBF16 ? DType::kF32 : entry.dtype, entry.shape);
      const std::string header = internal::NpyHeaderFor(layout);
      const std::string path = std::filesystem::path(state.folder->location()) / NpyName(name);
      state.slots[name] = {state.files.size(), std::ssize(header), layout};
      ABSL_RETURN_IF_ERROR(
          Annotate(NpyName(name), state.AddFile(path, OnLink::kFollow, header, layout.bytes())));
    }
    return writer;
  };
  return Annotate(folder, CatchExceptions(create));
}

std::string TensorWriter::NpyName(std::string_view name) {
  std::string escaped;
  for (const char byte : name) {
    if (byte == '/' || byte == '%' || absl::ascii_iscntrl(byte)) {
      absl::StrAppend(&escaped, "%", absl::Hex(byte, absl::kZeroPad2));
    } else {
      escaped += byte;
    }
  }
  return escaped + ".npy";
}

absl::Status TensorWriter::Append(std::string_view name, const Tensor& slice, int axis) {
  const auto append = [&] {
    const auto slot = state_->slots.find(name);
    if (slot == state_->slots.end()) return BadInput("it has no tensor \"", name, "\"");
    return Annotate(name, state_->Append(slot->second, slice, axis));
  };
  return Annotate(state_->path, CatchExceptions(append));
}

absl::Status TensorWriter::Commit() && {
  const std::unique_ptr<State> state = std::move(state_);
  const auto commit = [&]() -> absl::Status {
    for (const auto& [name, slot] : state->slots) {
      if (slot.written < slot.layout.size()) return BadInput(name, ": it is not complete");
    }
    if (state->folder == nullptr) return state->files[0]->Commit();
    ABSL_RETURN_IF_ERROR(OutputFile::CommitAll(state->files));
    state->files.clear();  // Some now hold the files that they replaced.
    return state->folder->Commit();
  };
  return Annotate(state->path, CatchExceptions(commit));
}

namespace {

template <class Create>
absl::Status SaveWhole(const TensorMap& tensors, const Create& create) {
  return CatchExceptions([&]() -> absl::Status {
    TensorWriter::Entries entries;
    for (const auto& [name, tensor] : tensors) entries[name] = {tensor.dtype(), tensor.shape()};
    ABSL_ASSIGN_OR_RETURN(TensorWriter writer, create(entries));
    for (const auto& [name, tensor] : tensors) ABSL_RETURN_IF_ERROR(writer.Append(name, tensor));
    return std::move(writer).Commit();
  });
}

}  // namespace

absl::Status SaveSafetensors(const std::string& path, const TensorMap& tensors,
                             const Metadata& metadata, OnLink on_link) {
  return SaveWhole(tensors, [&](const TensorWriter::Entries& entries) {
    return TensorWriter::Safetensors(path, entries, metadata, on_link);
  });
}

absl::Status SaveNpyFolder(const std::string& folder, const TensorMap& tensors) {
  return SaveWhole(tensors, [&](const TensorWriter::Entries& entries) {
    return TensorWriter::NpyFolder(folder, entries);
  });
}

}  // namespace plait
