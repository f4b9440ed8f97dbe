// Opens, describes and saves sessions.
#include <absl/strings/str_split.h>

#include "plait/tools/api/c/handles.h"

namespace plait::internal {
namespace {

absl::StatusOr<SessionOptions> SessionOptionsOf(const plait_session_options& given) {
  if (std::min(given.transport, given.capture) < 0 || given.transport > PLAIT_TRANSPORT_NCCL ||
      given.capture > PLAIT_CAPTURE_NEVER) {
    return BadInput("transport ", given.transport, " or capture ", given.capture,
                    " is not one of its constants");
  }
  if (given.quantize < 0 || given.quantize > PLAIT_QUANTIZE_INT4) {
    return BadInput("quantize ", given.quantize, " is not one of its constants");
  }
  SessionOptions options{
      .devices = absl::StrSplit(absl::NullSafeStringView(given.devices), ',', absl::SkipEmpty()),
      .threads = given.threads,
      .max_memory = given.max_memory,
      .cuda = {static_cast<Transport>(given.transport), static_cast<Capture>(given.capture),
               given.tf32 != 0, given.forward_sm_margin, given.backward_sm_margin},
      .checkpoint = std::string(absl::NullSafeStringView(given.checkpoint)),
      .fuse = given.no_fuse == 0,
      .join_kernels = given.no_join_kernels == 0,
      .quantize = static_cast<Quantization>(given.quantize),
      .micro_batch = given.micro_batch,
      .fully_shard = given.fully_shard != 0,
      .reproducible = given.reproducible != 0};
  ABSL_ASSIGN_OR_RETURN(options.dims, SizesOf(given.dims, given.dim_count));
  if (given.precision != nullptr) {
    ABSL_ASSIGN_OR_RETURN(options.precision, Annotate("precision", ParseDType(given.precision)));
  }
  if (given.processes != nullptr) options.processes = given.processes->processes;
  if (given.pool != nullptr) options.shared_threads = given.pool->threads;
  if (given.cache_bytes != 0) options.cache_bytes = std::max<int64_t>(given.cache_bytes, 0);
  if (given.log != nullptr) {
    options.log = [log = given.log, data = given.log_data](LogLevel level,
                                                           std::string_view message) {
      log(data, static_cast<int>(level), std::string(message).c_str());
    };
  }
  return options;
}

absl::StatusOr<plait_session*> OpenSession(absl::StatusOr<Graph> graph,
                                           const plait_session_options* asked) {
  ABSL_RETURN_IF_ERROR(graph.status());
  ABSL_ASSIGN_OR_RETURN(const plait_session_options given, ReadOptions(asked));
  ABSL_ASSIGN_OR_RETURN(const SessionOptions options, SessionOptionsOf(given));
  ABSL_ASSIGN_OR_RETURN(const std::span axes, NamedItems(given.mesh, given.mesh_count));
  for (const plait_dim& axis : axes) graph->SetMeshAxis(axis.name, axis.size);
  if (given.weights != nullptr) graph->SetWeights(given.weights);
  if (given.for_generation != 0) ABSL_RETURN_IF_ERROR(ConvertForGeneration(*graph));
  if (given.auto_shard != 0) ABSL_RETURN_IF_ERROR(AutoShard(*graph, options.dims));
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(*graph, options));

  std::vector<std::string> devices = options.devices;
  for (std::string& device : devices) device = device == "cuda" ? "cuda:0" : device;
  if (devices.empty()) devices = {"cpu"};
  std::optional<int> first;
  if (options.processes) {
    int positions = 1;
    for (const MeshAxis& axis : graph->mesh()) positions *= static_cast<int>(axis.size);
    first = options.processes->PositionsOf(positions).first;
  }
  const std::set<std::string> dims = session.dim_names();
  return new plait_session{.session = session,
                           .devices = std::move(devices),
                           .first_position = first,
                           .dims = {dims.begin(), dims.end()}};
}

absl::StatusOr<PlanReport> ReportOn(const plait_session& session, const plait_dim* dims,
                                    size_t count, Listings listings) {
  ABSL_ASSIGN_OR_RETURN(const DimSizes sizes, SizesOf(dims, count));
  return session.session.Explain(sizes, listings);
}

}  // namespace

extern "C" {

plait_status* plait_session_open(const char* path, const plait_session_options* options,
                                 plait_session** session) {
  return Making(__func__, {path}, session, [&] { return OpenSession(LoadGraph(path), options); });
}

plait_status* plait_session_open_text(const char* text, size_t length,
                                      const plait_session_options* options,
                                      plait_session** session) {
  return Making(__func__, {text}, session,
                [&] { return OpenSession(ParseGraph({text, length}), options); });
}

plait_status* plait_session_compile(const plait_graph* graph, const plait_session_options* options,
                                    plait_session** session) {
  return Making(__func__, {graph}, session,
                [&] { return OpenSession(graph->graph.Copy(), options); });
}

void plait_session_free(plait_session* session) { delete session; }

const plait_input* plait_session_input(const plait_session* session, size_t index) {
  return session == nullptr ? nullptr : session->inputs.At(index);
}

const char* plait_session_output(const plait_session* session, size_t index) {
  const plait_input* output = plait_session_output_type(session, index);
  return output == nullptr ? nullptr : output->name;
}

const plait_input* plait_session_output_type(const plait_session* session, size_t index) {
  return session == nullptr ? nullptr : session->outputs.At(index);
}

const plait_input* plait_session_state(const plait_session* session, size_t index) {
  return session == nullptr ? nullptr : session->states.At(index);
}

const char* plait_session_dim(const plait_session* session, size_t index) {
  return session == nullptr ? nullptr : NameAt(session->dims, index);
}

plait_status* plait_session_explain(const plait_session* session, const plait_dim* dims,
                                    size_t count, char** json) {
  return Making(__func__, {session}, json, [&]() -> absl::StatusOr<char*> {
    ABSL_ASSIGN_OR_RETURN(const PlanReport report,
                          ReportOn(*session, dims, count, Listings::kNone));
    return NewString(report.ToJson());
  });
}

plait_status* plait_session_listing(const plait_session* session, const plait_dim* dims,
                                    size_t count, int listing, char** text) {
  return Making(__func__, {session}, text, [&]() -> absl::StatusOr<char*> {
    if (listing < 0 || listing > PLAIT_LISTING_PICTURE) {
      return BadInput("listing ", listing, " is not one of its constants");
    }
    const Listings wanted = listing == PLAIT_LISTING_NODES ? Listings::kNodes : Listings::kAll;
    ABSL_ASSIGN_OR_RETURN(const PlanReport report, ReportOn(*session, dims, count, wanted));
    return NewString(*std::array{&report.nodes, &report.instructions, &report.picture}[listing]);
  });
}

plait_status* plait_session_warm_up(const plait_session* session, const plait_dim* dims,
                                    size_t count) {
  return Boundary(__func__, {session}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const DimSizes sizes, SizesOf(dims, count));
    return session->session.WarmUp(sizes);
  });
}

plait_status* plait_session_cache_stats(const plait_session* session, int64_t* plans,
                                        int64_t* bytes) {
  return Boundary(__func__, {session, plans, bytes}, [&] {
    const CacheStats stats = session->session.cache_stats();
    *plans = stats.plans;
    *bytes = stats.bytes;
    return absl::OkStatus();
  });
}

int plait_session_updates(const plait_session* session) {
  return static_cast<int>(session != nullptr && session->session.updates());
}

plait_status* plait_session_without_updates(const plait_session* session, plait_session** reader) {
  return Making(__func__, {session}, reader, [&] {
    return new plait_session{.session = session->session.WithoutUpdates(),
                             .devices = session->devices,
                             .first_position = session->first_position,
                             .dims = session->dims};
  });
}

plait_status* plait_session_params(const plait_session* session, const plait_tensors** params) {
  return Making(__func__, {session}, params, [&]() -> absl::StatusOr<const plait_tensors*> {
    ABSL_ASSIGN_OR_RETURN(const TensorMap all, session->session.Params());
    return NewTensors({all.begin(), all.end()});
  });
}

plait_status* plait_session_save(const plait_session* session, const char* path,
                                 const plait_save_options* options) {
  return Boundary(__func__, {session, path}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const plait_save_options given, ReadOptions(options));
    ABSL_ASSIGN_OR_RETURN(const std::span entries,
                          NamedItems(given.metadata, given.metadata_count, &plait_metadata::key));
    SaveOptions saving{.weights_only = given.weights_only != 0};
    for (const auto& [key, value] : entries) {
      if (value == nullptr) return BadInput("the metadata's value for ", key, " is null");
      saving.metadata[key] = value;
    }
    return session->session.Save(path, saving);
  });
}

plait_status* plait_session_export(const plait_session* session, const char* path,
                                   const char* model, const char* like) {
  return Boundary(__func__, {session, path}, [&] {
    return ExportModel(session->session, path,
                       {model != nullptr ? model : "", like != nullptr ? like : ""});
  });
}

plait_status* plait_read_metadata(const char* path, const char* key, char** value) {
  return Making(__func__, {path, key}, value, [&]() -> absl::StatusOr<char*> {
    ABSL_ASSIGN_OR_RETURN(const TensorFile file, TensorFile::Open(path));
    const auto found = file.metadata().find(key);
    return found == file.metadata().end() ? nullptr : NewString(found->second);
  });
}

}  // extern "C"
}  // namespace plait::internal
