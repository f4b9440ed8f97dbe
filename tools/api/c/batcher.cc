// Batches requests, on threads and memory that several models may share.

#include "plait/dlpack.h"
#include "plait/tools/api/c/handles.h"

namespace plait::internal {
namespace {

absl::StatusOr<std::vector<std::string>> NamesOf(const char* const* names, size_t count) {
  if (names == nullptr && count > 0) return BadInput("a list of ", count, " names is null");
  const std::span all(names, count);
  if (std::ranges::count(all, nullptr) > 0) return BadInput("a name is null");
  return std::vector<std::string>(all.begin(), all.end());
}

absl::StatusOr<TensorMap> HostTensorsOf(const plait_tensors& given) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> names, NamesOf(given.names, given.count));
  if (given.tensors == nullptr && given.count > 0) return BadInput("the list of tensors is null");
  TensorMap tensors;
  for (size_t i = 0; i < given.count; ++i) {
    const std::string& name = names[i];
    if (tensors.contains(name)) return BadInput(name, ": it is listed twice");
    ABSL_ASSIGN_OR_RETURN(const std::string device, Annotate(name, DeviceOf(given.tensors[i])));
    if (device != "cpu") return BadInput(name, ": it is on ", device, ", not on the host");
    ABSL_ASSIGN_OR_RETURN(tensors[name], Annotate(name, BorrowDLPack(given.tensors[i])));
  }
  return tensors;
}

}  // namespace

extern "C" {

plait_status* plait_pool_new(int32_t threads, int64_t memory, plait_pool** pool) {
  return Making(__func__, {}, pool, [&]() -> absl::StatusOr<plait_pool*> {
    if (threads < 0 || memory < 0) {
      return BadInput("a pool's threads and memory cannot be negative");
    }
    std::optional<MemoryBudget> budget;
    if (memory > 0) budget.emplace(memory);
    return new plait_pool{SharedThreads(threads), std::move(budget)};
  });
}

void plait_pool_free(plait_pool* pool) { delete pool; }

plait_status* plait_batcher_new(const plait_session* session, const plait_batcher_options* options,
                                plait_batcher** batcher) {
  return Making(__func__, {session}, batcher, [&]() -> absl::StatusOr<plait_batcher*> {
    ABSL_ASSIGN_OR_RETURN(const plait_batcher_options given, ReadOptions(options));
    BatcherOptions limits{.max_running = given.max_running};
    if (given.pool != nullptr) limits.budget = given.pool->budget;
    if (given.max_rows != 0) limits.max_rows = given.max_rows;
    if (given.max_waiting != 0) limits.max_waiting = given.max_waiting;
    ABSL_ASSIGN_OR_RETURN(Batcher made, Batcher::Create(session->session, limits));
    return new plait_batcher{std::move(made)};
  });
}

void plait_batcher_free(plait_batcher* batcher) { delete batcher; }

plait_status* plait_batcher_submit(const plait_batcher* batcher, const plait_tensors* inputs,
                                   const plait_request_options* options, plait_request** request) {
  return Making(__func__, {batcher, inputs}, request, [&]() -> absl::StatusOr<plait_request*> {
    ABSL_ASSIGN_OR_RETURN(const plait_request_options given, ReadOptions(options));
    const auto promise = std::make_shared<std::promise<absl::StatusOr<TensorMap>>>();
    auto handle = std::make_unique<plait_request>(std::stop_source(), promise->get_future());
    Batcher::Request asked{.stop = handle->stop.get_token()};
    ABSL_ASSIGN_OR_RETURN(asked.inputs, HostTensorsOf(*inputs));
    ABSL_ASSIGN_OR_RETURN(asked.outputs, NamesOf(given.outputs, given.output_count));
    ABSL_ASSIGN_OR_RETURN(asked.dims, SizesOf(given.dims, given.dim_count));
    ABSL_ASSIGN_OR_RETURN(asked.timeout, TimeoutOf(given.timeout_seconds));
    batcher->batcher.Submit(std::move(asked), [promise, given](absl::StatusOr<TensorMap> answer) {
      // The callback comes first, so that its data may be freed as soon as a wait has returned.
      if (given.on_done != nullptr) given.on_done(given.data, answer.status().raw_code());
      promise->set_value(std::move(answer));
    });
    return handle.release();
  });
}

plait_status* plait_request_wait(const plait_request* request, const plait_tensors** outputs) {
  return Making(__func__, {request}, outputs, [&]() -> absl::StatusOr<const plait_tensors*> {
    const absl::StatusOr<TensorMap>& answer = request->answer.get();
    ABSL_RETURN_IF_ERROR(answer.status());
    return NewTensors({answer->begin(), answer->end()});
  });
}

void plait_request_cancel(plait_request* request) {
  if (request != nullptr) request->stop.request_stop();
}

void plait_request_free(plait_request* request) {
  if (request == nullptr) return;
  request->stop.request_stop();
  request->answer.wait();
  delete request;
}

}  // extern "C"
}  // namespace plait::internal
