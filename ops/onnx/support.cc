#include "plait/ops/onnx/support.h"

#include <algorithm>
#include <array>

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

namespace plait::internal::onnx {
namespace {

std::vector<std::string_view> WordsOf(std::string_view list, char separator = ' ') {
  return absl::StrSplit(list, separator, absl::SkipEmpty());
}

// Returns why an attribute is not supported, or nothing if it is.
std::string Objection(const std::string& name, const AttributeValue& value, const Rule& rule) {
  for (const std::string_view word : WordsOf(rule.attributes)) {
    if (word == name) return "";
    if (!word.starts_with(name + "=")) continue;
    const std::vector<std::string_view> allowed = WordsOf(word.substr(name.size() + 1), '|');
    const auto* text = std::get_if<std::string>(&value);
    std::string given = text != nullptr ? *text : "";
    if (const auto* number = std::get_if<int64_t>(&value)) given = absl::StrCat(*number);
    if (const auto* number = std::get_if<double>(&value)) given = absl::StrCat(*number);
    if (std::ranges::count(allowed, given) > 0) return "";
    return absl::StrCat(name, " ", text != nullptr ? "\"" + given + "\"" : given,
                        " is not supported (only ", absl::StrJoin(allowed, ", "), ")");
  }
  return absl::StrCat("attribute ", name, " is not supported");
}

}  // namespace

const Rule* RuleFor(std::string_view op) {
  static const std::map<std::string_view, Rule> kAll = [] {
    std::map<std::string_view, Rule> all;
    for (const auto some :
         {ActivationRules, AttentionRules, ControlRules, ConvRules, IndexRules, LayerRules,
          MathRules, QuantizeRules, ReduceRules, ResizeRules, SequenceRules, ShapeRules}) {
      for (const Rule& rule : some()) all.emplace(rule.op, rule);
    }
    return all;
  }();
  const auto found = kAll.find(op);
  return found == kAll.end() ? nullptr : &found->second;
}

std::vector<std::string> UnsupportedParts(const ModelNode& node, const Rule& rule) {
  std::vector<std::string> parts;
  parts.reserve(node.attributes.size());
  for (const auto& [name, value] : node.attributes) parts.push_back(Objection(name, value, rule));
  std::erase(parts, "");
  const auto check = [&](const char* kind, const std::vector<std::string>& given,
                         std::string_view list) {
    const std::vector<std::string_view> names = WordsOf(list);
    for (int i = 0; i < Count(given) && !names.empty(); ++i) {
      if (given[i].empty()) continue;
      if (i >= Count(names)) {
        if (list.ends_with("...")) break;
        parts.push_back(absl::StrCat(kind, " ", i, " is not supported"));
      } else if (names[i].starts_with('!')) {
        parts.push_back(absl::StrCat("the ", kind, " ", names[i].substr(1), " is not supported"));
      }
    }
  };
  check("input", node.inputs, rule.inputs);
  check("output", node.outputs, rule.outputs);
  return parts;
}

std::optional<std::string_view> DecidingInput(std::string_view op, int input) {
  const Rule* rule = RuleFor(op);
  const std::vector<std::string_view> names = WordsOf(rule != nullptr ? rule->inputs : "");
  if (input >= Count(names) || !names[input].starts_with('=')) return std::nullopt;
  return names[input].substr(1);
}

bool OnlyMoves(std::string_view op) {
  constexpr auto kMoves =
      std::to_array<std::string_view>({"Concat", "Expand", "Flatten", "Gather", "Reshape", "Slice",
                                       "Squeeze", "Tile", "Transpose", "Unsqueeze", "Where"});
  return std::ranges::count(kMoves, op) > 0;
}

}  // namespace plait::internal::onnx
