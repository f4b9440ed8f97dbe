// Reading and writing the header of each tensor file format.
#pragma once

#include <memory>
#include <string_view>

#include "plait/runtime/io/file.h"
#include "plait/runtime/tensor/tensor_file.h"

namespace plait::internal {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

absl::StatusOr<StoredTensor> LocateNpy(const std::shared_ptr<const ByteSource>& file);
// An .npz file is a zip archive of .npy files.
absl::StatusOr<StoredTensors> ListNpz(const std::shared_ptr<const InputFile>& file);
// Returns whether a file with these first bytes is a safetensors file.
bool StartsSafetensors(std::string_view start);
absl::StatusOr<StoredTensors> ListSafetensors(const std::shared_ptr<const InputFile>& file,
                                              Metadata& metadata);
// The index is a .safetensors.index.json, which says in which file each tensor is.
absl::StatusOr<StoredTensors> ListShards(const InputFile& index);

std::string NpyHeaderFor(const Layout& layout);

struct SafetensorsHeader {
  std::string text;
  std::map<std::string_view, int64_t> offsets;  // These count from the end of the text.
  int64_t data_bytes = 0;
};

absl::StatusOr<SafetensorsHeader> SafetensorsHeaderFor(const TensorWriter::Entries& entries,
                                                       const Metadata& metadata);

}  // namespace plait::internal
