#include "plait/tools/serve/document.h"

#include <algorithm>
#include <set>
#include <utility>

#include <absl/strings/str_join.h>

#include "plait/tools/serve/refusal.h"

namespace plait::serve {
namespace {

// Returns the index after the string that opens at `at`, or else the text's size.
size_t SkipString(std::string_view text, size_t at) {
  for (++at; at < text.size() && text[at] != '"'; ++at) {
    if (text[at] == '\\') ++at;
  }
  return std::min(at + 1, text.size());
}

size_t SkipList(std::string_view text, size_t at) {
  for (int64_t depth = 0; at < text.size(); ++at) {
    if (text[at] == '[') ++depth;
    if (text[at] == ']' && --depth == 0) return at + 1;
  }
  throw BadRequest("the body is not JSON: a list is not closed");
}

// Moves the tensors' lists to `lists`, and returns the rest of the text.
std::string Outline(std::string_view text, std::vector<std::string_view>& lists) {
  constexpr size_t kDeepest = 16, kLongest = 1 << 20;
  constexpr int kMostValues = 100'000;
  std::string outline, open;
  int values = 1;
  for (size_t at = 0, end = 0; at < text.size(); at = end) {
    const char first = text[at];
    if (first == '[' && open == "{[{") {
      end = SkipList(text, at);
      absl::StrAppend(&outline, "[", lists.size(), "]");
      lists.push_back(text.substr(at, end - at));
      continue;
    }
    end = first == '"' ? SkipString(text, at) : at + 1;
    if (first == ' ' && outline.ends_with(' ')) continue;
    // The parser would take a zero byte for the end of the text.
    if (first == '\0') throw BadRequest("the body is not JSON: byte ", at, " is zero");
    if (first == '[' || first == '{') open += first;
    if ((first == ']' || first == '}') && !open.empty()) open.pop_back();
    if (open.size() > kDeepest) throw BadRequest("the JSON nests past the limit of ", kDeepest);
    if ((first == ',' || first == '[') && ++values > kMostValues) {
      throw BadRequest("the JSON is past the limit of ", kMostValues, " values besides \"data\"");
    }
    if (outline.size() + (end - at) > kLongest) {
      throw BadRequest("the JSON is past the limit of ", kLongest, " bytes besides \"data\"");
    }
    outline += text.substr(at, end - at);
  }
  return outline;
}

// Reads JSON without keeping it, to find its faults.
class Checker final : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return true; }
  bool number_integer(int64_t /*value*/) override { return true; }
  bool number_unsigned(uint64_t /*value*/) override { return true; }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return true; }
  bool string(std::string& /*value*/) override { return true; }
  bool binary(Json::binary_t& /*value*/) override { return true; }
  bool start_array(size_t /*size*/) override { return true; }
  bool end_array() override { return true; }

  bool start_object(size_t /*size*/) override {
    keys_.emplace_back();
    return true;
  }

  bool key(std::string& name) override {
    if (keys_.back().insert(name).second) return true;
    throw BadRequest("the key ", Quote(name), " is repeated");
  }

  bool end_object() override {
    keys_.pop_back();
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    // The message starts with a place in the outline, and may quote any amount of the text.
    const std::string_view message = error.what();
    const size_t start = std::min(message.find(": "), message.find("] n")) + 2;
    throw BadRequest("the body is not JSON: ", message.substr(start, 240));
  }

 private:
  std::vector<std::set<std::string>> keys_;
};

bool IsOfKind(const Json& value, Json::value_t kind) {
  if (kind == Json::value_t::number_float) return value.is_number();
  if (kind == Json::value_t::number_unsigned) return value.is_number_integer();
  return kind == Json::value_t::number_integer ? IsInt64(value) : value.type() == kind;
}

}  // namespace

bool IsInt64(const Json& value) {
  return value.is_number_unsigned() ? std::in_range<int64_t>(value.get<uint64_t>())
                                    : value.is_number_integer();
}

Document ParseDocument(std::string_view text) {
  Document document;
  const std::string outline = Outline(text, document.lists);
  Checker checker;
  Json::sax_parse(outline, &checker);
  document.tree = Json::parse(outline);
  return document;
}

void CheckFields(std::string_view what, Json& object, std::initializer_list<Field> fields,
                 bool allow_others) {
  if (!object.is_object()) throw BadRequest(what, " must be an object, not ", Quote(object));
  std::vector<std::string_view> keys;
  for (const Field& field : fields) {
    keys.push_back(field.key);
    const auto value = object.find(field.key);
    if (value == object.end() || value->is_null()) {
      if (field.required) throw BadRequest(what, " has no \"", field.key, "\"");
      object.erase(field.key);
    } else if (!IsOfKind(*value, field.kind)) {
      const bool whole = Json(field.kind).is_number_integer();
      throw BadRequest("\"", field.key, "\" in ", what, " must be of type ",
                       whole ? "64-bit integer" : Json(field.kind).type_name(), ", not ",
                       value->is_array() ? "a list" : Quote(*value));
    }
  }
  for (const auto& item : object.items()) {
    if (allow_others || std::ranges::count(keys, item.key()) > 0) continue;
    throw BadRequest(what, ": unknown key ", Quote(item.key()), "; the choices are ",
                     absl::StrJoin(keys, ", "));
  }
}

std::string Dump(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

std::string Quote(const Json& value) {
  constexpr size_t kLongest = 60;
  const std::string text = Dump(value);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

}  // namespace plait::serve
