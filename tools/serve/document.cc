#include "plait/tools/serve/document.h"

#include <limits>
#include <optional>
#include <utility>

namespace plait::serve {
namespace {

constexpr size_t kDeepest = 16;
constexpr int kMostValues = 100'000;

class DocumentReader final : public nlohmann::json_sax<Json> {
 public:
  absl::StatusOr<Document> Read(std::string_view text) && {
    if (!Json::sax_parse(text, this)) return status_;
    return std::move(document_);
  }

  bool null() override { return Add(nullptr); }
  bool binary(Json::binary_t& /*value*/) override { return false; }

  bool boolean(bool value) override {
    if (!in_data()) return Add(value);
    elements().has_bools = true;
    return number_integer(value ? 1 : 0);
  }

  bool number_integer(int64_t value) override {
    if (!in_data()) return Add(value);
    if (!elements().reals.empty()) return AddReal(static_cast<double>(value));
    elements().integers.push_back(value);
    return CountElement();
  }

  bool number_unsigned(uint64_t value) override {
    if (std::in_range<int64_t>(value)) return number_integer(static_cast<int64_t>(value));
    return number_float(static_cast<double>(value), {});
  }

  bool number_float(double value, const std::string& /*text*/) override {
    return in_data() ? AddReal(value) : Add(value);
  }

  bool string(std::string& value) override {
    using Limits = std::numeric_limits<double>;
    if (in_data() && value == "NaN") return AddReal(Limits::quiet_NaN());
    if (in_data() && value == "Infinity") return AddReal(Limits::infinity());
    if (in_data() && value == "-Infinity") return AddReal(-Limits::infinity());
    return Add(std::move(value));
  }

  bool start_object(size_t /*size*/) override { return Add(Json::object()); }

  bool key(std::string& name) override {
    if (open_.back()->contains(name)) return Fail("the key ", Quote(name), " is repeated");
    key_ = std::move(name);
    return true;
  }

  bool end_object() override {
    open_.pop_back();
    return true;
  }

  bool start_array(size_t /*size*/) override {
    if (!in_data() && !at_data()) return Add(Json::array());
    if (in_data()) {
      ++lengths_.back();
    } else {
      if (!Place(document_.data.size())) return false;
      document_.data.emplace_back();
      element_depth_.reset();
    }
    lengths_.push_back(0);
    if (elements().nesting.size() < lengths_.size()) elements().nesting.push_back(-1);
    if (lengths_.size() > element_depth_.value_or(kDeepest)) return FailUneven();
    return true;
  }

  bool end_array() override {
    if (!in_data()) return end_object();
    int64_t& length = elements().nesting[lengths_.size() - 1];
    if (length >= 0 && length != lengths_.back()) return FailUneven();
    length = lengths_.back();
    lengths_.pop_back();
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    const std::string_view message = error.what();
    // After the library's error number, it may quote any amount of the text.
    return Fail("the body is not JSON: ", message.substr(message.find("] ") + 2, 240));
  }

 private:
  bool in_data() const { return !lengths_.empty(); }
  bool at_data() const {
    return open_.size() == 3 && open_[1]->is_array() && open_[2]->is_object() && key_ == "data";
  }
  Elements& elements() { return document_.data.back(); }

  bool Add(Json value) {
    if (in_data()) return Fail("\"data\" must hold numbers, not ", Quote(value));
    if (at_data() && !value.is_null()) return Fail("\"data\" must be a list, not ", Quote(value));
    return Place(std::move(value));
  }

  bool Place(Json value) {
    if (++values_ > kMostValues) {
      return Fail("the JSON is past the limit of ", kMostValues, " values besides \"data\"");
    }
    Json& place = open_.empty()              ? document_.tree
                  : open_.back()->is_array() ? open_.back()->emplace_back()
                                             : (*open_.back())[key_];
    place = std::move(value);
    if (place.is_structured()) open_.push_back(&place);
    return open_.size() <= kDeepest || Fail("the JSON nests past the limit of ", kDeepest);
  }

  bool AddReal(double value) {
    std::vector<double>& reals = elements().reals;
    for (const int64_t earlier : std::exchange(elements().integers, {})) {
      reals.push_back(static_cast<double>(earlier));
    }
    reals.push_back(value);
    return CountElement();
  }

  bool CountElement() {
    ++lengths_.back();
    element_depth_ = lengths_.size();
    return lengths_.size() == elements().nesting.size() || FailUneven();
  }

  bool FailUneven() { return Fail("the lists in \"data\" are uneven, or nest too deep"); }

  template <class... Parts>
  bool Fail(const Parts&... parts) {
    status_ = BadRequest(parts...);
    return false;
  }

  Document document_;
  absl::Status status_;
  int values_ = 0;
  std::vector<Json*> open_;
  std::string key_;
  Shape lengths_;  // These are the lengths so far of the lists that are open in "data".
  std::optional<size_t> element_depth_;
};

}  // namespace

absl::StatusOr<Document> ParseDocument(std::string_view text) {
  // The parser would take a zero byte for the end of the text.
  if (const size_t at = text.find('\0'); at != std::string_view::npos) {
    return BadRequest("the body is not JSON: byte ", at, " is zero");
  }
  return DocumentReader().Read(text);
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
