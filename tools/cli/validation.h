// Scores the params on the files of --validate.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "plait/tools/cli/job.h"
#include "plait/tools/cli/step_log.h"

namespace plait::cli {

class Validation {
 public:
  static absl::StatusOr<Validation> Open(const Job& job, const Dataset& data,
                                         const Session& session);

  // Returns the names of the scores, each with the value 0.
  Scalars Zeros() const;

  // Returns the mean of each score over the batches, weighted by their rows. Every process must
  // call it.
  absl::StatusOr<Scalars> Score(const RunOptions& options) const;

 private:
  Validation(const Job& job, const Dataset& data, const Session& session, DatasetReader reader)
      : job_(&job), data_(&data), session_(session.WithoutUpdates()), reader_(std::move(reader)) {}

  absl::StatusOr<TensorRefs> Read(int64_t begin, int64_t end) const;
  absl::Status AddBatch(int64_t begin, int64_t end, const RunOptions& options, Scalars& sums) const;

  const Job* job_;
  const Dataset* data_;
  Session session_;
  DatasetReader reader_;
  TensorRefs scored_;
};

}  // namespace plait::cli
