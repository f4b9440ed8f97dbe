#include "plait/tools/cli/step_log.h"

#include <filesystem>
#include <utility>

#include <absl/status/status_macros.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include "plait/tools/cli/destinations.h"
#include "plait/tools/cli/job.h"
#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

std::string HeadingsOf(const Scalars& scalars) {
  std::string headings;
  for (const auto& [name, value] : scalars) {
    const std::string text = Printable(name);
    const bool plain = text.find_first_of(",\"") == std::string::npos;
    absl::StrAppend(&headings, ",",
                    plain ? text : '"' + absl::StrReplaceAll(text, {{"\"", "\"\""}}) + '"');
  }
  return headings;
}

std::string CellsOf(const Scalars& scalars, size_t columns) {
  std::string cells(columns - scalars.size(), ',');
  for (const auto& [name, value] : scalars) absl::StrAppendFormat(&cells, ",%.9g", value);
  return cells;
}

// Returns the length of the row's first cells.
size_t LengthOfCells(std::string_view row, size_t count) {
  for (size_t at = 0; at < row.size(); ++at) {
    if (row[at] == ',' && --count == 0) return at;
  }
  return row.size();
}

}  // namespace

absl::Status StepLog::SetColumns(const Scalars& scalars, const Scalars& scores) {
  header_ = "step" + HeadingsOf(scalars) + HeadingsOf(scores);
  scalar_count_ = scalars.size();
  score_count_ = scores.size();
  return FindKept().status();
}

absl::StatusOr<StepLog::Kept> StepLog::FindKept() const {
  Kept kept;
  std::error_code error;
  if (kept_ == 0 || !std::filesystem::is_regular_file(path_, error)) return kept;
  std::ifstream old(path_);
  std::string line;
  if (!std::getline(old, line) || (old.eof() && header_.starts_with(line))) return kept;
  if (absl::StripSuffix(absl::StripPrefix(line, "\xEF\xBB\xBF"), "\r") != header_) {
    return BadUsage(path_, " has other columns than this run's, ", header_,
                    "; give --log another name");
  }
  // A run that was killed has logged steps that its checkpoint lacks, the last maybe in part.
  for (kept.rows = line.size(); std::getline(old, line); kept.rows += 1 + line.size()) {
    const size_t comma = line.find(',');
    int64_t step = 0;
    if (absl::SimpleAtoi(line.substr(0, comma), &step) && step > kept_) break;
    if (old.eof() && comma == std::string::npos) break;
    kept.scalars = step == kept_ ? kept.rows + 1 + LengthOfCells(line, 1 + scalar_count_) : 0;
  }
  return kept;
}

absl::Status StepLog::Open() {
  ABSL_ASSIGN_OR_RETURN(const Kept kept, FindKept());
  in_row_ = score_count_ > 0 && kept.scalars > 0;
  if (std::error_code error; std::filesystem::is_regular_file(path_, error)) {
    if (backs_up_ && std::filesystem::file_size(path_, error) > kept.rows + 1) {
      const std::string backup = UnusedName(path_, "old");
      if (!std::filesystem::copy_file(path_, backup, error)) {
        return absl::UnavailableError(backup + ": cannot write: " + error.message());
      }
      Warn(absl::StrCat(path_, " has rows after step ", kept_, ", so it is kept as ", backup));
    }
    std::filesystem::resize_file(path_, in_row_ ? kept.scalars : kept.rows, error);
  }
  file_.open(path_, std::ios::app);
  if (!in_row_) file_ << (kept.rows == 0 ? header_ : "") << '\n';
  return absl::OkStatus();
}

absl::Status StepLog::Add(int64_t step, const Scalars& scalars) {
  if (path_.empty()) return absl::OkStatus();
  if (!file_.is_open()) ABSL_RETURN_IF_ERROR(Open());
  in_row_ = score_count_ > 0;
  file_ << step << CellsOf(scalars, scalar_count_) << (in_row_ ? "" : "\n");
  return Flush();
}

absl::Status StepLog::AddScores(const Scalars& scores) {
  if (path_.empty()) return absl::OkStatus();
  if (!file_.is_open()) ABSL_RETURN_IF_ERROR(Open());
  if (!in_row_ && !scores.empty()) ABSL_RETURN_IF_ERROR(Add(kept_, {}));
  if (std::exchange(in_row_, false)) file_ << CellsOf(scores, score_count_) << '\n';
  return Flush();
}

absl::Status StepLog::Flush() {
  return file_.flush() ? absl::OkStatus()
                       : absl::UnavailableError(path_ + ": cannot write the log");
}

}  // namespace plait::cli
