// An HTTP/1.1 server with a thread for each connection. Only http.cc includes the HTTP library.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "plait/tools/serve/options.h"

namespace plait::serve {

// In a body that has binary tensors, this header gives the length of the JSON before them.
inline constexpr const char* kJsonLength = "Inference-Header-Content-Length";

struct Response {
  int code = 200;
  std::string body;
  std::string content_type = "application/json";
  std::optional<size_t> json_length;
};

struct Request {
  std::string_view method;
  std::string_view path;
  std::optional<std::string> json_length;
  // A POST's body waits in the socket until this is called. It returns the refusal, if any.
  std::function<std::optional<Response>(std::string& body)> read_body;
  std::function<bool()> abandoned;
};

// A site answers the requests. Any number of threads call it at once.
class Site {
 public:
  virtual ~Site() = default;
  virtual Response Answer(const Request& request) = 0;
  virtual Response Refusal(int code, std::string_view message) const = 0;
  // The server calls this for each response, including those that did not come from `Answer`.
  virtual void Count(int code) = 0;
};

class HttpServer {
 public:
  explicit HttpServer(const Options& options);
  ~HttpServer();

  // Returns the port. On failure `errno` has the reason, or is 0 if the host is unknown.
  std::optional<int> Listen();

  // Serves until the eventfd `stop` is readable and the requests that have begun are answered.
  // Returns false if it had to stop because it could no longer accept connections.
  bool Run(Site& site, int stop);

 private:
  class Library;
  std::unique_ptr<Library> library_;
};

}  // namespace plait::serve
