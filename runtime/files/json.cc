#include "plait/runtime/files/json.h"

#include <set>
#include <vector>

#include <nlohmann/json.hpp>

#include "plait/runtime/status.h"

namespace plait::internal {
namespace {

constexpr size_t kMaxNesting = 64;

absl::Status CheckSize(int64_t bytes) {
  constexpr int64_t kMaxMiB = 256;
  if (bytes <= kMaxMiB << 20) return absl::OkStatus();
  return PastLimit(bytes, " bytes of JSON are past the limit of ", kMaxMiB, " MiB");
}

// Finds what the parser that builds values would accept, or report badly.
class Checker final : public nlohmann::json_sax<Json> {
 public:
  const absl::Status& status() const { return status_; }

  bool start_object(size_t /*size*/) override { return Open(); }
  bool start_array(size_t /*size*/) override { return Open(); }
  bool end_object() override { return Close(); }
  bool end_array() override { return Close(); }

  bool key(std::string& name) override {
    if (!keys_.back().insert(name).second) {
      status_ = BadInput("the key ", Quote(name), " is repeated");
    }
    return status_.ok();
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    constexpr size_t kLongest = 240;
    std::string_view message = error.what();
    message.remove_prefix(message.find("] ") + 2);  // The library's error number.
    // It quotes the text, which need not be UTF-8.
    status_ = BadInput(Json::parse(JsonString(message.substr(0, kLongest))).get<std::string>());
    return false;
  }

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(int64_t /*value*/) override { return true; }
  bool number_unsigned(uint64_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return true; }

 private:
  bool Open() {
    if (keys_.size() == kMaxNesting) {
      status_ = PastLimit("JSON nests past the limit of ", kMaxNesting);
    }
    keys_.emplace_back();
    return status_.ok();
  }

  bool Close() {
    keys_.pop_back();
    return true;
  }

  std::vector<std::set<std::string>> keys_;
  absl::Status status_;
};

// Windows PowerShell and Notepad save UTF-16, and mark it.
std::string Utf8FromUtf16(std::string_view text) {
  const size_t high = text[0] == '\xFE' ? 0 : 1;
  const auto unit = [&](size_t at) -> uint32_t {
    return static_cast<uint8_t>(text[at + high]) << 8 | static_cast<uint8_t>(text[at + 1 - high]);
  };
  std::string result;
  for (size_t at = 2; at + 1 < text.size(); at += 2) {
    uint32_t code = unit(at);
    if (code >> 10 == 0x36 && at + 3 < text.size()) {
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

absl::StatusOr<Json> ParseJson(std::string_view text) {
  ABSL_RETURN_IF_ERROR(CheckSize(std::ssize(text)));
  std::string converted;
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    text = converted = Utf8FromUtf16(text);
  }
  Checker checker;
  Json::sax_parse(text, &checker, Json::input_format_t::json, /*strict=*/true,
                  /*ignore_comments=*/true);
  ABSL_RETURN_IF_ERROR(checker.status());
  return Json::parse(text, nullptr, /*allow_exceptions=*/false, /*ignore_comments=*/true);
}

absl::StatusOr<Json> ReadJson(const InputFile& file) {
  ABSL_RETURN_IF_ERROR(CheckSize(file.size()));
  ABSL_ASSIGN_OR_RETURN(const std::string text, file.ReadText(0, file.size()));
  return ParseJson(text);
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
