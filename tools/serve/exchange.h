// One HTTP request and its response, as the code that answers it sees them.
#pragma once

#include <boost/asio/awaitable.hpp>
// GCC is wrong about the linkage of a coroutine's frame in a unity build, and about its allocator.
// It also warns that ThreadSanitizer ignores Asio's fences, whose order a mutex gives anyway.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wsubobject-linkage"
#pragma GCC diagnostic ignored "-Wmismatched-new-delete"
#pragma GCC diagnostic ignored "-Wtsan"
#endif

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>

#include "plait/tools/serve/refusal.h"

namespace plait::serve {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

template <class T = void>
using Task = boost::asio::awaitable<T>;

// In a body that has binary tensors, this header gives the length of the JSON before them.
inline constexpr const char* kJsonLength = "Inference-Header-Content-Length";

struct RequestHead {
  std::string method;
  std::string target;
  std::optional<uint64_t> length;  // A chunked body has none.
  std::optional<std::string> json_length;
};

struct ResponseHead {
  int code = 200;
  const char* content_type = "application/json";
  std::optional<int64_t> length;  // A body with no length is sent in chunks.
  std::optional<int64_t> json_length;
};

// One thread runs all exchanges, so nothing that they share needs a lock, and none may block.
class Exchange {
 public:
  virtual const RequestHead& request() const = 0;

  // The body waits in the socket until it is read. `Read` returns how many bytes it has filled in.
  virtual bool has_more_body() const = 0;
  virtual Task<size_t> Read(std::span<char> to) = 0;

  // The head goes out with the first piece. Once the client is gone, `Write` interrupts the
  // exchange and returns false.
  virtual void Begin(const ResponseHead& head) = 0;
  virtual Task<bool> Write(std::string_view piece, bool last) = 0;
  // Sends a whole response.
  virtual Task<> Respond(ResponseHead head, std::string body) = 0;

  // Returns after that long, or sooner if `Post` has run something.
  virtual Task<> Pause(std::optional<Clock::duration> longest) = 0;
  // Runs `step` on the exchanges' thread. Any thread may call this, and the exchange must not end
  // before the step has run.
  virtual void Post(std::function<void()> step) = 0;
  // Runs `work` on another thread, and throws what it throws.
  virtual Task<> Offload(std::function<void()> work) = 0;

  // An interruption requests a stop, and ends any wait for the client. `Read` then throws it.
  virtual void Interrupt(const Refusal& why) = 0;
  virtual void ThrowIfInterrupted() const = 0;
  virtual std::stop_token stop() const = 0;

  virtual bool awaits_client() const = 0;
  // Returns whether the client has all but stopped, and so may be cut off if others need its room.
  virtual bool stalled() const = 0;

 protected:
  ~Exchange() = default;
};

}  // namespace plait::serve
