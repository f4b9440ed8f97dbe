#include "plait/runtime/io/json.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include "plait/runtime/base/status.h"
#include "plait/runtime/io/wrong_file_type.h"

namespace plait::internal {
namespace {

absl::Status CheckSize(int64_t bytes) {
  constexpr int64_t kMaxMiB = 256;
  if (bytes <= kMaxMiB << 20) return absl::OkStatus();
  return PastLimit(bytes, " bytes of JSON are past the limit of ", kMaxMiB, " MiB");
}

// As an editor counts: any line ending ends a line, and a column is a character.
std::string LineAndColumn(std::string_view text, size_t at) {
  const std::string_view before = text.substr(0, at);
  int64_t line = 1;
  size_t start = 0;
  for (const char ending : {'\n', '\r'}) {
    for (size_t i = before.find(ending); i < before.size(); i = before.find(ending, i + 1)) {
      if (text.substr(i).starts_with("\r\n")) continue;
      ++line;
      start = std::max(start, i + 1);
    }
  }
  const auto starts_character = [](char byte) { return (byte & 0xC0) != 0x80; };
  return absl::StrCat("line ", line, ", column ",
                      std::ranges::count_if(before.substr(start), starts_character) + 1);
}

// The last byte of the string or the comment that starts at `at`, or else the end of the text.
size_t EndOfAside(std::string_view text, size_t at) {
  if (text[at] == '"') {
    for (++at; at < text.size() && text[at] != '"';) at += text[at] == '\\' ? 2 : 1;
  } else if (text.substr(at).starts_with("/*")) {
    at = std::min(text.find("*/", at + 2), text.size()) + 1;
  } else {
    while (at < text.size() && text[at] != '\n' && text[at] != '\r') ++at;
  }
  return std::min(at, text.size());
}

// Looks only at brackets and commas, so it is many times faster than parsing, and needs no memory.
absl::Status CheckLimits(std::string_view text, const ListLimit& list) {
  constexpr int kMaxNesting = 64;
  const std::string limited = JsonString(list.key);
  bool in_list = false;
  int64_t items = 1;
  int depth = 0;
  size_t at = 0;
  for (; at < text.size() && depth >= 0 && depth <= kMaxNesting; ++at) {
    const char request = text[at];
    if (request == '"' || request == '/') {
      if (depth == 1 && request == '"') in_list = text.substr(at).starts_with(limited);
      at = EndOfAside(text, at);
    }
    const int curly = request | 0x20;  // Makes a square bracket a curly one.
    depth += static_cast<int>(curly == '{') - static_cast<int>(curly == '}');
    if (in_list && depth == 2 && request == ',' && ++items > list.most) {
      return PastLimit(limited, " is past the limit of ", list.most, " entries");
    }
  }
  if (depth <= kMaxNesting) return absl::OkStatus();
  return PastLimit(LineAndColumn(text, at - 1), ": JSON nests past the limit of ", kMaxNesting);
}

// An iterator that lets its owner see how far the parser has read.
struct SharedCursor {
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = char;

  char operator*() const { return **at; }
  SharedCursor& operator++() {
    ++*at;
    return *this;
  }
  bool operator==(const SharedCursor& other) const { return *at == *other.at; }

  const char** at;
};

// Builds the value as the library would, but refuses a repeated key, and says where an error is.
class JsonBuilder final : public nlohmann::json_sax<Json> {
 public:
  explicit JsonBuilder(std::string_view text) : text_(text), read_(text.begin()) {}

  absl::StatusOr<Json> Build() && {
    const absl::Cleanup release = [this] { Release(root_); };
    const char* end = text_.end();
    if (!Json::sax_parse(SharedCursor{&read_}, SharedCursor{&end}, this, Json::input_format_t::json,
                         /*strict=*/true, /*ignore_comments=*/true)) {
      return status_;
    }
    return std::exchange(root_, nullptr);
  }

  bool null() override { return Put(nullptr); }
  bool boolean(bool value) override { return Put(value); }
  bool number_integer(int64_t value) override { return Put(value); }
  bool number_unsigned(uint64_t value) override { return Put(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Put(value); }
  bool string(std::string& value) override { return Put(value); }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return Open(Json::object()); }
  bool start_array(size_t /*size*/) override { return Open(Json::array()); }
  bool end_object() override { return Close(); }
  bool end_array() override { return Close(); }

  bool key(std::string& name) override {
    const auto [entry, added] = open_.back()->get_ref<Json::object_t&>().try_emplace(name);
    next_ = &entry->second;
    return added || Fail(read_ - text_.begin() - 1, "the key " + Quote(name) + " is repeated");
  }

  bool parse_error(size_t position, const std::string& /*token*/,
                   const Json::exception& error) override {
    if (position > text_.size() && !open_.empty()) {
      return Fail(text_.size(), "the text is truncated, or lacks a closing bracket or quote");
    }
    const size_t at = std::clamp<size_t>(position, 1, text_.size() + 1) - 1;
    return Fail(at, Reason(error.what(), at));
  }

 private:
  // The library's words, less its error number, its position and its copy of the text.
  std::string Reason(std::string_view message, size_t at) const {
    constexpr size_t kLongest = 200;
    if (absl::StrContains(message, "ill-formed UTF-8")) return "this is not UTF-8; save it as that";
    const std::string_view rest = text_.substr(at, 16);
    if (rest.starts_with("NaN") || rest.starts_with("Infinity")) {
      return R"(JSON has no such number; write "nan", "inf" or "-inf", as a string)";
    }
    if ((rest.starts_with(']') || rest.starts_with('}')) &&
        absl::StripTrailingAsciiWhitespace(text_.substr(0, at)).ends_with(',')) {
      return "JSON allows no comma before a closing bracket";
    }
    message = message.substr(0, std::min(message.find("; last read"), kLongest));
    const size_t dash = message.find(" - ");
    return absl::StrCat(
        message.substr(dash == std::string_view::npos ? message.find("] ") + 2 : dash + 3), ", at ",
        JsonString(rest.substr(0, rest.find_first_of("\r\n"))));
  }

  bool Fail(size_t at, std::string_view reason) {
    status_ = BadInput(LineAndColumn(text_, at), ": ", reason);
    return false;
  }

  bool Put(Json value) {
    if (!open_.empty() && open_.back()->is_array()) {
      next_ = &open_.back()->get_ref<Json::array_t&>().emplace_back();
    }
    *next_ = std::move(value);
    return true;
  }

  bool Open(Json empty) {
    Put(std::move(empty));
    open_.push_back(next_);
    return true;
  }

  bool Close() {
    open_.pop_back();
    return true;
  }

  std::string_view text_;
  const char* read_;
  Json root_;
  Json* next_ = &root_;
  std::vector<Json*> open_;
  absl::Status status_;
};

// Windows PowerShell and Notepad save UTF-16. JSON starts with ASCII, so even with no mark a zero
// byte gives it away.
bool IsUtf16(std::string_view text) {
  return text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF") ||
         (text.size() > 1 && (text[0] == '\0') != (text[1] == '\0'));
}

std::string Utf8FromUtf16(std::string_view text) {
  const size_t high = text[0] == '\xFE' || text[0] == '\0' ? 0 : 1;
  const auto unit = [&](size_t at) -> uint32_t {
    return static_cast<uint8_t>(text[at + high]) << 8 | static_cast<uint8_t>(text[at + 1 - high]);
  };
  std::string result;
  for (size_t at = 0; at + 1 < text.size(); at += 2) {
    uint32_t code = unit(at);
    if (code >> 10 == 0x36 && at + 3 < text.size() && unit(at + 2) >> 10 == 0x37) {
      at += 2;
      code = 0x10000 + ((code & 0x3FF) << 10 | (unit(at) & 0x3FF));
    }
    const int more = (code >= 0x80 ? 1 : 0) + (code >= 0x800 ? 1 : 0) + (code >= 0x10000 ? 1 : 0);
    result += static_cast<char>((more == 0 ? 0 : 0xFF80 >> more) | code >> 6 * more);
    for (int i = more - 1; i >= 0; --i) result += static_cast<char>(0x80 | (code >> 6 * i & 0x3F));
  }
  return result;
}

std::string Dump(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace

absl::StatusOr<Json> ParseJson(std::string_view text, const ListLimit& list) {
  ABSL_RETURN_IF_ERROR(CheckSize(std::ssize(text)));
  std::string converted;
  if (IsUtf16(text)) text = converted = Utf8FromUtf16(text);
  absl::ConsumePrefix(&text, "\xEF\xBB\xBF");
  // The parser would take it for the end.
  if (const size_t zero = text.find('\0'); zero != std::string_view::npos) {
    return BadInput(LineAndColumn(text, zero),
                    ": a zero byte, so this is not UTF-8 or UTF-16 text");
  }
  ABSL_RETURN_IF_ERROR(CheckLimits(text, list));
  return JsonBuilder(text).Build();
}

absl::StatusOr<Json> ReadJson(const InputFile& file, const ListLimit& list) {
  ABSL_ASSIGN_OR_RETURN(const std::string start, file.ReadStart());
  ABSL_RETURN_IF_ERROR(CheckSize(file.size()));
  ABSL_RETURN_IF_ERROR(DiagnoseWrongFileType(start));
  ABSL_ASSIGN_OR_RETURN(const std::string text, file.ReadText(0, file.size()));
  return ParseJson(text, list);
}

void Release(Json& value) noexcept {
  if (!value.is_structured()) return;
  for (Json& item : value) Release(item);
  value.clear();
}

std::string JsonString(std::string_view text) { return Dump(text); }

std::string Quote(const Json& value) {
  constexpr size_t kLongest = 60;
  std::string text = Dump(value);
  if (text.size() <= kLongest) return text;
  size_t end = kLongest;
  while ((text[end] & 0xC0) == 0x80) --end;  // Keeps a character whole.
  return text.substr(0, end) + "...";
}

}  // namespace plait::internal
