#include "plait/comm/sharding/placement.h"

#include <absl/strings/str_cat.h>

#include "plait/runtime/base/shape.h"

namespace plait {

std::string ToString(const Placement& placement) {
  if (placement.device) return absl::StrCat("device ", *placement.device);
  std::string text;
  for (const auto& [name, how] : placement.axes) {
    const auto* shard = std::get_if<Shard>(&how);
    absl::StrAppend(&text, text.empty() ? "" : ", ", name, shard ? ": shard " : ": partial");
    if (shard == nullptr) continue;
    absl::StrAppend(&text, shard->axis);
    if (shard->unit != 1) absl::StrAppend(&text, " in units of ", shard->unit);
    if (!shard->sizes.empty()) absl::StrAppend(&text, " as ", ToString(shard->sizes));
  }
  return text.empty() ? "replicated" : text;
}

}  // namespace plait
