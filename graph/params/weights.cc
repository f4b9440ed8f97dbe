#include "plait/graph/params/weights.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <ranges>
#include <set>

#include <absl/strings/strip.h>

#include "plait/graph/ir/dims.h"
#include "plait/graph/params/saved_params.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

// Says how a tensor from a file will be used.
struct Use {
  TensorParts parts;
  bool in_place = false;  // The session's CPUs will read it where it is, in every run.
};

absl::StatusOr<Tensor> ReadStored(const TensorFile& weights, const std::string& key,
                                  const Shape& shape, DType dtype, const Use& use) {
  ABSL_ASSIGN_OR_RETURN(const Shape stored, weights.ShapeOf(key));
  if (!SplitsAxes(stored, shape)) {
    return BadInput("it is declared as ", ToString(shape), " but \"", key, "\" is stored as ",
                    ToString(stored));
  }
  if (stored == shape) {
    return use.in_place ? weights.ReadWeights(key, dtype) : weights.Read(key, use.parts);
  }
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, weights.Read(key));
  ABSL_ASSIGN_OR_RETURN(tensor, tensor.To(tensor.dtype()));
  return tensor.View(Layout::Dense(tensor.dtype(), shape));
}

// A file that another program wrote has no version, and is taken as it is.
absl::Status CheckVersion(const Metadata& metadata) {
  for (const auto& [key, kind] : {std::pair(kCheckpointKey, "checkpoint"), {kWeightsKey, "file"}}) {
    const auto version = metadata.find(key);
    if (version == metadata.end() || version->second == kSavedVersion) continue;
    return BadInput("the ", kind, " is of format version ", version->second,
                    ", and this Plait reads version ", kSavedVersion, "; use a later Plait");
  }
  return absl::OkStatus();
}

// Decides where each param's values come from.
class ParamSource {
 public:
  static absl::StatusOr<ParamSource> Open(const Program& program, const SessionOptions& options,
                                          bool resuming) {
    ParamSource source(program, options, resuming);
    const std::string& path = resuming ? options.checkpoint : program.weights;
    if (path.empty()) return source;
    ABSL_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(path));
    const Metadata& metadata = file.metadata();
    ABSL_RETURN_IF_ERROR(Annotate(path, CheckVersion(metadata)));
    if (resuming || metadata.contains(kCheckpointKey) || metadata.contains(kWeightsKey)) {
      ABSL_ASSIGN_OR_RETURN(source.saved_names_, SavedNames(program));
    }
    source.file_ = file;
    return source;
  }

  static ParamSource WithoutFile(const Program& program, const SessionOptions& options) {
    return {program, options, /*resuming=*/false};
  }

  absl::StatusOr<Tensor> Find(int index, const Shape& shape, const Use& use) const {
    const Declaration& param = program_.params.declared[index];
    const bool from_file = resuming_ || (InFile(index) && (!param.value || FileOverrides(index)));
    if (file_ && from_file) {
      return ReadStored(*file_, KeyOf(index), shape, param.dtype, use);
    }
    if (param.value) return ValueOf(param, shape);
    if (options_.missing_param) return options_.missing_param(param);
    if (file_) return file_->ShapeOf(param.key).status();  // Its error suggests the nearest name.
    return BadInput("it has no value, and the graph names no weights file (Graph::SetWeights)");
  }

  bool IsUpdated(int index) const {
    return std::ranges::count(program_.updates, index, &Program::Update::param) > 0;
  }

  // Stored checkpoints of imported models lack the params that the importer took for constants.
  bool PredatesParam(int index) const {
    if (!file_ || !resuming_ || InFile(index)) return false;
    const Declaration& param = program_.params.declared[index];
    if (!file_->metadata().contains(kCheckpointKey)) return false;
    const bool was_constant =
        !IsFloat(param.dtype) ||
        std::ranges::all_of(param.shape, [](const Dim& dim) { return dim == 1; });
    return was_constant && !IsUpdated(index);
  }

  // AdamW's first moment has the name of SGD's momentum, but another meaning.
  absl::Status CheckSameOptimiser() const {
    if (!file_ || !resuming_) return absl::OkStatus();
    const std::set<std::string_view> keys(saved_names_.begin(), saved_names_.end());
    for (std::string_view state : std::span(saved_names_).subspan(program_.own_params())) {
      if (!absl::ConsumeSuffix(&state, ".momentum")) continue;
      const std::string variance = absl::StrCat(state, ".variance");
      if (!file_->Has(variance) || keys.contains(variance)) continue;
      return BadInput(options_.checkpoint, ": it has the state of adamw, such as ", variance,
                      ", but the graph uses sgd; to start afresh from it, give it as the weights ",
                      "(Graph::SetWeights)");
    }
    return absl::OkStatus();
  }

  // A run would silently use the constant, and not the file's tensor.
  absl::Status CheckFolded() const {
    const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    const auto values = [](const Tensor& x) { return std::span(x.data<double>(), x.size()); };
    for (const auto& [name, value] : program_.folded) {
      if (!file_ || resuming_ || !file_->Has(name)) continue;
      ABSL_ASSIGN_OR_RETURN(Tensor given, file_->Read(name));
      ABSL_ASSIGN_OR_RETURN(given, Cast(given, DType::kF64));
      ABSL_ASSIGN_OR_RETURN(const Tensor own, Cast(value, DType::kF64));
      if (std::ranges::equal(values(given), values(own), same)) continue;
      return BadInput(program_.weights, ": \"", name,
                      "\" is a constant of the model, which weights cannot change");
    }
    return absl::OkStatus();
  }

  // Weights that fit no param are the wrong file, and a run would silently use the params' values.
  absl::Status CheckRelevant() const {
    if (!file_ || resuming_) return absl::OkStatus();
    for (int index = 0; index < program_.own_params(); ++index) {
      if (InFile(index)) return absl::OkStatus();
    }
    if (program_.own_params() == 0) {
      // The file may hold just the defaults of optional inputs that are all fed.
      const auto stored = [&](const Declaration& input) { return file_->Has(input.name); };
      if (std::ranges::any_of(program_.inputs.declared, stored)) return absl::OkStatus();
      return BadInput(program_.weights, ": the graph has no params to take these weights");
    }
    return BadInput(program_.weights, ": it has no tensor for any param, such as \"",
                    program_.params.declared[0].key, "\"");
  }

 private:
  ParamSource(const Program& program, const SessionOptions& options, bool resuming)
      : program_(program), options_(options), resuming_(resuming) {}

  bool saved_by_plait() const { return !saved_names_.empty(); }

  // A file that Plait saved may hold a param elsewhere than under its key.
  std::string KeyOf(int index) const {
    const Declaration& param = program_.params.declared[index];
    if (!file_ || !saved_by_plait()) return param.key;
    if (std::string displaced = kDisplacedPrefix + param.name; file_->Has(displaced)) {
      return displaced;
    }
    return resuming_ || file_->Has(saved_names_[index]) ? saved_names_[index] : param.key;
  }
  bool InFile(int index) const { return file_ && file_->Has(KeyOf(index)); }

  // Training from weights is a fresh start, so the weights never give an optimiser its state.
  bool FileOverrides(int index) const {
    return saved_by_plait() ? index < program_.own_params() : program_.WeightsOverride(index);
  }

  const Program& program_;
  const SessionOptions& options_;
  bool resuming_;
  std::optional<TensorFile> file_;
  std::vector<std::string> saved_names_;
};

// A session that resumes takes what its checkpoint lacks from the graph and its weights.
struct ParamSources {
  static absl::StatusOr<ParamSources> Open(const Program& program, const SessionOptions& options) {
    ABSL_ASSIGN_OR_RETURN(ParamSource main,
                          ParamSource::Open(program, options, !options.checkpoint.empty()));
    return ParamSources{program, options, std::move(main)};
  }

  absl::StatusOr<const ParamSource*> For(int index) {
    if (!main.PredatesParam(index)) return &main;
    if (!afresh) {
      ABSL_ASSIGN_OR_RETURN(const ParamSource opened,
                            ParamSource::Open(program, options, /*resuming=*/false));
      afresh.emplace(opened);
    }
    return &*afresh;
  }

  const Program& program;
  const SessionOptions& options;
  ParamSource main;
  std::optional<ParamSource> afresh;
};

absl::StatusOr<Tensor> ReadWhole(const ParamSource& source, int index, const Shape& shape,
                                 const Use& use) {
  ABSL_ASSIGN_OR_RETURN(Tensor whole, source.Find(index, shape, use));
  if (whole.shape() == shape) return whole;
  return BadInput("it is declared as ", ToString(shape), " but given as ", ToString(whole.shape()));
}

// Of several processes, each reads only its own pieces and the next rank's, which it compares.
TensorParts PartsToRead(const Distribution& distribution, const Target& target) {
  const Topology& topology = target.topology;
  if (topology.processes == 1) return std::nullopt;
  std::set<Box> parts;
  for (const int rank : {topology.rank, (topology.rank + 1) % topology.processes}) {
    for (int position = topology.FirstOf(rank); position < topology.FirstOf(rank + 1); ++position) {
      if (distribution.Includes(position)) parts.insert(distribution.BoxAt(target.mesh, position));
    }
  }
  return parts;
}

absl::StatusOr<DevicePieces> LoadParam(const Declaration& param, int index,
                                       const ParamSource& source, const Target& target,
                                       RunContext& context, ParamDigests& digests) {
  const auto& [mesh, topology, threads, optimisations, max_memory] = target;
  const bool alone = topology.processes == 1;
  ABSL_ASSIGN_OR_RETURN(const Shape shape, ShapeOf(param.shape, {}));
  ABSL_ASSIGN_OR_RETURN(const Distribution distribution,
                        Distribution::Resolve(param.placement, mesh, shape));
  const auto is_split = [](const Split& split) { return split.over != 0; };
  const Use use{
      .parts = PartsToRead(distribution, target),
      .in_place = alone && topology.Gpus().empty() && !source.IsUpdated(index) &&
                  std::ranges::none_of(distribution.splits | std::views::drop(1), is_split)};
  ABSL_ASSIGN_OR_RETURN(Tensor whole, ReadWhole(source, index, shape, use));
  // The copies round floats as they go, but other conversions must be checked.
  if (!IsFloat(whole.dtype()) || !IsFloat(param.dtype)) {
    ABSL_ASSIGN_OR_RETURN(whole, AsDeclared(whole, param.dtype));
  }
  if (!alone) ABSL_RETURN_IF_ERROR(digests.Add(whole, param.dtype, distribution, mesh, topology));

  // Copying its own pieces lets a process free those that it read only to compare them.
  const Layout layout{whole.dtype(), shape, whole.strides()};
  ABSL_ASSIGN_OR_RETURN(HostCopies feed,
                        HostCopies::Feed({"", layout, param.dtype, distribution, mesh, topology,
                                          threads, /*allow_in_place=*/alone}));
  ABSL_RETURN_IF_ERROR(feed.Prepare(context.comp_nodes()));
  context.Recycle();
  const auto allocate = [&](int position, int64_t bytes) {
    return context.comp_nodes().Allocate(target.topology.devices[position], bytes);
  };
  ABSL_ASSIGN_OR_RETURN(const HostTensor bound, HostTensor::Bind(feed, whole, context, allocate));
  ABSL_RETURN_IF_ERROR(bound.Copy(context));
  return bound.pieces();
}

}  // namespace

absl::StatusOr<std::vector<DevicePieces>> LoadParams(const Program& program,
                                                     const Program& original, const Target& target,
                                                     RunContext& context,
                                                     const SessionOptions& options,
                                                     ParamDigests& digests) {
  ABSL_ASSIGN_OR_RETURN(ParamSources sources, ParamSources::Open(original, options));
  ABSL_RETURN_IF_ERROR(sources.main.CheckSameOptimiser());
  const ParamSource values = ParamSource::WithoutFile(program, options);
  const std::map<std::string_view, int> stored = ParamIndices(original);
  std::vector<DevicePieces> params;
  for (const Declaration& param : program.params.declared) {
    const ParamSource* source = &values;
    int index = Count(params);
    if (const auto found = stored.find(param.name); found != stored.end()) {
      index = found->second;
      ABSL_ASSIGN_OR_RETURN(source, sources.For(index));
    }
    ABSL_ASSIGN_OR_RETURN(params.emplace_back(),
                          Annotate(param.name + " (param)",
                                   LoadParam(param, index, *source, target, context, digests)));
  }
  ABSL_RETURN_IF_ERROR(sources.main.CheckFolded());
  ABSL_RETURN_IF_ERROR(sources.main.CheckRelevant());
  return params;
}

absl::StatusOr<ParamReader> ParamReader::Open(const Program& program,
                                              const SessionOptions& options) {
  ABSL_ASSIGN_OR_RETURN(ParamSources sources, ParamSources::Open(program, options));
  ABSL_RETURN_IF_ERROR(sources.main.CheckFolded());
  ABSL_RETURN_IF_ERROR(sources.main.CheckRelevant());
  return ParamReader{[&program, sources](int index) mutable -> absl::StatusOr<Tensor> {
    const Declaration& param = program.params.declared[index];
    const auto read = [&]() -> absl::StatusOr<Tensor> {
      ABSL_ASSIGN_OR_RETURN(const ParamSource* source, sources.For(index));
      ABSL_ASSIGN_OR_RETURN(const Shape shape, ShapeOf(param.shape, {}));
      ABSL_ASSIGN_OR_RETURN(const Tensor whole, ReadWhole(*source, index, shape, {}));
      return AsDeclared(whole, param.dtype);
    };
    ABSL_ASSIGN_OR_RETURN(const Tensor whole, Annotate(param.name + " (param)", read()));
    return whole.To(param.dtype);
  }};
}

absl::Status MoveWeightsToValues(Program& program) {
  if (program.weights.empty()) return absl::OkStatus();
  const SessionOptions options;
  ABSL_ASSIGN_OR_RETURN(const ParamReader reader, ParamReader::Open(program, options));
  for (int i = 0; Declaration& param : program.params.declared) {
    ABSL_ASSIGN_OR_RETURN(param.value, reader.read(i++));
  }
  program.weights.clear();
  return absl::OkStatus();
}

std::map<std::string_view, int> ParamIndices(const Program& program) {
  std::map<std::string_view, int> indices;
  for (int i = 0; const Declaration& param : program.params.declared) indices[param.name] = i++;
  return indices;
}

}  // namespace plait::internal
