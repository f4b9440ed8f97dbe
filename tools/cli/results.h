// The outputs of `plait run` are streamed to -o and to the summary. No batch is kept in memory.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "plait/plait.h"
#include "plait/tools/cli/batches.h"
#include "plait/tools/cli/summary.h"

namespace plait::cli {

// Checks that the outputs of the batches, joined, are those of one run on all the rows. If
// they are `logged`, scalars may belong to each batch instead.
absl::Status CheckJoinable(const Batches& batches, bool logged);

class Results {
 public:
  // Takes all the outputs of one run. An empty path saves nothing.
  static absl::StatusOr<Results> Whole(const std::string& path, const TensorMap& outputs);
  // Takes the outputs of the first batch. The batches will have `rows` rows in all.
  static absl::StatusOr<Results> Joined(const std::string& path, const TensorMap& first,
                                        const Batches& batches, int64_t rows);

  // Takes the outputs of the next batch.
  absl::Status Append(const TensorMap& outputs);

  // Puts the files in place, and returns a line for each output, in this order.
  absl::StatusOr<std::string> Commit(const std::vector<std::string>& order) &&;

 private:
  struct Output {
    TensorWriter::Entry whole;
    std::optional<int> axis;  // Without one, the first batch gives all of it.
    Summary summary;
  };

  absl::Status Start(const std::string& path, const TensorMap& first);

  std::map<std::string, Output> outputs_;
  std::optional<TensorWriter> writer_;
  bool started_ = false;
};

}  // namespace plait::cli
