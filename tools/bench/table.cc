#include "plait/tools/bench/table.h"

#include <cstdio>

#include <absl/status/status_macros.h>
#include <absl/strings/str_format.h>

namespace plait::bench {
namespace {

std::string FigureOf(const std::vector<double>& turns, bool in_bytes) {
  const double median = Quantile(turns, 0.5);
  if (in_bytes) return FormatBytes(static_cast<int64_t>(median));
  if (median >= 0.9995) return absl::StrFormat("%.2f s", median);
  if (median >= 0.9995e-3) return absl::StrFormat("%.3g ms", 1e3 * median);
  return absl::StrFormat("%.3g µs", 1e6 * median);
}

}  // namespace

void PrintHeading() {
  std::puts("| work | Plait | against | its figure | ratio | quartiles | target |");
  std::puts("|---|---|---|---|---|---|---|");
}

absl::Status Measure(const Case& work, bool print) {
  ABSL_ASSIGN_OR_RETURN(const Trial trial, work.start());
  std::vector<Timer> timers = {trial.timer};
  for (const Rival& rival : work.rivals) {
    ABSL_ASSIGN_OR_RETURN(timers.emplace_back(), rival.start(trial));
  }
  std::vector<std::vector<double>> figures(timers.size());
  for (int turn = 0; turn < work.turns; ++turn) {
    for (size_t side = 0; side < timers.size(); ++side) {
      ABSL_ASSIGN_OR_RETURN(figures[side].emplace_back(), timers[side]());
    }
  }
  for (size_t side = 1; side < timers.size() && print; ++side) {
    const Rival& rival = work.rivals[side - 1];
    std::vector<double> ratios = figures[0];
    for (int turn = 0; turn < work.turns; ++turn) ratios[turn] /= figures[side][turn];
    const double ratio = Quantile(ratios, 0.5);
    const int digits = ratio < 0.05 ? 4 : 2;
    absl::PrintF("| %s | %s | %s | %s | **%.*f** | %.*f–%.*f | %.2f%s |\n", work.name,
                 FigureOf(figures[0], work.in_bytes), rival.name,
                 FigureOf(figures[side], work.in_bytes), digits, ratio, digits,
                 Quantile(ratios, 0.25), digits, Quantile(ratios, 0.75), rival.target,
                 ratio > rival.target ? ", missed" : "");
  }
  std::fflush(stdout);
  return absl::OkStatus();
}

}  // namespace plait::bench
