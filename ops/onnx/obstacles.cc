#include "plait/ops/onnx/obstacles.h"

#include <absl/strings/str_join.h>

namespace plait::internal::onnx {

void Obstacles::Add(const std::string& name, std::string_view kind, const absl::Status& why) {
  const auto [at, added] =
      entry_of_.try_emplace(absl::StrCat(kind, ":", why.message()), entries_.size());
  if (added) entries_.push_back({name, std::string(kind), why});
  entries_[at->second].names.insert(name);
}

absl::Status Obstacles::status() const {
  std::vector<std::string> texts;
  if (!operators_.empty()) {
    texts.push_back("these operators are not supported: " + absl::StrJoin(operators_, ", "));
  }
  for (const auto& [name, kind, why, names] : entries_) {
    const std::string more =
        names.size() > 1 ? absl::StrCat(" and ", names.size() - 1, " more") : "";
    texts.push_back(absl::StrCat(
        kind.empty() ? "" : absl::StrCat(name, " (", kind, ")", more, ": "), why.message()));
  }
  if (texts.empty()) return absl::OkStatus();
  if (texts.size() == 1) {
    return {entries_.empty() ? absl::StatusCode::kInvalidArgument : entries_[0].why.code(),
            texts[0]};
  }
  for (int number = 0; std::string& text : texts) text = absl::StrCat("[", ++number, "] ", text);
  return BadInput(texts.size(), " things stand in its way: ", absl::StrJoin(texts, ". "));
}

}  // namespace plait::internal::onnx
