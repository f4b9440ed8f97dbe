#include "plait/ops/onnx/tensors.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <span>
#include <utility>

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

Tensor Read(const StoredValue& stored, const Layout& layout, const std::string& model_path) {
  if (!stored.external.empty()) return ReadExternal(stored, layout, model_path);
  if (std::ssize(*stored.bytes) != layout.bytes()) {
    Refuse("it has ", stored.bytes->size(), " bytes, but ", layout.dtype, ToString(layout.shape),
           " needs ", layout.bytes());
  }
  return Tensor::Share({stored.bytes, stored.bytes->data()}, layout);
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
                     : WideningOfCode(code)     ? "4-bit integer"
                                                : "8-bit float or narrower";
  Refuse("its type (", name, ") is not supported");
}

std::optional<DType> WideningOfCode(int64_t code) {
  if (code != 21 && code != 22) return std::nullopt;
  return code == 21 ? DType::kU8 : DType::kI8;
}

Tensor TensorOf(const StoredValue& stored, const std::string& model_path) {
  Must(CheckShape(stored.shape));
  return Read(stored, Layout::Dense(DTypeOfCode(stored.type), stored.shape), model_path);
}

Tensor BytesOf(const StoredValue& stored, const std::string& model_path) {
  if (!WideningOfCode(stored.type)) return TensorOf(stored, model_path);
  Must(CheckShape(stored.shape));
  const int64_t count = CeilDiv(ElementCount(stored.shape), 2);
  return Read(stored, Layout::Dense(DType::kU8, {1, count}), model_path);
}

ByteSource BytesFrom(std::shared_ptr<const InputFile> file) {
  return [file = std::move(file), at = int64_t{0}](void* buffer, int most) mutable {
    const int64_t bytes = std::min<int64_t>(most, file->size() - at);
    const bool read = file->Read(std::exchange(at, at + bytes), bytes, buffer).ok();
    return read ? static_cast<int>(bytes) : -1;
  };
}

Tensor WidenedTensorOf(const StoredValue& stored, DType dtype, const std::string& model_path) {
  const Tensor pairs = BytesOf(stored, model_path);
  const int64_t count = ElementCount(stored.shape);
  const Tensor fields = FieldsOf(pairs, 4, count);
  if (dtype == DType::kI8) {
    for (uint8_t& field : std::span(fields.data<uint8_t>(), count)) field = (field ^ 8) - 8;
  }
  return fields.View(Layout::Dense(dtype, stored.shape));
}

Tensor FieldsOf(const Tensor& rows, int bits, int64_t count) {
  if (bits == 8) return Must(rows.Slice(1, 0, count));
  Tensor fields = Must(Tensor::Allocate(DType::kU8, {rows.shape()[0], count}));
  for (int64_t row = 0; count > 0 && row < rows.shape()[0]; ++row) {
    const uint8_t* from = rows.data<uint8_t>() + row * rows.shape()[1];
    uint8_t* to = fields.data<uint8_t>() + row * count;
    for (int64_t i = 0; i < count; ++i) {
      to[i] = from[i * bits >> 3] >> (i * bits & 7) & ((1 << bits) - 1);
    }
  }
  return fields;
}

}  // namespace plait::internal::onnx
