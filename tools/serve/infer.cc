// Answers an inference request.
#include <optional>
#include <utility>

#include "plait/tools/serve/calls.h"
#include "plait/tools/serve/elements.h"
#include "plait/tools/serve/response.h"

namespace plait::serve {
namespace {

Task<TensorMap> RunInference(const Call& call, const Inference& inference) {
  Exchange& exchange = call.exchange;
  const Batcher batcher =
      co_await call.model.ForInference(inference.optional, exchange, call.ticket);
  co_await call.ticket.Reserve(inference.bytes());
  Batcher::Request request;
  co_await RunWork(exchange, call.body.size(), [&] { request.inputs = inference.ReadTensors(); });
  call.ticket.DropBody();
  for (const Inference::Output& output : inference.outputs) request.outputs.push_back(output.name);
  request.timeout = call.ticket.TimeLeft();
  request.stop = exchange.stop();
  request.arrival = call.ticket.arrival();

  absl::StatusOr<TensorMap> outputs;
  bool done = false;
  batcher.Submit(std::move(request), [&](absl::StatusOr<TensorMap> result) {
    outputs = std::move(result);
    exchange.Post([&] { done = true; });
  });
  while (!done) co_await exchange.Pause(std::nullopt);
  exchange.ThrowIfInterrupted();
  if (!outputs.ok()) throw call.ticket.RefusalFor(outputs.status());
  co_return *std::move(outputs);
}

}  // namespace

Task<> Infer(const Call& call) {
  Exchange& exchange = call.exchange;
  Inference inference;
  co_await RunWork(exchange, call.body.size(), [&] {
    inference = Inference::Read(call.model.signature(), call.body, exchange.request().json_length);
  });
  const TensorMap outputs = co_await RunInference(call, inference);
  call.on_success();
  int64_t bytes = 0;
  for (const auto& [name, tensor] : outputs) bytes += tensor.size() * SizeOf(tensor.dtype());
  call.ticket.HoldAnswer(bytes);

  constexpr int64_t kMostKeptText = 4 << 20;
  AnswerBody body(call.model.name(), inference, outputs);
  const int64_t text_bytes = body.text_elements() * kLongestElement;
  const bool keep_text = text_bytes <= kMostKeptText && call.ticket.TryReserve(text_bytes);
  ResponseHead head;
  co_await RunWork(exchange, text_bytes, [&] { head = body.Measure(keep_text); });
  exchange.Begin(head);
  for (bool open = true; open && !body.done();) {
    const std::string_view piece = body.Next();
    open = co_await exchange.Write(piece, body.done());
  }
}

}  // namespace plait::serve
