// Binds and executes runs, with their states and traces.

#include "plait/dlpack.h"
#include "plait/tools/api/c/handles.h"

namespace plait::internal {
namespace {

absl::StatusOr<TensorRef> RefOf(const plait_binding& binding, const plait_session& session) {
  if (binding.tensors == nullptr) return TensorRef();
  if (binding.piece_count == 0) {
    ABSL_ASSIGN_OR_RETURN(const Tensor whole, BorrowDLPack(*binding.tensors));
    ABSL_ASSIGN_OR_RETURN(const std::string device, DeviceOf(*binding.tensors));
    return TensorRef(whole, device);
  }
  const bool own = session.first_position && binding.whole_shape == nullptr;
  const size_t first = own ? *session.first_position : 0;
  std::vector<Tensor> pieces;
  size_t rank = 0;
  for (const DLTensor& piece : std::span(binding.tensors, binding.piece_count)) {
    const std::string& wanted = session.devices[(first + pieces.size()) % session.devices.size()];
    Tensor& tensor = pieces.emplace_back();
    if (piece.dtype.bits == 0) continue;  // The position has no piece.
    ABSL_ASSIGN_OR_RETURN(tensor, BorrowDLPack(piece));
    ABSL_ASSIGN_OR_RETURN(const std::string device, DeviceOf(piece));
    if (device != wanted) {
      return BadInput("piece ", pieces.size() - 1, " is on ", device, ", not ", wanted);
    }
    rank = tensor.shape().size();
  }
  if (own) return TensorRef::OwnPieces(std::move(pieces));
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
    ABSL_ASSIGN_OR_RETURN(refs[binding.name], Annotate(binding.name, RefOf(binding, session)));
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
  ABSL_RETURN_IF_ERROR(run.Begin(given.timeout_seconds, given.check_nan != 0, given.trace));
  return SetStreams(run, given.gpus, given.streams, given.stream_count);
}

}  // namespace

extern "C" {

plait_status* plait_state_new(const plait_session* session, const plait_dim* dims, size_t count,
                              plait_state** state) {
  return Making(__func__, {session}, state, [&]() -> absl::StatusOr<plait_state*> {
    ABSL_ASSIGN_OR_RETURN(const DimSizes sizes, SizesOf(dims, count));
    ABSL_ASSIGN_OR_RETURN(plait::State made, session->session.NewState(sizes));
    return new plait_state{std::move(made)};
  });
}

void plait_state_free(plait_state* state) { delete state; }

plait_status* plait_trace_new(plait_trace** trace) {
  return Making(__func__, {}, trace, [] { return new plait_trace; });
}

plait_status* plait_trace_save(const plait_trace* trace, const char* path) {
  return Boundary(__func__, {trace, path}, [&] { return trace->trace.Save(path); });
}

void plait_trace_free(plait_trace* trace) { delete trace; }

plait_status* plait_run_bind(const plait_session* session, const plait_binding* inputs,
                             size_t input_count, const plait_binding* outputs, size_t output_count,
                             const plait_bind_options* options, plait_run** run) {
  return Making(__func__, {session}, run, [&]() -> absl::StatusOr<plait_run*> {
    ABSL_ASSIGN_OR_RETURN(const TensorRefs read, RefsOf(inputs, input_count, *session));
    ABSL_ASSIGN_OR_RETURN(const TensorRefs written, RefsOf(outputs, output_count, *session));
    ABSL_ASSIGN_OR_RETURN(const plait_bind_options given, ReadOptions(options));
    ABSL_ASSIGN_OR_RETURN(const DimSizes sizes, SizesOf(given.dims, given.dim_count));
    const plait::State state = given.state == nullptr ? plait::State() : given.state->state;
    ABSL_ASSIGN_OR_RETURN(BoundRun bound, session->session.Bind(read, written, sizes, state));
    return new plait_run{{}, std::move(bound)};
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
  return Boundary(__func__, {run, gpus, streams}, [&]() -> absl::Status {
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
  return Making(__func__, {run, name}, tensor, [&]() -> absl::StatusOr<DLManagedTensorVersioned*> {
    ABSL_ASSIGN_OR_RETURN(const Tensor output, run->run.Output(name));
    return ToDLPack(output);
  });
}

plait_status* plait_run_own_pieces(plait_run* run, const char* name, const plait_tensors** pieces) {
  return Making(__func__, {run, name}, pieces, [&]() -> absl::StatusOr<const plait_tensors*> {
    ABSL_ASSIGN_OR_RETURN(const std::vector<Tensor> own, run->run.OwnPieces(name));
    std::vector<std::pair<std::string, Tensor>> named;
    named.reserve(own.size());
    for (const Tensor& piece : own) named.emplace_back(name, piece);
    return NewTensors(std::move(named));
  });
}

}  // extern "C"
}  // namespace plait::internal
