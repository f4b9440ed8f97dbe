#include "plait/runtime/io/json.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <locale>
#include <set>
#include <sstream>
#include <stdexcept>
#include <tuple>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <nlohmann/json.hpp>

#include "plait/runtime/base/status.h"
#include "plait/runtime/io/wrong_file_type.h"

namespace plait::internal {
namespace {

constexpr auto kReplaceBadBytes = nlohmann::json::error_handler_t::replace;

absl::Status CheckSize(int64_t bytes) {
  constexpr int64_t kMaxMiB = 256;
  if (bytes <= kMaxMiB << 20) return absl::OkStatus();
  return PastLimit(bytes, " bytes of JSON are past the limit of ", kMaxMiB, " MiB");
}

// Windows PowerShell saves UTF-16. JSON starts with a byte-order mark or an ASCII character, so its
// first two bytes tell the encoding.
absl::StatusOr<std::string> ToUtf8(std::string text) {
  if (text.size() < 2) return text;
  const bool big_endian = text.starts_with("\xFE\xFF") || text[0] == '\0';
  if (!big_endian && !text.starts_with("\xFF\xFE") && text[1] != '\0') return text;
  for (size_t at = 1; big_endian && at < text.size(); at += 2) std::swap(text[at - 1], text[at]);
  std::u16string units(text.size() / 2, u'\0');
  std::memcpy(units.data(), text.data(), 2 * units.size());

  using Codec = std::codecvt<char16_t, char8_t, std::mbstate_t>;
  std::u8string utf8(3 * units.size(), u8'\0');
  std::mbstate_t state{};
  const char16_t* read = nullptr;
  char8_t* written = nullptr;
  if (std::use_facet<Codec>(std::locale::classic())
          .out(state, units.data(), std::to_address(units.end()), read, utf8.data(),
               std::to_address(utf8.end()), written) != Codec::ok) {
    return BadInput("this is not UTF-8 or UTF-16 text");
  }
  return std::string(utf8.data(), written);
}

// Parses the text without keeping any value, to refuse what the library would accept. Building the
// values in the same pass would take memory first, and time quadratic in the length of a list.
absl::Status CheckKeysAndLimits(std::istringstream& text, const ListLimit& list) {
  using Event = Json::parse_event_t;
  constexpr int kMaxNesting = 64;
  std::array<std::set<std::string>, kMaxNesting + 1> keys;  // These are by depth.
  bool in_list = false;
  int64_t listed = 0;
  absl::Status status;
  const auto check = [&](int depth, Event event, const Json& key) {
    if (event == Event::key) {
      const auto& name = key.get_ref<const std::string&>();
      if (depth == 1) in_list = name == list.key;
      if (!keys[depth].insert(name).second) {
        status = BadInput("the key ", Quote(key), " is repeated");
      }
    } else if (depth == kMaxNesting) {
      status = PastLimit("JSON nests past the limit of ", kMaxNesting);
    } else if (in_list && depth == 2 && ++listed > list.most) {
      status = PastLimit("\"", list.key, "\" is past the limit of ", list.most, " entries");
    } else {
      keys[depth + 1].clear();
    }
    if (!status.ok()) throw std::invalid_argument("refused");
    return false;
  };
  try {
    std::ignore = Json::parse(text, check, /*allow_exceptions=*/true, /*ignore_comments=*/true);
    return absl::OkStatus();
  } catch (const std::invalid_argument&) {
    const std::string_view read = text.view().substr(0, text.tellg());
    return Annotate(absl::StrCat("line ", std::ranges::count(read, '\n') + 1), status);
  } catch (const Json::exception& error) {
    // The library's message starts with an error number, and may quote any amount of the text.
    const std::string_view message = error.what();
    return BadInput(message.substr(message.find("] ") + 2, 240));
  }
}

}  // namespace

absl::StatusOr<Json> ParseJson(std::string text, const ListLimit& list) {
  ABSL_RETURN_IF_ERROR(CheckSize(std::ssize(text)));
  ABSL_ASSIGN_OR_RETURN(text, ToUtf8(std::move(text)));
  // The parser would take a zero byte for the end of the text.
  if (absl::StrContains(text, '\0')) {
    return BadInput("it has a zero byte, so it is not UTF-8 or UTF-16 text");
  }
  std::istringstream stream(std::move(text));
  ABSL_RETURN_IF_ERROR(CheckKeysAndLimits(stream, list));
  stream.seekg(0);

  // This is what Json::parse calls. It is given a value that can be released if memory runs out.
  Json value;
  const absl::Cleanup release = [&] { Release(value); };
  using Input = nlohmann::detail::input_stream_adapter;
  nlohmann::detail::parser<Json, Input>(Input(stream), nullptr, /*allow_exceptions_=*/true,
                                        /*skip_comments=*/true)
      .parse(/*strict=*/true, value);
  return std::exchange(value, nullptr);
}

absl::StatusOr<Json> ReadJson(const InputFile& file, const ListLimit& list) {
  ABSL_ASSIGN_OR_RETURN(const std::string start, file.ReadStart());
  ABSL_RETURN_IF_ERROR(CheckSize(file.size()));
  ABSL_RETURN_IF_ERROR(DiagnoseWrongFileType(start));
  ABSL_ASSIGN_OR_RETURN(std::string text, file.ReadText(0, file.size()));
  return ParseJson(std::move(text), list);
}

std::string FormatJson(OrderedJson value) {
  const absl::Cleanup release = [&] { Release(value); };
  return absl::StrReplaceAll(value.dump(/*indent=*/0, ' ', false, kReplaceBadBytes),
                             {{",\n", ", "}, {"\n", ""}});
}

std::string FormatJsonDocument(OrderedJson object) {
  const absl::Cleanup release = [&] { Release(object); };
  const auto append_member = [](std::string* text, const auto& member) {
    absl::StrAppend(text, JsonString(member.key()), ": ");
    OrderedJson& value = member.value();
    if (!value.is_structured() || value.empty()) {
      *text += FormatJson(std::move(value));
      return;
    }
    std::string_view before = value.is_array() ? "[\n    " : "{\n    ";
    for (const auto& entry : value.items()) {
      absl::StrAppend(text, std::exchange(before, ",\n    "),
                      value.is_array() ? "" : JsonString(entry.key()) + ": ",
                      FormatJson(std::move(entry.value())));
    }
    *text += value.is_array() ? "\n  ]" : "\n  }";
  };
  const auto members = object.items();
  return absl::StrCat(
      "{\n  ", absl::StrJoin(members.begin(), members.end(), ",\n  ", append_member), "\n}\n");
}

std::string JsonString(std::string_view text) { return FormatJson(text); }

std::string Quote(const Json& value) {
  constexpr size_t kLongest = 60;
  std::string text = value.dump(/*indent=*/-1, ' ', false, kReplaceBadBytes);
  if (text.size() <= kLongest) return text;
  size_t end = kLongest;
  while ((text[end] & 0xC0) == 0x80) --end;  // The cut must not split a character.
  return text.substr(0, end) + "...";
}

}  // namespace plait::internal
