#include "plait/graph/batch/batcher.h"

#include <future>

#include "plait/graph/batch/dispatcher.h"
#include "plait/runtime/base/status.h"

namespace plait {

using internal::BadInput;
using internal::Dispatcher;

absl::StatusOr<Batcher> Batcher::Create(Session session, const BatcherOptions& options) {
  constexpr int64_t kMostRows = 1 << 20;
  if (options.max_rows < 0 || options.max_rows > kMostRows) {
    return BadInput("max_rows cannot be ", options.max_rows, " (valid: 0 to ", kMostRows, ")");
  }
  if (options.max_running < 0) return BadInput("max_running cannot be ", options.max_running);
  if (options.max_waiting < 1) return BadInput("max_waiting cannot be ", options.max_waiting);
  if (session.engine_->inherited()) return internal::InheritedError();
  if (session.engine_->coordinator().size() > 1) {
    return BadInput(
        "a batcher cannot run a session that spans processes, since each would choose other runs");
  }
  return internal::CatchExceptions([&]() -> absl::StatusOr<Batcher> {
    return Batcher({new Dispatcher(std::move(session), options), Dispatcher::Release});
  });
}

void Batcher::Submit(Request request, Callback on_done) const {
  if (dispatcher_->runner().engine().inherited()) return on_done(internal::InheritedError());
  // The callback may destroy this copy, on another thread, before the dispatcher has returned.
  std::shared_ptr(dispatcher_)->Submit(std::move(request), std::move(on_done));
}

absl::StatusOr<TensorMap> Batcher::Run(Request request, const std::function<void()>& poll) const {
  return internal::CatchExceptions([&] {
    const auto promise = std::make_shared<std::promise<absl::StatusOr<TensorMap>>>();
    std::future<absl::StatusOr<TensorMap>> answer = promise->get_future();
    Submit(std::move(request),
           [promise](absl::StatusOr<TensorMap> given) { promise->set_value(std::move(given)); });
    while (poll &&
           answer.wait_for(internal::RunStatus::kPollInterval) == std::future_status::timeout) {
      poll();
    }
    return answer.get();
  });
}

const Session& Batcher::session() const { return dispatcher_->runner().session(); }

BatcherStats Batcher::stats() const {
  return dispatcher_->runner().engine().inherited() ? BatcherStats() : dispatcher_->stats();
}

}  // namespace plait
