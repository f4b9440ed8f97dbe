// A CSV file with a row for each step. A row has the step's scalars, and then the scores of the
// validation after it. A cell that has no value is empty.
#pragma once

#include <fstream>
#include <map>
#include <string>

#include <absl/status/statusor.h>

namespace plait::cli {

using Scalars = std::map<std::string, double>;

class StepLog {
 public:
  // An empty path keeps no log. A run that resumes keeps the file's rows up to step `kept`, except
  // for the scores of that step, which it computes again. With `backs_up`, a file that would lose
  // rows is first copied to a new name.
  StepLog(std::string path, int64_t kept, bool backs_up)
      : path_(std::move(path)), kept_(kept), backs_up_(backs_up) {}

  // Names the columns after these, and checks that the file has no others. The file does not change
  // until something is added.
  absl::Status SetColumns(const Scalars& scalars, const Scalars& scores);

  // Starts a step's row, which is the whole row if there are no scores.
  absl::Status Add(int64_t step, const Scalars& scalars);
  // Ends the row. Before the first `Add`, that is the row of step `kept`. `scores` may be empty.
  absl::Status AddScores(const Scalars& scores);

 private:
  struct Kept {
    size_t rows = 0;     // The rows that stay end at this byte, before their last newline.
    size_t scalars = 0;  // If the last of them is of step `kept`, its scalars end at this byte.
  };

  absl::StatusOr<Kept> FindKept() const;
  absl::Status Open();
  absl::Status Flush();

  std::string path_;
  int64_t kept_;
  bool backs_up_;
  std::string header_;
  size_t scalar_count_ = 0;
  size_t score_count_ = 0;
  std::ofstream file_;
  bool in_row_ = false;  // The file ends with a step's scalars.
};

}  // namespace plait::cli
