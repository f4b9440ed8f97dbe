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

// Returns the columns for the ratio, its quartiles and its target.
std::string Comparison(std::vector<double> ratios, const std::vector<double>& theirs,
                       std::optional<double> target) {
  for (size_t turn = 0; turn < ratios.size(); ++turn) ratios[turn] /= theirs[turn];
  const double ratio = Quantile(ratios, 0.5);
  const int digits = ratio < 0.05 ? 4 : 2;
  return absl::StrFormat(
      "**%.*f** | %.*f–%.*f | %s", digits, ratio, digits, Quantile(ratios, 0.25), digits,
      Quantile(ratios, 0.75),
      target ? absl::StrFormat("%.2f%s", *target, ratio > *target ? ", missed" : "") : "");
}

}  // namespace

void PrintHeading() {
  std::puts("| work | Plait | against | its figure | ratio | quartiles | target |");
  std::puts("|---|---|---|---|---|---|---|");
}

absl::Status Measure(const Case& work, bool print) {
  ABSL_ASSIGN_OR_RETURN(const Trial trial, work.start());
  std::vector<absl::StatusOr<Timer>> timers = {trial.timer};
  for (const Rival& rival : work.rivals) timers.push_back(rival.start(trial));
  std::vector<std::vector<double>> figures(timers.size());
  for (int turn = 0; turn < work.turns; ++turn) {
    for (size_t side = 0; side < timers.size(); ++side) {
      if (!timers[side].ok()) continue;
      ABSL_ASSIGN_OR_RETURN(figures[side].emplace_back(), (*timers[side])());
    }
  }
  const auto print_row = [&](const std::string& rest) {
    if (!print) return;
    absl::PrintF("| %s | %s | %s |\n", work.name, FigureOf(figures[0], work.in_bytes), rest);
  };
  if (work.rivals.empty()) print_row("| | | |");
  absl::Status result;
  for (size_t side = 1; side < timers.size(); ++side) {
    const Rival& rival = work.rivals[side - 1];
    const absl::Status& status = timers[side].status();
    if (status.ok()) {
      print_row(absl::StrFormat("%s | %s | %s", rival.name, FigureOf(figures[side], work.in_bytes),
                                Comparison(figures[0], figures[side], rival.target)));
    } else {
      print_row(absl::StrFormat("%s | none: %s | | |", rival.name, status.message()));
      if (!absl::IsUnimplemented(status)) result.Update(status);
    }
  }
  std::fflush(stdout);
  return result;
}

}  // namespace plait::bench
