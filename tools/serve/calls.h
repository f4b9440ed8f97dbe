// The requests that run a model.
#pragma once

#include <functional>
#include <string_view>

#include "plait/tools/serve/admission.h"
#include "plait/tools/serve/exchange.h"
#include "plait/tools/serve/model.h"

namespace plait::serve {

struct Call {
  Exchange& exchange;
  Ticket& ticket;
  Model& model;
  std::string_view body;
  std::function<void()> on_success;  // This is called once the model's work is done.
};

Task<> Infer(const Call& call);
// With `stream`, each token goes out as a server-sent event.
Task<> Generate(const Call& call, bool stream);

// Does work on so many bytes of text, on another thread if it would hold up other connections.
inline Task<> RunWork(Exchange& exchange, size_t bytes, std::function<void()> work) {
  constexpr size_t kMostInline = 256 << 10;
  if (bytes > kMostInline) co_return co_await exchange.Offload(std::move(work));
  work();
}

}  // namespace plait::serve
