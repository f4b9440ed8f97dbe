#include "plait/tools/serve/http.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <future>
#include <list>
#include <thread>
#include <utility>

#define CPPHTTPLIB_LISTEN_BACKLOG SOMAXCONN
#include <httplib.h>

#include "plait/tools/serve/connection.h"

namespace plait::serve {
namespace {

// This stream carries one request and its response. The library's own stream restarts its timeout
// at each read, so a client that sends a byte now and then could stay for ever.
class Exchange final : public httplib::Stream {
 public:
  explicit Exchange(Connection& client) : connection(client) {}

  ssize_t read(char* to, size_t size) override { return connection.Read({to, size}); }
  ssize_t write(const char* from, size_t size) override { return connection.Write({from, size}); }

  bool is_readable() const override { return false; }
  bool wait_readable() const override { return true; }
  bool wait_writable() const override { return true; }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const override {}
  socket_t socket() const override { return INVALID_SOCKET; }
  time_t duration() const override { return 0; }

  Connection& connection;
  std::string path;
  bool last = false;
};

// The library's hooks are not told which stream they serve.
thread_local Exchange* exchange = nullptr;

void Fill(httplib::Response& to, Response from) {
  to.status = from.code;
  to.set_content(std::move(from.body), from.content_type);
  if (from.json_length) to.set_header(kJsonLength, std::to_string(*from.json_length));
}

bool IsReadable(int descriptor, int timeout_ms = 0) {
  pollfd watched = {descriptor, POLLIN};
  return poll(&watched, 1, timeout_ms) > 0;
}

// Hands each new socket over at once. The library's own pool can leave one waiting behind a
// connection that stays open, and cannot answer a client that it turns away.
class ImmediateQueue final : public httplib::TaskQueue {
 public:
  bool enqueue(std::function<void()> task) override {
    task();
    return true;
  }
  void shutdown() override {}
};

}  // namespace

class HttpServer::Library final : httplib::Server {
 public:
  explicit Library(serve::Options options) : options_(std::move(options)) {}

  std::optional<int> Listen() {
    // The default, SO_REUSEPORT, would let two servers share a port unawares.
    set_socket_options([](socket_t socket) {
      const int on = 1;
      setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
    });
    set_tcp_nodelay(true);
    errno = 0;
    int port = options_.port;
    if (port == 0) {
      port = bind_to_any_port(options_.host);
    } else if (!bind_to_port(options_.host, port)) {
      port = -1;
    }
    return port < 0 ? std::nullopt : std::optional(port);
  }

  bool Run(Site& site, int stop) {
    site_ = &site;
    stop_ = stop;
    SetHooks();
    new_task_queue = [] { return new ImmediateQueue; };
    const std::jthread stopper([this] {
      while (!IsReadable(stop_, /*timeout_ms=*/-1)) continue;
      wait_until_ready();
      Server::stop();
    });
    const bool stopped = listen_after_bind();
    eventfd_write(stop_, 1);  // If listening failed, this ends the other threads.
    conversations_.clear();
    return stopped;
  }

 private:
  bool process_and_close_socket(socket_t socket) override {
    const auto connection =
        std::make_shared<Connection>(socket, Connection::Seconds(options_.client_timeout));
    conversations_.remove_if([](const std::future<void>& conversation) {
      return conversation.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
    });
    if (std::ssize(conversations_) >= options_.max_connections) {
      TurnAway(*connection, "too many connections are open (--max-connections)");
      return false;
    }
    try {
      conversations_.push_back(
          std::async(std::launch::async, &Library::Converse, this, connection));
    } catch (const std::system_error&) {
      TurnAway(*connection, "the server cannot start another thread");
    }
    return true;
  }

  void TurnAway(Connection& connection, std::string_view why) {
    const Response refusal = site_->Refusal(503, why);
    site_->Count(refusal.code);
    connection.Write("HTTP/1.1 503 Service Unavailable\r\nConnection: close\r\nContent-Type: " +
                     refusal.content_type + "\r\nContent-Length: " +
                     std::to_string(refusal.body.size()) + "\r\n\r\n" + refusal.body);
  }

  // The connection is taken by value so that it closes now, and not when the thread is joined.
  void Converse(std::shared_ptr<Connection> connection) {  // NOLINT(performance-*-value-param)
    while (connection->AwaitRequest(stop_)) {
      Exchange current(*connection);
      exchange = &current;
      // The site does the routing, and never sends a range or parses a form.
      const auto simplify = [&](httplib::Request& request) {
        current.path = std::exchange(request.path, "/");
        request.ranges.clear();
        request.headers.erase("Content-Type");
      };
      if (!process_request(current, {}, 0, {}, 0, false, current.last, simplify)) return;
      if (current.last) return connection->Linger();
    }
  }

  void SetHooks() {
    using In = const httplib::Request&;
    using Out = httplib::Response&;
    set_payload_max_length(options_.max_body);
    set_pre_routing_handler([this](In in, Out out) {
      if (in.method == "POST") return HandlerResponse::Unhandled;
      Fill(out, Answer(in, {}));
      return HandlerResponse::Handled;
    });
    Post("/", [this](In in, Out out, const httplib::ContentReader& reader) {
      Fill(out, Answer(in, [&](std::string& body) { return ReadBody(in, out, reader, body); }));
    });
    set_expect_100_continue_handler(
        [this](In in, Out out) { return TooLarge(in) ? out.status = 413 : 100; });
    set_error_handler([this](In /*in*/, Out out) {
      if (out.body.empty()) Fill(out, Unreadable(out.status));
    });
    set_post_routing_handler([this](In /*in*/, Out out) {
      site_->Count(out.status);
      exchange->connection.RestartClock();
      exchange->last |= out.has_header("Connection") || IsReadable(stop_);
      out.headers.erase("Keep-Alive");
      if (exchange->last && !out.has_header("Connection")) out.set_header("Connection", "close");
    });
  }

  Response Answer(const httplib::Request& in, decltype(Request::read_body) read_body) {
    Request request = {.method = in.method,
                       .path = exchange->path,
                       .read_body = std::move(read_body),
                       .abandoned = [] { return exchange->connection.hung_up(); }};
    if (in.has_header(kJsonLength)) request.json_length = in.get_header_value(kJsonLength);
    try {
      return site_->Answer(request);
    } catch (const std::exception& error) {
      return site_->Refusal(500, error.what());
    }
  }

  bool TooLarge(const httplib::Request& in) const {
    return std::cmp_greater(in.get_header_value_u64("Content-Length"), options_.max_body);
  }

  std::optional<Response> ReadBody(const httplib::Request& in, const httplib::Response& out,
                                   const httplib::ContentReader& reader, std::string& body) const {
    if (TooLarge(in)) return Unreadable(413);
    body.reserve(in.get_header_value_u64("Content-Length"));
    const bool whole = reader([&](const char* bytes, size_t count) {
      body.append(bytes, count);
      return true;
    });
    if (whole) return std::nullopt;
    return Unreadable(std::max(out.status, 400));
  }

  // Returns a refusal that says why the library gave up on a request.
  Response Unreadable(int code) const {
    if (code == 413) {
      return site_->Refusal(code, "the body is past the limit of " +
                                      std::to_string(options_.max_body) + " bytes (--max-body)");
    }
    if (code == 415) return site_->Refusal(code, "a body cannot be compressed");
    if (exchange->connection.late()) {
      return site_->Refusal(408, "the request took too long to arrive (--client-timeout)");
    }
    return site_->Refusal(code, "the request is cut short, or is not valid HTTP/1.1");
  }

  const serve::Options options_;
  Site* site_ = nullptr;
  int stop_ = -1;
  std::list<std::future<void>> conversations_;
};

HttpServer::HttpServer(const Options& options) : library_(std::make_unique<Library>(options)) {}
HttpServer::~HttpServer() = default;

std::optional<int> HttpServer::Listen() { return library_->Listen(); }
bool HttpServer::Run(Site& site, int stop) { return library_->Run(site, stop); }

}  // namespace plait::serve
