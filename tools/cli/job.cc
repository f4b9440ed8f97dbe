#include "plait/tools/cli/job.h"

#include <algorithm>
#include <filesystem>
#include <span>

#include <absl/status/status_macros.h>
#include <absl/strings/str_join.h>

#include "plait/tools/cli/destinations.h"
#include "plait/tools/cli/ignored_options.h"
#include "plait/tools/cli/overrides.h"
#include "plait/tools/cli/random.h"
#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

// A command that saves where it resumes can be repeated until it ends, from its first try on.
std::string CheckpointOf(const Options& options) {
  std::error_code error;
  if (options.resume.empty() || !SameFile(options.resume, options.save) ||
      std::filesystem::exists(options.resume, error) || error) {
    return options.resume;
  }
  Inform(options.resume + " does not exist yet, so this is the first step");
  return "";
}

// An input that training does not divide into batches may be the same for validation.
absl::StatusOr<Dataset> OpenValidation(const Options& options, const DimSizes& dims,
                                       const Dataset& training, Graph& graph) {
  ABSL_ASSIGN_OR_RETURN(Feeds feeds, OpenFeeds("--validate", options.validation, graph));
  bool one_batch = true;
  for (const Declaration& input : graph.inputs()) {
    const bool batched = training.IsBatched(input.name);
    if (const auto feed = feeds.find(input.name); feed != feeds.end()) {
      ABSL_ASSIGN_OR_RETURN(const Shape shape, feed->second.file->ShapeOf(feed->second.tensor));
      if (batched && !shape.empty() && shape[0] == 0) {
        return BadUsage("--validate: ", feed->second.path, " has no rows of ", input.name);
      }
      if (batched && (shape.empty() || shape[0] != options.batch)) one_batch = false;
    } else if (training.batches && !batched && training.feeds.contains(input.name)) {
      feeds[input.name] = training.feeds.at(input.name);
    } else {
      return BadUsage(input.name, " (input): --validate does not feed it; use --validate ",
                      input.name, "=FILE");
    }
  }
  absl::StatusOr<Dataset> data =
      Dataset::Of(graph, std::move(feeds), one_batch ? 0 : options.batch, dims);
  if (!data.ok()) return BadUsage("--validate: ", data.status().message());
  data->processes = training.processes;
  return data;
}

}  // namespace

absl::StatusOr<Job> Job::Load(const Options& options) {
  Job job;
  const ReadFiles read;
  ABSL_ASSIGN_OR_RETURN(job.graph_, LoadGraph(options.graph));
  if (options.command == "generate") ABSL_RETURN_IF_ERROR(ConvertForGeneration(job.graph_));
  ABSL_RETURN_IF_ERROR(ApplyOverrides(options, job.graph_));
  ABSL_RETURN_IF_ERROR(job.OpenData(options));
  // Opening these finds their shards. If one is faulty, the code that needs it reports that.
  for (const std::string& path : {job.graph_.weights(), options.resume}) {
    if (!path.empty()) TensorFile::Open(path).IgnoreError();
  }
  ABSL_ASSIGN_OR_RETURN(job.exports_, ParseExports(options, job.graph_));
  for (const auto& [path, how] : job.exports_) {
    if (!how.like.empty()) TensorFile::Open(how.like).IgnoreError();
  }
  job.files_ = read.paths();

  job.settings_ = {options.devices, options.threads, options.max_memory, job.data_.dims};
  job.settings_.cuda = options.cuda;
  job.settings_.fuse = !options.no_fuse;
  job.settings_.quantize = options.quantize;
  job.settings_.precision = options.precision;
  job.settings_.micro_batch = options.micro_batch;
  job.settings_.fully_shard = options.fully_shard;
  job.settings_.reproducible = options.reproducible;
  job.settings_.join_kernels = !options.stop_at_nan;
  job.settings_.processes = options.processes;
  job.settings_.checkpoint = CheckpointOf(options);
  if (options.auto_shard) ABSL_RETURN_IF_ERROR(AutoShard(job.graph_, job.settings_.dims));
  job.settings_.log = [](LogLevel level, std::string_view message) {
    if (level == LogLevel::kWarning) Warn(message);
  };
  if (options.devices.empty()) job.ChooseDevices();

  if (options.random_seed) job.FillAtRandom(options, *options.random_seed);
  if (!options.mesh.empty() && options.command != "import") job.WarnOfIdleAxes();
  WarnOfIgnoredOptions(options, job);
  const std::string seed = options.random_seed ? absl::StrCat(*options.random_seed) : "none";
  // `check` goes on to edit the graph that a session would run.
  ABSL_RETURN_IF_ERROR(job.Agree(options.command == "check" ? job.QuantizeNow() : absl::OkStatus(),
                                 {{"--random", seed}}));
  return job;
}

absl::Status Job::OpenData(const Options& options) {
  ABSL_ASSIGN_OR_RETURN(const Feeds feeds, OpenFeeds("-i", options.inputs, graph_));
  ABSL_ASSIGN_OR_RETURN(const DimSizes dims, ParseDims(options.dims));
  // The prompt's length is not that of any run.
  const Feeds sized = options.command == "generate" ? Feeds() : feeds;
  ABSL_ASSIGN_OR_RETURN(data_, Dataset::Of(graph_, sized, options.batch, dims));
  data_.feeds = feeds;
  data_.random_seed = options.random_seed;
  // The first process of a check also runs the graph alone, on the whole inputs.
  if (options.processes && (options.command != "check" || options.processes->rank() > 0)) {
    data_.processes = options.processes;
  }
  if (options.validation.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(validation_, OpenValidation(options, dims, data_, graph_));
  return absl::OkStatus();
}

absl::Status Job::QuantizeNow() {
  if (settings_.quantize == Quantization::kNone) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(graph_, Quantize(graph_, settings_));
  settings_.quantize = Quantization::kNone;
  return absl::OkStatus();
}

void Job::FillAtRandom(const Options& options, uint64_t seed) {
  // The weights that the graph names need not exist, but those that --weights names must.
  std::error_code error;
  if (options.weights.empty() && !graph_.weights().empty() &&
      !std::filesystem::exists(graph_.weights(), error)) {
    if (settings_.checkpoint.empty()) {
      Warn(graph_.weights() + " does not exist, so the params are random");
    }
    graph_.SetWeights("");
  }
  settings_.missing_param = [seed, weights = graph_.weights()](const Declaration& param) {
    if (!weights.empty()) Warn(weights + " has no \"" + param.key + "\", so that param is random");
    return RandomTensor(seed, param, {});
  };
}

absl::Status Job::Agree(const absl::Status& status,
                        const std::vector<std::pair<std::string, std::string>>& fingerprint) const {
  return settings_.processes ? settings_.processes->Agree(status, fingerprint) : status;
}

void Job::WarnOfIdleAxes() const {
  // Only an axis that no declaration uses is worth the time to plan.
  const auto declared = [&](const MeshAxis& axis) {
    const auto uses = [&](const Declaration& d) {
      return d.placement.device || d.placement.axes.contains(axis.name);
    };
    return axis.size == 1 || std::ranges::any_of(graph_.inputs(), uses) ||
           std::ranges::any_of(graph_.params(), uses);
  };
  if (std::ranges::all_of(graph_.mesh(), declared)) return;
  const absl::StatusOr<PlanReport> report = Explain(graph_, settings_);
  if (!report.ok()) return;  // The command itself will say why.
  for (const std::string& axis : report->idle_axes) {
    Warn("mesh axis \"" + axis +
         "\" splits nothing, so its positions all do the same work; see --shard");
  }
}

void Job::ChooseDevices() {
  const std::vector<DeviceInfo> available = AvailableDevices();
  const auto gpus = std::span(available).subspan(1);
  for (const std::string& reason : UnusableGpus()) {
    Warn(gpus.empty() ? reason + "; using the CPU" : reason);
  }
  double positions = 1;  // The mesh has not been checked yet, and may be of any size.
  for (const MeshAxis& axis : graph_.mesh()) positions *= static_cast<double>(axis.size);
  if (settings_.processes && !gpus.empty() && positions >= 1 && positions < 1e6) {
    settings_.devices =
        settings_.processes->DealGpus(static_cast<int>(positions), static_cast<int>(gpus.size()));
    if (!settings_.devices.empty()) return;
    Warn(
        "a host has fewer GPUs than processes, so all use the CPU; let each process see all "
        "of its host's GPUs");
    settings_.devices = {"cpu"};
    return;
  }
  for (const DeviceInfo& gpu : gpus) {
    if (static_cast<double>(settings_.devices.size()) < positions) {
      settings_.devices.push_back(gpu.name);
    }
  }
  if (gpus.empty()) {
    settings_.devices = {"cpu"};
  } else if (static_cast<double>(gpus.size()) < positions) {
    Warn(absl::StrCat("the mesh's ", positions, " positions share ", gpus.size(),
                      gpus.size() == 1 ? " GPU" : " GPUs"));
  }
}

std::string Job::DescribeDevices() const {
  std::string names = absl::StrJoin(settings_.devices, ",");
  if (settings_.processes && settings_.processes->size() > 1) {
    return absl::StrCat(names, " in ", settings_.processes->size(), " processes");
  }
  if (std::ranges::count(settings_.devices, "cpu") == 0) return names;
  const int threads = settings_.threads > 0 ? settings_.threads : DefaultThreads();
  return absl::StrCat(names, " with ", threads, threads == 1 ? " thread" : " threads");
}

void Job::Announce(std::string_view doing) const {
  Inform(absl::StrCat(doing, " as ", DescribeMesh(), " on ", DescribeDevices(),
                      batches() ? ", over " + batches()->Describe() : ""));
}

std::string Job::DescribeMesh() const {
  if (graph_.mesh().empty()) return "1 device";
  const auto append = [](std::string* out, const MeshAxis& axis) {
    absl::StrAppend(out, axis.name, "=", axis.size);
  };
  return absl::StrJoin(graph_.mesh(), ",", append);
}

absl::StatusOr<TensorMap> Job::ReadInputs() const {
  ABSL_ASSIGN_OR_RETURN(const DatasetReader reader, DatasetReader::Open(graph_, data_));
  return reader.Read();
}

absl::StatusOr<BoundRun> Job::Bind() const {
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(graph_, settings_));
  ABSL_ASSIGN_OR_RETURN(const TensorMap inputs, ReadInputs());
  return session.Bind(inputs);
}

}  // namespace plait::cli
