#include "plait/ops/onnx/rules.h"

#include <algorithm>

#include <absl/strings/str_join.h>

namespace plait::internal::onnx {

const Value& NodeContext::operator[](int input) const {
  if (!has(input)) Refuse("it lacks input ", input);
  return inputs[input].value();  // NOLINT(*-optional-access)
}

Values NodeContext::all() const {
  Values values = {(*this)[0]};
  for (int input = 1; input < Count(inputs); ++input) values.push_back((*this)[input]);
  return values;
}

int64_t NodeContext::Int(std::string_view name, std::optional<int64_t> fallback) {
  if (const std::optional<int64_t> value = Find<int64_t>(name)) return *value;
  if (!fallback) Refuse("it lacks the attribute ", name);
  return *fallback;
}

std::string NodeContext::Word(std::string_view name,
                              std::initializer_list<std::string_view> supported) {
  std::string word = Find<std::string>(name).value_or(std::string(*supported.begin()));
  if (std::ranges::count(supported, word) == 0) {
    Refuse(name, " \"", word, "\" is not supported (only ", absl::StrJoin(supported, ", "), ")");
  }
  return word;
}

std::optional<std::vector<int64_t>> NodeContext::Ints(std::string_view name, int64_t moved,
                                                      int input) {
  if (opset < moved) return Find<std::vector<int64_t>>(name);
  return has(input) ? std::optional((*this)[input].ToIntegers()) : std::nullopt;
}

}  // namespace plait::internal::onnx
