#include "plait/graph/file/fields.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include <nlohmann/json.hpp>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

absl::Status Expected(std::string_view what, const Json& json) {
  return BadInput("expected ", what, ", not ", Quote(json));
}

bool IsInteger(const Json& json) {
  if (!json.is_number_unsigned()) return json.is_number_integer();
  return json.get<uint64_t>() <= std::numeric_limits<int64_t>::max();
}

// Programs that have only one number type write 64.0.
bool IsWholeFloat(const Json& json) {
  return json.is_number_float() && std::abs(json.get<double>()) <= 0x1p53 &&
         json.get<double>() == std::trunc(json.get<double>());
}

absl::Status Parse(const Json& json, bool* value) {
  if (!json.is_boolean()) return Expected("true or false", json);
  *value = json.get<bool>();
  return absl::OkStatus();
}

absl::Status Parse(const Json& json, int64_t* value) {
  if (!IsInteger(json) && !IsWholeFloat(json)) return Expected("an integer", json);
  *value = json.get<int64_t>();
  return absl::OkStatus();
}

// JSON has no numbers for infinity and NaN, so they are strings.
absl::Status Parse(const Json& json, double* value) {
  const std::string_view word = json.is_string() ? json.get<std::string_view>() : "";
  if (json.is_number()) {
    *value = json.get<double>();
  } else if (word == "inf" || word == "-inf" || word == "nan") {
    *value =
        std::strtod(word.data(), nullptr);  // NOLINT(bugprone-suspicious-stringview-data-usage)
  } else {
    return Expected("a number", json);
  }
  return absl::OkStatus();
}

absl::Status Parse(const Json& json, std::string* text) {
  if (!json.is_string() || json.get<std::string_view>().empty()) return Expected("a name", json);
  *text = json.get<std::string>();
  return absl::OkStatus();
}

absl::Status Parse(const Json& json, DType* dtype) {
  if (!json.is_string()) return Expected("a dtype such as \"f32\"", json);
  ABSL_ASSIGN_OR_RETURN(*dtype, ParseDType(json.get<std::string_view>()));
  return absl::OkStatus();
}

absl::Status Parse(const Json& json, Dim* dim) {
  const absl::Status parsed = json.is_string() ? Parse(json, &dim->name) : Parse(json, &dim->size);
  return parsed.ok() ? parsed : Expected("an integer or a dim's name", json);
}

absl::Status Parse(const Json& json, const Choice& choice) {
  const std::string name = json.is_string() ? json.get<std::string>() : Quote(json);
  const auto found = std::ranges::find(choice.names, name);
  if (found == choice.names.end()) return UnknownName("value", name, choice.names);
  *choice.value = static_cast<uint8_t>(found - choice.names.begin());
  return absl::OkStatus();
}

template <class T>
absl::Status Parse(const Json& json, std::vector<T>* values) {
  if (!json.is_array()) return Expected("a list", json);
  values->clear();
  for (const Json& item : json) ABSL_RETURN_IF_ERROR(Parse(item, &values->emplace_back()));
  return absl::OkStatus();
}

template <class T>
absl::Status Parse(const Json& json, std::optional<T>* value) {
  return json.is_null() ? absl::OkStatus() : Parse(json, &value->emplace());
}

template <class T>
absl::Status Parse(const Json& json, std::map<std::string, T>* values) {
  if (!json.is_object()) return Expected("an object", json);
  for (const auto& [name, item] : json.get_ref<const Json::object_t&>()) {
    ABSL_RETURN_IF_ERROR(Annotate(name, Parse(item, &(*values)[name])));
  }
  return absl::OkStatus();
}

absl::Status Parse(const Json& json, Placement* placement) {
  if (!json.is_object()) return Expected(R"(an object such as {"dp": {"shard": 0}})", json);
  for (const auto& [axis, how] : json.get_ref<const Json::object_t&>()) {
    if (how.is_string() && how.get<std::string_view>() == "partial") {
      placement->axes[axis] = Partial{};
    } else if (!IsRemark(axis) || how.contains("shard")) {
      if (!how.is_object()) return Annotate(axis, Expected(R"({"shard": AXIS} or "partial")", how));
      Shard shard;
      Fields fields(how);
      fields.Read({"shard", &shard.axis, Attribute::kRequired});
      fields.Read({"unit", &shard.unit});
      fields.Read({"sizes", &shard.sizes});
      ABSL_RETURN_IF_ERROR(Annotate(axis, fields.Finish()));
      if (how.contains("sizes") && shard.sizes.empty()) return BadInput(axis, ": sizes is empty");
      placement->axes[axis] = std::move(shard);
    }
  }
  return absl::OkStatus();
}

// A literal is held as floats and as integers until it is known which form is exact.
struct Numbers {
  std::vector<double> floats;
  std::vector<int64_t> integers;  // This has only the whole numbers.
  bool written_as_floats = false;
  bool too_long_for_floats = false;

  bool AreIntegers() const {
    return integers.size() == floats.size() && (!written_as_floats || too_long_for_floats);
  }
};

absl::Status Collect(const Json& json, std::span<const int64_t> shape, Numbers& numbers) {
  if (!shape.empty()) {
    if (!json.is_array() || std::ssize(json) != shape[0]) {
      return Expected(absl::StrCat("a list of ", shape[0], ", like the first"), json);
    }
    for (const Json& item : json) ABSL_RETURN_IF_ERROR(Collect(item, shape.subspan(1), numbers));
    return absl::OkStatus();
  }
  const Json number = json.is_boolean() ? Json(json.get<bool>() ? 1 : 0) : json;
  numbers.written_as_floats |= !IsInteger(number);
  if (IsInteger(number) || IsWholeFloat(number)) {
    numbers.integers.push_back(number.get<int64_t>());
    numbers.too_long_for_floats |= IsInteger(number) && std::abs(number.get<double>()) >= 0x1p53;
  }
  return Parse(number, &numbers.floats.emplace_back());
}

absl::Status Parse(const Json& json, Tensor* literal) {
  Shape shape;
  for (const Json* list = &json; list->is_array(); list = &list->front()) {
    if (shape.emplace_back(std::ssize(*list)) == 0) break;
  }
  Numbers numbers;
  ABSL_RETURN_IF_ERROR(Collect(json, shape, numbers));
  ABSL_ASSIGN_OR_RETURN(*literal, numbers.AreIntegers()
                                      ? Tensor::Of(shape, std::move(numbers.integers))
                                      : Tensor::Of(shape, std::move(numbers.floats)));
  return absl::OkStatus();
}

}  // namespace

bool IsRemark(std::string_view key) { return key == "doc" || key == "$schema"; }

Fields::Fields(const Json& object) : object_(object) {
  if (!object.is_object()) status_ = Expected("an object", object);
}

const Json* Fields::Find(std::string_view key, Attribute::Presence presence) {
  asked_.push_back(key);
  if (const auto found = object_.find(key); found != object_.end()) return &*found;
  if (presence == Attribute::kRequired) status_.Update(BadInput("\"", key, "\" is missing"));
  return nullptr;
}

void Fields::Read(const Attribute& attribute) {
  if (const Json* json = Find(attribute.name, attribute.presence)) {
    status_.Update(
        Annotate(attribute.name,
                 std::visit([&](auto field) { return Parse(*json, field); }, attribute.field)));
  }
}

void Fields::Read(std::string_view key, std::string& text, Attribute::Presence presence) {
  if (const Json* json = Find(key, presence)) status_.Update(Annotate(key, Parse(*json, &text)));
}

std::span<const Json> Fields::List(std::string_view key, Attribute::Presence presence) {
  const Json* json = Find(key, presence);
  if (json == nullptr) return {};
  if (json->is_array()) return json->get_ref<const Json::array_t&>();
  status_.Update(Annotate(key, Expected("a list", *json)));
  return {};
}

std::vector<std::string> Fields::Names(std::string_view key, Attribute::Presence presence) {
  std::vector<std::string> names;
  if (const Json* json = Find(key, presence)) status_.Update(Annotate(key, Parse(*json, &names)));
  return names;
}

absl::Status Fields::Finish() const {
  if (!object_.is_object()) return status_;
  for (const auto& [key, value] : object_.get_ref<const Json::object_t&>()) {
    if (!IsRemark(key) && std::ranges::find(asked_, key) == asked_.end()) {
      return UnknownName("key", key, asked_);
    }
  }
  return status_;
}

}  // namespace plait::internal
