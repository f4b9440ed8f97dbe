// Turning options into a graph, its settings and its inputs.
#pragma once

#include <map>
#include <string>

#include <absl/strings/str_cat.h>

#include "plait/plait.h"
#include "plait/tools/cli/batches.h"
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

  const std::optional<Batches>& batches() const { return batches_; }
  // Whether this is the process that writes the results.
  bool speaks() const { return !settings_.processes || settings_.processes->rank() == 0; }

  // Says what it is `doing`, on which mesh and devices.
  void Announce(std::string_view doing) const;

  // "dp=2,tp=3", or "1 device".
  std::string DescribeMesh() const;

  // "cuda:0,cuda:1", or "cpu with 2 threads".
  std::string DescribeDevices() const;

  // The inputs that were fed, and random ones for the rest if that was asked for.
  absl::StatusOr<TensorMap> ReadInputs() const;

  // Compiles the graph and puts its inputs in place.
  absl::StatusOr<BoundRun> Bind() const;

 private:
  struct Feed {
    TensorFile file;
    std::string tensor;
    std::string path;
  };

  absl::Status AddFeeds(const std::string& option);
  absl::Status AddFeed(const std::string& input, Feed feed);
  void WarnOfIdleAxes() const;
  void ChooseDevices();
  void FillAtRandom(const Options& options, uint64_t seed);

  Graph graph_;
  SessionOptions settings_;
  std::map<std::string, Feed> feeds_;
  std::optional<Batches> batches_;
  std::optional<uint64_t> random_seed_;
};

}  // namespace plait::cli
