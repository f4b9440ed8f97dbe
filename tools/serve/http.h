// An HTTP/1.1 server on one thread. Only http.cc includes Boost.Beast.
#pragma once

#include <memory>
#include <string>

#include "plait/tools/serve/exchange.h"
#include "plait/tools/serve/options.h"

namespace plait::serve {

class Site {
 public:
  // Sends a response, or throws a `Refusal` before it has begun one.
  virtual Task<> Answer(Exchange& exchange) = 0;
  // The server calls this for each response, including those that did not come from `Answer`.
  virtual void Count(int code) = 0;
  // The server calls this about twenty times a second.
  virtual void Tick() = 0;

 protected:
  ~Site() = default;
};

class HttpServer {
 public:
  explicit HttpServer(const Options& options);
  ~HttpServer();

  // Opens the port, starts to watch for SIGTERM and SIGINT, and returns the URL.
  absl::StatusOr<std::string> Listen();

  // Serves until a signal has come and the requests that have begun are answered.
  void Run(Site& site);

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace plait::serve
