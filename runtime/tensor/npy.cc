#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "plait/runtime/base/status.h"
#include "plait/runtime/tensor/formats.h"

namespace plait::internal {
namespace {

// These are in the order of DType. NumPy has no bf16.
constexpr std::array<std::string_view, 13> kTypeCodes = {"f4", "f2", "-",  "i8", "i4", "u1", "b1",
                                                         "f8", "i1", "i2", "u2", "u4", "u8"};

// Returns the text after `key` in the header, which is a Python dict such as
// {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
std::string_view ValueAt(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', std::min(header.find(key), header.size()));
  if (colon == std::string_view::npos) return {};
  return absl::StripLeadingAsciiWhitespace(header.substr(colon + 1));
}

absl::StatusOr<Shape> ParseShape(std::string_view text) {
  const size_t end = text.find(')');
  if (!text.starts_with('(') || end == std::string_view::npos) {
    return BadInput("the header has no shape");
  }
  Shape shape;
  for (std::string_view size :
       absl::StrSplit(text.substr(1, end - 1), ',', absl::SkipWhitespace())) {
    size = absl::StripSuffix(absl::StripAsciiWhitespace(size), "L");  // Python 2 wrote this suffix.
    if (!absl::SimpleAtoi(size, &shape.emplace_back())) {
      return BadInput("the header's shape is malformed");
    }
  }
  ABSL_RETURN_IF_ERROR(CheckShape(shape));
  return shape;
}

absl::Status ParseHeader(std::string_view header, StoredTensor& stored) {
  std::string_view type = ValueAt(header, "descr");
  if (type.starts_with('[')) return BadInput("Plait cannot read an array of records");
  if (type.empty()) return BadInput("the header has no dtype");
  type = type.substr(1, type.find(type[0], 1) - 1);
  const auto* code = std::ranges::find(kTypeCodes, type.substr(std::min<size_t>(type.size(), 1)));
  if (code == kTypeCodes.end()) {
    return BadInput("Plait cannot read the dtype \"", type.substr(0, 16), "\"",
                    type == "|O" ? ", which holds pickled objects" : "");
  }
  const auto dtype = static_cast<DType>(code - kTypeCodes.begin());
  stored.big_endian = type[0] == '>';

  ABSL_ASSIGN_OR_RETURN(const Shape shape, ParseShape(ValueAt(header, "shape")));
  const std::string_view fortran = ValueAt(header, "fortran_order");
  if (!fortran.starts_with("True") && !fortran.starts_with("False")) {
    return BadInput("the header has no fortran_order");
  }
  if (fortran.starts_with("True")) {
    std::vector<int> reversed(shape.size());
    std::iota(reversed.rbegin(), reversed.rend(), 0);
    stored.layout = Layout::Dense(dtype, {shape.rbegin(), shape.rend()}).Permute(reversed);
  } else {
    stored.layout = Layout::Dense(dtype, shape);
  }
  return stored.file->Require(stored.offset + stored.layout->bytes());
}

}  // namespace

absl::StatusOr<StoredTensor> LocateNpy(const std::shared_ptr<const ByteSource>& file) {
  constexpr int64_t kLongestHeader = 1 << 20;
  constexpr int64_t kLengthAt = 8;
  ABSL_ASSIGN_OR_RETURN(const std::string preamble, file->ReadText(0, kLengthAt + 4));
  if (!preamble.starts_with(kNpyMagic)) return BadInput("this is not a .npy file");
  const int version = static_cast<uint8_t>(preamble[kNpyMagic.size()]);
  if (version < 1 || version > 3) {
    return BadInput(".npy version ", version, " is not one of 1, 2, 3");
  }
  const int64_t length_bytes = version == 1 ? 2 : 4;
  int64_t length = 0;
  std::memcpy(&length, &preamble[kLengthAt], length_bytes);
  if (length > kLongestHeader) return BadInput("the header claims to have ", length, " bytes");
  ABSL_ASSIGN_OR_RETURN(const std::string header, file->ReadText(kLengthAt + length_bytes, length));
  StoredTensor stored;
  stored.file = file;
  stored.offset = kLengthAt + length_bytes + length;
  ABSL_RETURN_IF_ERROR(ParseHeader(header, stored));
  return stored;
}

std::string NpyHeaderFor(const Layout& layout) {
  std::string header = absl::StrCat("{'descr': '", SizeOf(layout.dtype) == 1 ? "|" : "<",
                                    kTypeCodes[static_cast<size_t>(layout.dtype)],
                                    "', 'fortran_order': False, 'shape': (");
  for (const int64_t size : layout.shape) absl::StrAppend(&header, size, ",");
  header += ")}";
  constexpr int64_t kPreamble = 10;
  header.resize(RoundUp(kPreamble + std::ssize(header) + 1, 64) - kPreamble, ' ');
  header.back() = '\n';
  const std::string version_and_length = {1, 0, static_cast<char>(header.size() & 0xFF),
                                          static_cast<char>(header.size() >> 8)};
  return absl::StrCat(kNpyMagic, version_and_length, header);
}

}  // namespace plait::internal
