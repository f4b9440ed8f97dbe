#include "plait/tools/cli/step_log.h"

#include <filesystem>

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

std::string HeaderOf(const Scalars& scalars) {
  std::string header = "step";
  for (const auto& [name, value] : scalars) {
    const std::string text = Printable(name);
    const bool plain = text.find_first_of(",\"") == std::string::npos;
    absl::StrAppend(&header, ",",
                    plain ? text : '"' + absl::StrReplaceAll(text, {{"\"", "\"\""}}) + '"');
  }
  return header;
}

}  // namespace

absl::StatusOr<size_t> StepLog::KeptBytes(const Scalars& scalars) const {
  const std::string header = HeaderOf(scalars);
  std::error_code error;
  if (kept_ == 0 || !std::filesystem::is_regular_file(path_, error)) return 0;
  std::ifstream old(path_);
  std::string line;
  if (!std::getline(old, line) || (old.eof() && header.starts_with(line))) return 0;
  if (absl::StripSuffix(absl::StripPrefix(line, "\xEF\xBB\xBF"), "\r") != header) {
    return BadUsage(path_, " has other columns than this run's, ", header,
                    "; give --log another name");
  }
  // A run that was killed has logged steps that its checkpoint lacks, the last maybe in part.
  size_t length = line.size();
  for (; std::getline(old, line); length += 1 + line.size()) {
    const size_t comma = line.find(',');
    int64_t step = 0;
    if (absl::SimpleAtoi(line.substr(0, comma), &step) && step > kept_) break;
    if (old.eof() && comma == std::string::npos) break;
  }
  return length;
}

absl::Status StepLog::Open(const Scalars& scalars) {
  ABSL_ASSIGN_OR_RETURN(const size_t length, KeptBytes(scalars));
  if (std::error_code error; std::filesystem::is_regular_file(path_, error)) {
    if (backs_up_ && std::filesystem::file_size(path_, error) > length + 1) {
      const std::string backup = UnusedName(path_, "old");
      if (!std::filesystem::copy_file(path_, backup, error)) {
        return absl::UnavailableError(backup + ": cannot write: " + error.message());
      }
      Warn(absl::StrCat(path_, " has rows after step ", kept_, ", so it is kept as ", backup));
    }
    std::filesystem::resize_file(path_, length, error);
  }
  file_.open(path_, std::ios::app);
  file_ << (length == 0 ? HeaderOf(scalars) : "") << '\n';
  return absl::OkStatus();
}

absl::Status StepLog::Add(int64_t step, const Scalars& scalars) {
  if (path_.empty()) return absl::OkStatus();
  if (!file_.is_open()) ABSL_RETURN_IF_ERROR(Open(scalars));
  file_ << step;
  for (const auto& [name, value] : scalars) file_ << absl::StrFormat(",%.9g", value);
  file_ << '\n' << std::flush;
  return file_ ? absl::OkStatus() : absl::UnavailableError(path_ + ": cannot write the log");
}

}  // namespace plait::cli
