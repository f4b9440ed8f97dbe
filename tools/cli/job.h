// Turning options into a graph, its settings and its inputs.
#pragma once

#include <optional>
#include <set>
#include <string>

#include <absl/strings/str_cat.h>

#include "plait/plait.h"
#include "plait/tools/cli/dataset.h"
#include "plait/tools/cli/exports.h"
#include "plait/tools/cli/options.h"

namespace plait::cli {

template <class... Parts>
absl::Status BadUsage(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Loading reads only the headers of the input files. So a plan needs no data, and a run that is
// too large is refused before any is read.
class Job {
 public:
  static absl::StatusOr<Job> Load(const Options& options);

  const Graph& graph() const { return graph_; }
  Graph TakeGraph() && { return std::move(graph_); }
  const SessionOptions& settings() const { return settings_; }

  const Dataset& data() const { return data_; }
  const Feeds& feeds() const { return data_.feeds; }
  const std::optional<Batches>& batches() const { return data_.batches; }
  const std::optional<Dataset>& validation() const { return validation_; }
  const std::vector<Export>& exports() const { return exports_; }
  // Returns whether this is the process that writes the results.
  bool is_first_process() const { return !settings_.processes || settings_.processes->rank() == 0; }
  // Gives all processes the first failure of any, as `Processes::Agree` does.
  absl::Status Agree(
      const absl::Status& status,
      const std::vector<std::pair<std::string, std::string>>& fingerprint = {}) const;

  // Returns every file of the graph, its weights, its inputs and the checkpoint that it resumes.
  const std::set<std::string>& files() const { return files_; }

  // Says what it is `doing`, on which mesh and devices.
  void Announce(std::string_view doing) const;

  // Returns text such as "dp=2,tp=3" or "1 device".
  std::string DescribeMesh() const;

  // Returns text such as "cuda:0,cuda:1" or "cpu with 2 threads".
  std::string DescribeDevices() const;

  // Reads the inputs of a job without batches. The graph must have compiled.
  absl::StatusOr<TensorMap> ReadInputs() const;

  // Compiles the graph and puts its inputs in place.
  absl::StatusOr<BoundRun> Bind() const;

  // Replaces the graph by the one that a session would run under --quantize.
  absl::Status QuantizeNow();

 private:
  absl::Status OpenData(const Options& options);
  void WarnOfIdleAxes() const;
  void ChooseDevices();
  void FillAtRandom(const Options& options, uint64_t seed);

  Graph graph_;
  SessionOptions settings_;
  Dataset data_;
  std::optional<Dataset> validation_;
  std::vector<Export> exports_;
  std::set<std::string> files_;
};

}  // namespace plait::cli
