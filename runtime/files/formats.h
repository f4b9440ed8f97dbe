// The readers of each tensor file format's header.
#pragma once

#include <memory>
#include <string_view>

#include "plait/runtime/files/file.h"
#include "plait/runtime/files/tensor_file.h"

namespace plait::internal {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

absl::StatusOr<StoredTensor> LocateNpy(const std::shared_ptr<const ByteSource>& file);
// A zip archive of .npy files.
absl::StatusOr<StoredTensors> ListNpz(const std::shared_ptr<const InputFile>& file);
// Whether a file that starts so is a safetensors file.
bool StartsSafetensors(std::string_view start);
absl::StatusOr<StoredTensors> ListSafetensors(const std::shared_ptr<const InputFile>& file,
                                              Metadata& metadata);
// A .safetensors.index.json, which says in which file each tensor is.
absl::StatusOr<StoredTensors> ListShards(const InputFile& index);

// Appends the elements in row-major order, as `dtype`.
absl::Status AppendElements(const OutputFile& file, const Tensor& tensor, DType dtype);

}  // namespace plait::internal
