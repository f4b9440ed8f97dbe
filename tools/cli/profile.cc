#include "plait/tools/cli/profile.h"

#include <algorithm>
#include <vector>

#include <absl/strings/str_format.h>

#include "plait/tools/cli/format.h"

namespace plait::cli {
namespace {

// The label of a step ends with its operator, as in "y (matmul)" or "gradient of y (matmul)".
std::string OperatorOf(std::string_view label) {
  label.remove_prefix(label.rfind('(') + 1);
  return std::string(label.substr(0, label.find_first_of(" )")));
}

}  // namespace

void Profile::Before(const Step& step) {
  const std::scoped_lock lock(mutex_);
  started_[step.comp_node] = Clock::now();
}

void Profile::After(const Step& step) {
  const Clock::time_point now = Clock::now();
  const std::scoped_lock lock(mutex_);
  Total& total = totals_[{OperatorOf(step.node), std::string(step.kernel)}];
  ++total.calls;
  total.milliseconds +=
      std::chrono::duration<double, std::milli>(now - started_[step.comp_node]).count();
}

std::string Profile::Format(int runs) const {
  std::vector<std::pair<std::pair<std::string, std::string>, Total>> rows(totals_.begin(),
                                                                          totals_.end());
  std::ranges::stable_sort(rows, std::greater(), [](auto& row) { return row.second.milliseconds; });
  double all = 0;
  for (const auto& [names, total] : rows) all += total.milliseconds;
  Table table = {{"operator", "kernel", "  calls", "        ms", " share"}};
  for (const auto& [names, total] : rows) {
    table.push_back({names.first, names.second, absl::StrFormat("%7d", total.calls / runs),
                     absl::StrFormat("%10.3f", total.milliseconds / runs),
                     absl::StrFormat("%5.1f%%", 100 * total.milliseconds / all)});
  }
  return Aligned(table);
}

}  // namespace plait::cli
