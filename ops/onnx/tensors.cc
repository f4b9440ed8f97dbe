#include "plait/ops/onnx/tensors.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include <absl/strings/numbers.h>

#include "plait/ops/onnx/refusal.h"
#include "plait/runtime/io/file.h"
#include "plait/runtime/io/wrong_file_type.h"

namespace plait::internal::onnx {
namespace {

namespace fs = std::filesystem;

bool IsWithin(const fs::path& file, const fs::path& folder) {
  return std::ranges::mismatch(folder, file).in1 == folder.end();
}

// A download cache keeps its files in a store, and gives each model a folder of links. So data may
// also lie where the model itself really does.
std::string ExternalPath(const std::string& location, const std::string& model_path) {
  if (model_path.empty()) Refuse("a model in memory cannot have external data");
  const fs::path named(location);
  const fs::path folder = fs::canonical(fs::absolute(model_path).parent_path());
  const fs::path real = fs::weakly_canonical(folder / named);
  if (named.is_absolute() || std::ranges::count(named, "..") > 0 ||
      location.find('\0') != std::string::npos ||
      !(IsWithin(real, folder) || real.parent_path() == fs::canonical(model_path).parent_path())) {
    Refuse("its external data \"", location, "\" is outside the model's folder");
  }
  return real;
}

Tensor ReadExternal(const StoredValue& stored, const Layout& layout,
                    const std::string& model_path) {
  const auto number = [&](const std::string& key, int64_t value) {
    const auto found = stored.external.find(key);
    if (found != stored.external.end() &&
        (!absl::SimpleAtoi(found->second, &value) || value < 0 || value > int64_t{1} << 60)) {
      Refuse("its external ", key, " is \"", found->second, "\"");
    }
    return value;
  };
  const std::string& location = stored.external.at("location");
  const auto file = Must(Annotate(location, InputFile::Open(ExternalPath(location, model_path))));
  const int64_t offset = number("offset", 0);
  if (number("length", layout.bytes()) != layout.bytes()) {
    Refuse("its external length does not suit its shape");
  }
  if (file->size() < kTellingBytes) {
    const absl::Status kind = DiagnoseWrongFileType(Must(file->ReadText(0, file->size())));
    if (kind.message().find("LFS") != std::string::npos) Must(Annotate(location, kind));
  }
  Must(Annotate(location, file->Require(offset + layout.bytes())));
  Tensor tensor = Must(Tensor::Allocate(layout.dtype, layout.shape));
  Must(Annotate(location, file->Read(offset, layout.bytes(), tensor.data())));
  return tensor;
}

}  // namespace

DType DTypeOfCode(int64_t code) {
  using enum DType;
  constexpr auto kTypes = std::to_array<std::pair<int, DType>>({{1, kF32},
                                                                {2, kU8},
                                                                {3, kI8},
                                                                {4, kU16},
                                                                {5, kI16},
                                                                {6, kI32},
                                                                {7, kI64},
                                                                {9, kBool},
                                                                {10, kF16},
                                                                {11, kF64},
                                                                {12, kU32},
                                                                {13, kU64},
                                                                {16, kBF16}});
  for (const auto& [known, dtype] : kTypes) {
    if (known == code) return dtype;
  }
  const char* name = code == 0                  ? "anything but a tensor"
                     : code == 8                ? "string"
                     : code == 14 || code == 15 ? "complex"
                                                : "8-bit float or narrower";
  Refuse("its type (", name, ") is not supported");
}

Tensor TensorOf(const StoredValue& stored, const std::string& model_path) {
  Must(CheckShape(stored.shape));
  const Layout layout = Layout::Dense(DTypeOfCode(stored.type), stored.shape);
  if (!stored.external.empty()) return ReadExternal(stored, layout, model_path);
  if (std::ssize(*stored.bytes) != layout.bytes()) {
    Refuse("it has ", stored.bytes->size(), " bytes, but ", layout.dtype, ToString(layout.shape),
           " needs ", layout.bytes());
  }
  return Tensor::Share({stored.bytes, stored.bytes->data()}, layout);
}

}  // namespace plait::internal::onnx
