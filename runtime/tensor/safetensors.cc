#include <algorithm>
#include <array>
#include <bit>
#include <tuple>
#include <utility>
#include <vector>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <nlohmann/json.hpp>

#include "plait/runtime/base/status.h"
#include "plait/runtime/io/json.h"
#include "plait/runtime/io/wrong_file_type.h"
#include "plait/runtime/tensor/formats.h"

namespace plait::internal {
namespace {

// These are in the order of DType.
constexpr std::array<std::string_view, 13> kTypeNames = {
    "F32", "F16", "BF16", "I64", "I32", "U8", "BOOL", "F64", "I8", "I16", "U16", "U32", "U64"};
constexpr std::string_view kMetadataKey = "__metadata__";
constexpr int64_t kLengthBytes = 8;

absl::StatusOr<Shape> SizesAt(const Json& entry, const char* key) {
  const auto is_size = [](const Json& n) {
    return n.is_number_unsigned() && n.get<uint64_t>() >> 62 == 0;
  };
  if (!entry.contains(key) || !entry[key].is_array() || !std::ranges::all_of(entry[key], is_size)) {
    return BadInput("\"", key, "\" must be a list of sizes");
  }
  return entry[key].get<Shape>();
}

absl::StatusOr<Layout> LayoutOf(const Json& entry, int64_t bytes) {
  const Json dtype = entry.value("dtype", Json());
  const auto* name =
      std::ranges::find(kTypeNames, dtype.is_string() ? dtype.get<std::string>() : "");
  if (name == kTypeNames.end()) return BadInput("Plait cannot read the dtype ", Quote(dtype));
  ABSL_ASSIGN_OR_RETURN(const Shape shape, SizesAt(entry, "shape"));
  ABSL_RETURN_IF_ERROR(CheckShape(shape));
  Layout layout = Layout::Dense(static_cast<DType>(name - kTypeNames.begin()), shape);
  if (layout.bytes() != bytes) {
    return BadInput(layout.dtype, ToString(shape), " takes ", layout.bytes(), " bytes, not ",
                    bytes);
  }
  return layout;
}

// Each range is a tensor's first byte, its end and its name.
absl::Status CheckDisjoint(std::vector<std::tuple<int64_t, int64_t, std::string>> ranges) {
  std::ranges::sort(ranges);
  const auto overlap = std::ranges::adjacent_find(
      ranges, [](const auto& a, const auto& b) { return std::get<1>(a) > std::get<0>(b); });
  if (overlap == ranges.end()) return absl::OkStatus();
  return BadInput("the bytes of the tensors \"", std::get<2>(overlap[0]), "\" and \"",
                  std::get<2>(overlap[1]), "\" overlap, which safetensors forbids");
}

absl::StatusOr<StoredTensors> ListShard(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const InputFile> file, InputFile::Open(path));
  ABSL_ASSIGN_OR_RETURN(const std::string start, file->ReadStart());
  if (!StartsSafetensors(start)) ABSL_RETURN_IF_ERROR(DiagnoseWrongFileType(start));
  Metadata unused;
  return ListSafetensors(file, unused);
}

}  // namespace

// The header's length comes first, and is far too small to fill its eight bytes.
bool StartsSafetensors(std::string_view start) {
  return start.size() > kLengthBytes &&
         start.substr(4, 4).find_first_not_of('\0') == std::string_view::npos &&
         absl::StripLeadingAsciiWhitespace(start.substr(kLengthBytes)).starts_with('{');
}

absl::StatusOr<StoredTensors> ListSafetensors(const std::shared_ptr<const InputFile>& file,
                                              Metadata& metadata) {
  constexpr int64_t kLongestHeader = 100'000'000;  // The format sets this limit.
  int64_t length = 0;
  ABSL_RETURN_IF_ERROR(file->Require(kLengthBytes));
  ABSL_RETURN_IF_ERROR(file->Read(0, kLengthBytes, &length));
  if (length < 0 || length > kLongestHeader) return BadInput("this is not a safetensors file");
  ABSL_ASSIGN_OR_RETURN(std::string text, file->ReadText(kLengthBytes, length));
  ABSL_ASSIGN_OR_RETURN(const Json header, Annotate("header", ParseJson(std::move(text))));
  if (!header.is_object()) return BadInput("this is not a safetensors file");

  StoredTensors tensors;
  std::vector<std::tuple<int64_t, int64_t, std::string>> ranges;
  for (const auto& [name, entry] : header.items()) {
    if (name == kMetadataKey) {
      for (const auto& [key, text] : entry.items()) {
        if (text.is_string()) metadata[key] = text;
      }
      continue;
    }
    ABSL_ASSIGN_OR_RETURN(const Shape range, Annotate(name, SizesAt(entry, "data_offsets")));
    if (range.size() != 2 || range[0] > range[1]) {
      return BadInput(name, ": \"data_offsets\" ", ToString(range), " is not a range");
    }
    ABSL_RETURN_IF_ERROR(file->Require(kLengthBytes + length + range[1]));
    tensors[name] = {file, kLengthBytes + length + range[0], LayoutOf(entry, range[1] - range[0])};
    if (range[0] < range[1]) ranges.emplace_back(range[0], range[1], name);
  }
  ABSL_RETURN_IF_ERROR(CheckDisjoint(std::move(ranges)));
  return tensors;
}

absl::StatusOr<StoredTensors> ListShards(const InputFile& index) {
  ABSL_ASSIGN_OR_RETURN(const Json json, ReadJson(index));
  if (!json.contains("weight_map") || !json["weight_map"].is_object()) {
    return BadInput("this is not a safetensors index: it has no \"weight_map\"");
  }
  std::map<std::string, StoredTensors> shards;
  StoredTensors tensors;
  for (const auto& [name, shard_name] : json["weight_map"].items()) {
    if (!shard_name.is_string()) {
      return BadInput(name, ": ", Quote(shard_name), " is not a file name");
    }
    const std::string path = Beside(index.path(), shard_name.get<std::string>());
    if (!shards.contains(path)) {
      ABSL_ASSIGN_OR_RETURN(shards[path], Annotate(path, ListShard(path)));
    }
    if (!shards[path].contains(name)) return BadInput(path, " lacks the tensor \"", name, "\"");
    tensors[name] = shards[path][name];
  }
  return tensors;
}

absl::StatusOr<SafetensorsHeader> SafetensorsHeaderFor(const TensorWriter::Entries& entries,
                                                       const Metadata& metadata) {
  // The widest types go first, so that every tensor is aligned.
  std::vector<const TensorWriter::Entries::value_type*> order;
  for (const auto& entry : entries) order.push_back(&entry);
  std::ranges::stable_sort(order, std::greater(), [](auto* e) { return SizeOf(e->second.dtype); });

  SafetensorsHeader header;
  Json json = Json::object();
  const absl::Cleanup release = [&] { Release(json); };
  if (!metadata.empty()) json[kMetadataKey] = metadata;
  for (const auto* named : order) {
    const auto& [name, entry] = *named;
    if (name == kMetadataKey) return BadInput("safetensors reserves the name ", kMetadataKey);
    ABSL_RETURN_IF_ERROR(Annotate(name, CheckShape(entry.shape)));
    const int64_t begin = header.offsets[name] = header.data_bytes;
    header.data_bytes += Layout::Dense(entry.dtype, entry.shape).bytes();
    Json& described = json[name];
    described["dtype"] = kTypeNames[static_cast<size_t>(entry.dtype)];
    described["shape"] = entry.shape;
    described["data_offsets"] = Shape{begin, header.data_bytes};
  }
  std::string& text = header.text;
  text = json.dump(/*indent=*/-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
  text.resize(RoundUp(std::ssize(text), kLengthBytes), ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(uint64_t{text.size()});
  text.insert(0, length.data(), length.size());
  return header;
}

}  // namespace plait::internal
