// When `plait run` saves its checkpoint and its exports, and what it notes there.
#pragma once

#include <chrono>
#include <optional>

#include "plait/tools/cli/job.h"

namespace plait::cli {

// This records how far training has come.
struct Progress {
  int64_t step = 0;   // So many steps are done.
  int64_t row = 0;    // The next batch starts here.
  int64_t rows = 0;   // The data has so many. It is 0 without batches, or if that is unknown.
  int64_t epoch = 0;  // So many shuffled passes over the data are done.
  std::optional<uint64_t> shuffle;  // This seed orders the rows of the current pass.
};

// Reads the progress from the checkpoint at `path`. An empty path is a fresh start.
absl::StatusOr<Progress> ReadProgress(const std::string& path);

// Every process must make the same calls, and all get the same status.
class Checkpoints {
 public:
  Checkpoints(const Job& job, const Options& options, Session session, Progress start);

  // Saves all the files under other names and removes them, so that whatever would keep them from
  // being saved after step `last` shows before any work can be lost.
  absl::Status CheckSaving(int64_t last);

  // Saves the checkpoint if the count of steps or the clock says so.
  absl::Status SaveIfDue(Progress now);
  // Saves the checkpoint and the exports.
  absl::Status Finish(Progress now);
  // Saves the checkpoint of a run that has failed, and adds where it is to `failure`. Without
  // --save, the checkpoint goes beside the first export.
  absl::Status Rescue(Progress now, const absl::Status& failure);

 private:
  using Clock = std::chrono::steady_clock;

  // The run saves to this file, unless another program writes to it in the meantime.
  struct SavedFile {
    // Moves to a new name if the file is no longer what this run last saw there.
    void AvoidOtherWriters();

    std::string path;
    std::string version;
  };

  absl::Status Save(Progress now);
  absl::Status SaveAs(const std::string& path, Progress now);

  const Job& job_;
  const Options& options_;
  Session session_;
  Progress start_;
  SavedFile checkpoint_;
  std::vector<SavedFile> exports_;  // These match those of the job.
  std::optional<int64_t> saved_step_;
  Clock::time_point saved_at_ = Clock::now();
  std::chrono::duration<double> saving_took_{};
};

}  // namespace plait::cli
