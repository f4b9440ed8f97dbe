#include "plait/c_api.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <mutex>
#include <span>
#include <utility>

#include <absl/strings/str_split.h>

#include "plait/config.h"
#include "plait/dlpack.h"
#include "plait/plait.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

struct Cancellable {
  absl::Status Begin(double timeout_seconds) {
    if (!(timeout_seconds >= 0)) return BadInput("timeout_seconds cannot be ", timeout_seconds);
    options.timeout.reset();
    if (timeout_seconds > 0) options.timeout.emplace(timeout_seconds);
    const std::scoped_lock lock(mutex);
    options.stop = stop.get_token();
    return absl::OkStatus();
  }

  // Resets the stop source if it cancelled this work, so that a cancellation applies only once.
  absl::Status Ended(absl::Status status) {
    const std::scoped_lock lock(mutex);
    if (absl::IsCancelled(status)) stop = {};
    return status;
  }

  void Cancel() {
    const std::scoped_lock lock(mutex);
    stop.request_stop();
  }

  std::mutex mutex;  // It guards `stop`.
  std::stop_source stop;
  // These are the last call's, kept so that a warm call does not allocate.
  RunOptions options;
};

}  // namespace plait::internal

// NOLINTBEGIN(readability-identifier-naming)
struct plait_status {
  int code;
  std::string message;
};

struct plait_session {
  plait::Session session;
  std::vector<std::string> devices;
  std::vector<std::string> outputs;
  std::vector<plait_input> inputs;
  std::vector<std::vector<plait_dim>> shapes;
};

struct plait_run : plait::internal::Cancellable {
  plait::BoundRun run;  // It is destroyed before the base, which its work may still use.
  bool queued = false;
};

struct plait_generator : plait::internal::Cancellable {
  plait::Generator generator;
};
// NOLINTEND(readability-identifier-naming)

namespace plait::internal {
namespace {

// Returns the status that replaces any other that there was no memory for.
plait_status* OutOfMemory() {
  static plait_status status{PLAIT_RESOURCE_EXHAUSTED, "out of memory"};
  return &status;
}

// Runs `body` unless one of the pointers that it needs is null.
template <class Body>
plait_status* Boundary(const char* function, std::initializer_list<const void*> needed,
                       const Body& body) noexcept {
  try {
    const absl::Status status = std::ranges::count(needed, nullptr) > 0
                                    ? BadInput(function, " was given a null pointer")
                                    : CatchExceptions([&]() -> absl::Status { return body(); });
    return status.ok() ? nullptr
                       : new plait_status{status.raw_code(), std::string(status.message())};
  } catch (...) {
    return OutOfMemory();
  }
}

// Fields that the caller's version lacks become zero, and those that only it has must be zero.
template <class Options>
absl::StatusOr<Options> ReadOptions(const Options* given) {
  Options options{};
  if (given == nullptr) return options;
  const std::span bytes(reinterpret_cast<const char*>(given), given->struct_size);
  const size_t known = std::min(bytes.size(), sizeof(options));
  if (known < sizeof(options.struct_size)) return BadInput("the options' struct_size is not set");
  if (std::ranges::any_of(bytes.subspan(known), [](char byte) { return byte != 0; })) {
    return BadInput("the options have a field that Plait " PLAIT_VERSION " does not know");
  }
  std::memcpy(&options, given, known);
  return options;
}

template <class Item>
absl::StatusOr<std::span<const Item>> NamedItems(const Item* items, size_t count) {
  if (items == nullptr && count > 0) return BadInput("a list of ", count, " is null");
  const std::span all(items, count);
  if (std::ranges::count(all, nullptr, &Item::name) > 0) return BadInput("a name is null");
  return all;
}

absl::StatusOr<DimSizes> SizesOf(const plait_dim* dims, size_t count) {
  ABSL_ASSIGN_OR_RETURN(const std::span given, NamedItems(dims, count));
  DimSizes sizes;
  for (const plait_dim& dim : given) sizes[dim.name] = dim.size;
  return sizes;
}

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
      .quantize = static_cast<Quantization>(given.quantize)};
  if (given.cache_bytes != 0) options.cache_bytes = std::max<int64_t>(given.cache_bytes, 0);
  if (given.log != nullptr) {
    options.log = [log = given.log, data = given.log_data](LogLevel level,
                                                           std::string_view message) {
      log(data, static_cast<int>(level), std::string(message).c_str());
    };
  }
  return options;
}

absl::Status Open(absl::StatusOr<Graph> graph, const plait_session_options* asked,
                  plait_session** opened) {
  *opened = nullptr;
  ABSL_RETURN_IF_ERROR(graph.status());
  ABSL_ASSIGN_OR_RETURN(const plait_session_options given, ReadOptions(asked));
  ABSL_ASSIGN_OR_RETURN(const SessionOptions options, SessionOptionsOf(given));
  ABSL_ASSIGN_OR_RETURN(const std::span axes, NamedItems(given.mesh, given.mesh_count));
  for (const plait_dim& axis : axes) graph->SetMeshAxis(axis.name, axis.size);
  if (given.weights != nullptr) graph->SetWeights(given.weights);
  if (given.for_generation != 0) ABSL_RETURN_IF_ERROR(ConvertForGeneration(*graph));
  if (given.auto_shard != 0) ABSL_RETURN_IF_ERROR(AutoShard(*graph));
  ABSL_ASSIGN_OR_RETURN(const Session session, Compile(*graph, options));

  auto handle = std::make_unique<plait_session>(session, options.devices, session.outputs());
  for (std::string& device : handle->devices) device = device == "cuda" ? "cuda:0" : device;
  if (handle->devices.empty()) handle->devices = {"cpu"};
  for (const Declaration& input : session.inputs()) {
    std::vector<plait_dim>& shape = handle->shapes.emplace_back();
    for (const Dim& dim : input.shape) {
      shape.push_back(dim.named() ? plait_dim{dim.name.c_str(), -1} : plait_dim{nullptr, dim.size});
    }
    handle->inputs.push_back(
        {input.name.c_str(), ToDLPack(input.dtype), Count(shape), shape.data()});
  }
  *opened = handle.release();
  return absl::OkStatus();
}

absl::StatusOr<TensorRef> RefOf(const plait_binding& binding,
                                const std::vector<std::string>& devices) {
  if (binding.tensors == nullptr) return TensorRef();
  if (binding.piece_count == 0) {
    ABSL_ASSIGN_OR_RETURN(const Tensor whole, BorrowDLPack(*binding.tensors));
    ABSL_ASSIGN_OR_RETURN(const std::string device, DeviceOf(*binding.tensors));
    return TensorRef(whole, device);
  }
  std::vector<Tensor> pieces;
  size_t rank = 0;
  for (const DLTensor& piece : std::span(binding.tensors, binding.piece_count)) {
    const std::string& wanted = devices[pieces.size() % devices.size()];
    Tensor& tensor = pieces.emplace_back();
    if (piece.dtype.bits == 0) continue;  // The position has no piece.
    ABSL_ASSIGN_OR_RETURN(tensor, BorrowDLPack(piece));
    ABSL_ASSIGN_OR_RETURN(const std::string device, DeviceOf(piece));
    if (device != wanted) {
      return BadInput("piece ", pieces.size() - 1, " is on ", device, ", not ", wanted);
    }
    rank = tensor.shape().size();
  }
  if (binding.whole_shape == nullptr && rank > 0) {
    return BadInput("it is in pieces, but has no whole_shape");
  }
  return TensorRef::InPieces({binding.whole_shape, binding.whole_shape + rank}, std::move(pieces));
}

absl::StatusOr<TensorRefs> RefsOf(const plait_binding* bindings, size_t count,
                                  const plait_session& session) {
  ABSL_ASSIGN_OR_RETURN(const std::span given, NamedItems(bindings, count));
  TensorRefs refs;
  for (const plait_binding& binding : given) {
    if (refs.contains(binding.name)) return BadInput(binding.name, ": it is listed twice");
    ABSL_ASSIGN_OR_RETURN(refs[binding.name],
                          Annotate(binding.name, RefOf(binding, session.devices)));
  }
  return refs;
}

absl::Status SetStreams(plait_run& run, const int* gpus, void* const* streams, size_t count) {
  if (count > 0 && (gpus == nullptr || streams == nullptr)) {
    return BadInput("a list of ", count, " GPUs or streams is null");
  }
  run.options.streams.clear();
  for (size_t i = 0; i < count; ++i) run.options.streams.push_back({gpus[i], streams[i]});
  return absl::OkStatus();
}

absl::Status SetOptions(plait_run& run, const plait_run_options* asked) {
  ABSL_ASSIGN_OR_RETURN(const plait_run_options given, ReadOptions(asked));
  ABSL_RETURN_IF_ERROR(run.Begin(given.timeout_seconds));
  return SetStreams(run, given.gpus, given.streams, given.stream_count);
}

}  // namespace
}  // namespace plait::internal

using namespace plait::internal;  // NOLINT(google-build-using-namespace): these must be global.

const char* plait_version() { return PLAIT_VERSION; }

int plait_status_code(const plait_status* status) {
  return status == nullptr ? PLAIT_OK : status->code;
}
const char* plait_status_message(const plait_status* status) {
  return status == nullptr ? "" : status->message.c_str();
}

void plait_status_free(plait_status* status) {
  if (status != OutOfMemory()) delete status;
}

plait_status* plait_session_open(const char* path, const plait_session_options* options,
                                 plait_session** session) {
  return Boundary(__func__, {path, static_cast<void*>(session)},
                  [&] { return Open(plait::LoadGraph(path), options, session); });
}

plait_status* plait_session_open_text(const char* text, size_t length,
                                      const plait_session_options* options,
                                      plait_session** session) {
  return Boundary(__func__, {text, static_cast<void*>(session)},
                  [&] { return Open(plait::ParseGraph({text, length}), options, session); });
}

void plait_session_free(plait_session* session) { delete session; }

const plait_input* plait_session_input(const plait_session* session, size_t index) {
  return session != nullptr && index < session->inputs.size() ? &session->inputs[index] : nullptr;
}

const char* plait_session_output(const plait_session* session, size_t index) {
  return session != nullptr && index < session->outputs.size() ? session->outputs[index].c_str()
                                                               : nullptr;
}

plait_status* plait_session_explain(const plait_session* session, const plait_dim* dims,
                                    size_t count, char** json) {
  return Boundary(__func__, {session, static_cast<void*>(json)}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const plait::DimSizes sizes, SizesOf(dims, count));
    ABSL_ASSIGN_OR_RETURN(const plait::PlanReport report, session->session.Explain(sizes));
    const std::string text = report.ToJson();
    *json = new char[text.size() + 1];
    std::copy_n(text.c_str(), text.size() + 1, *json);
    return absl::OkStatus();
  });
}

void plait_string_free(char* string) { delete[] string; }

plait_status* plait_session_warm_up(const plait_session* session, const plait_dim* dims,
                                    size_t count) {
  return Boundary(__func__, {session}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const plait::DimSizes sizes, SizesOf(dims, count));
    return session->session.WarmUp(sizes);
  });
}

plait_status* plait_run_bind(const plait_session* session, const plait_binding* inputs,
                             size_t input_count, const plait_binding* outputs, size_t output_count,
                             const plait_bind_options* options, plait_run** run) {
  return Boundary(__func__, {session, static_cast<void*>(run)}, [&]() -> absl::Status {
    *run = nullptr;
    ABSL_ASSIGN_OR_RETURN(const plait::TensorRefs read, RefsOf(inputs, input_count, *session));
    ABSL_ASSIGN_OR_RETURN(const plait::TensorRefs written, RefsOf(outputs, output_count, *session));
    ABSL_ASSIGN_OR_RETURN(const plait_bind_options given, ReadOptions(options));
    ABSL_ASSIGN_OR_RETURN(const plait::DimSizes sizes, SizesOf(given.dims, given.dim_count));
    ABSL_ASSIGN_OR_RETURN(plait::BoundRun bound, session->session.Bind(read, written, sizes));
    *run = new plait_run{{}, std::move(bound)};
    return absl::OkStatus();
  });
}

void plait_run_free(plait_run* run) { delete run; }

plait_status* plait_run_execute(plait_run* run, const plait_run_options* options) {
  return Boundary(__func__, {run}, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(SetOptions(*run, options));
    return run->Ended(run->run.Run(run->options));
  });
}

plait_status* plait_run_start(plait_run* run, const plait_run_options* options,
                              void (*on_done)(void* data, int code), void* data) {
  return Boundary(__func__, {run}, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(SetOptions(*run, options));
    return run->run.Start(run->options, [=](const absl::Status& status) {
      run->Ended(status).IgnoreError();
      if (on_done != nullptr) on_done(data, status.raw_code());
    });
  });
}

plait_status* plait_run_enqueue(plait_run* run, const int* gpus, void* const* streams,
                                size_t count) {
  return Boundary(__func__, {run, gpus, static_cast<const void*>(streams)}, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(SetStreams(*run, gpus, streams, count));
    run->queued = true;
    return run->run.Enqueue(run->options.streams);
  });
}

plait_status* plait_run_wait(plait_run* run, const plait_run_options* options) {
  return Boundary(__func__, {run}, [&]() -> absl::Status {
    ABSL_RETURN_IF_ERROR(SetOptions(*run, options));
    const absl::Status status = run->run.Wait(run->options);
    return std::exchange(run->queued, false) ? run->Ended(status) : status;
  });
}

void plait_run_cancel(plait_run* run) {
  if (run != nullptr) run->Cancel();
}

plait_status* plait_run_output(plait_run* run, const char* name,
                               DLManagedTensorVersioned** tensor) {
  return Boundary(__func__, {run, name, static_cast<void*>(tensor)}, [&]() -> absl::Status {
    *tensor = nullptr;
    ABSL_ASSIGN_OR_RETURN(const plait::Tensor output, run->run.Output(name));
    *tensor = plait::ToDLPack(output);
    return absl::OkStatus();
  });
}

plait_status* plait_generator_new(const plait_session* session,
                                  const plait_generator_options* options,
                                  plait_generator** generator) {
  return Boundary(__func__, {session, static_cast<void*>(generator)}, [&]() -> absl::Status {
    *generator = nullptr;
    ABSL_ASSIGN_OR_RETURN(const plait_generator_options given, ReadOptions(options));
    plait::GeneratorOptions sizes;
    if (given.capacity != 0) sizes.capacity = given.capacity;
    if (given.chunk != 0) sizes.chunk = given.chunk;
    ABSL_ASSIGN_OR_RETURN(plait::Generator made, plait::Generator::Create(session->session, sizes));
    *generator = new plait_generator{{}, std::move(made)};
    return absl::OkStatus();
  });
}

void plait_generator_free(plait_generator* generator) { delete generator; }

plait_status* plait_generator_append(plait_generator* generator, const int64_t* tokens,
                                     size_t count) {
  return Boundary(__func__, {generator}, [&] {
    if (tokens == nullptr && count > 0) return BadInput("a list of ", count, " tokens is null");
    return generator->generator.Append({tokens, count});
  });
}

plait_status* plait_generator_next(plait_generator* generator, const plait_next_options* options,
                                   int64_t* token) {
  return Boundary(__func__, {generator, token}, [&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const plait_next_options given, ReadOptions(options));
    ABSL_RETURN_IF_ERROR(generator->Begin(given.timeout_seconds));
    const absl::StatusOr<int64_t> next = generator->generator.Next(
        {given.temperature, given.top_k, given.top_p == 0 ? 1 : given.top_p, given.seed},
        generator->options);
    if (next.ok()) *token = *next;
    return generator->Ended(next.status());
  });
}

void plait_generator_cancel(plait_generator* generator) {
  if (generator != nullptr) generator->Cancel();
}

void plait_generator_truncate(plait_generator* generator, size_t count) {
  if (generator == nullptr) return;
  const size_t kept = std::min(count, generator->generator.tokens().size());
  generator->generator.Truncate(static_cast<int64_t>(kept));
}
