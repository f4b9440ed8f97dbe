#include "plait/runtime/base/status.h"

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include <absl/strings/str_join.h>

namespace plait::internal {
namespace {

constexpr size_t kMostListed = 12;
constexpr size_t kLongestCompared = 64;

size_t EditDistance(std::string_view a, std::string_view b) {
  a = a.substr(0, kLongestCompared);
  b = b.substr(0, kLongestCompared);
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j] ? 0 : 1);
      diagonal = std::exchange(row[j + 1], std::min({replace, row[j] + 1, row[j + 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

absl::Status Annotate(std::string_view where, const absl::Status& status) {
  if (status.ok() || where.empty()) return status;
  return {status.code(), absl::StrCat(where, ": ", status.message())};
}

absl::Status UnknownName(std::string_view kind, std::string_view name,
                         std::span<const std::string_view> known) {
  const std::string unknown = absl::StrCat("unknown ", kind, " \"", name, "\"");
  if (known.empty()) return BadInput(unknown, "; there are none");
  const std::string_view nearest = std::ranges::min(
      known, {}, [&](std::string_view other) { return EditDistance(name, other); });
  const std::string suggestion = absl::StrCat(unknown, "; the nearest is \"", nearest, "\"");
  if (known.size() == 1 || known.size() > kMostListed) return BadInput(suggestion);
  return BadInput(suggestion, " (valid: ", absl::StrJoin(known, ", "), ")");
}

}  // namespace plait::internal

#ifdef __SANITIZE_THREAD__
// The packaged Abseil is not instrumented. ThreadSanitizer would miss its count of a status's
// owners, and report a race whenever two threads drop their copies of one error.
void absl::status_internal::StatusRep::Unref() const {
  if (ref_.fetch_sub(1, std::memory_order_acq_rel) == 1) delete this;
}
#endif
