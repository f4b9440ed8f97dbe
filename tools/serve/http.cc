#include "plait/tools/serve/http.h"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <boost/asio/co_spawn.hpp>
#include <boost/asio/detached.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/redirect_error.hpp>
#include <boost/asio/signal_set.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/thread_pool.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/buffer_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/write.hpp>
#include <csignal>
#include <list>
#include <utility>
#include <vector>

namespace plait::serve {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;
using Parser = http::request_parser<http::buffer_body>;
using Serializer = http::response_serializer<http::buffer_body>;

constexpr size_t kLongestHead = 16 << 10;
constexpr std::chrono::milliseconds kTick(50);

// Makes an operation awaitable, and has it report to `error` instead of throwing.
auto Into(error_code& error) { return asio::redirect_error(asio::use_awaitable, error); }

Refusal HangUp() { return Refusal(kAbandoned, "the client hung up"); }

// Holds what all connections share.
struct Shared {
  const Options options;
  Site* site = nullptr;
  bool stopping = false;
  asio::io_context io{1};
  asio::thread_pool workers{2};
};

// Measures how a client keeps up while the server waits for it.
class Pace {
 public:
  explicit Pace(Seconds timeout) : timeout_(timeout) {}

  bool waiting() const { return waiting_; }
  Seconds silence() const { return waiting_ ? Clock::now() - since_ : Seconds(); }
  // Returns how far the client has fallen behind one that moves `kLeastBytes` in each timeout.
  Seconds lag() const { return waiting_ ? lag_ + silence() : Seconds(); }

  void Reset() { *this = Pace(timeout_); }
  void Wait() {
    since_ = Clock::now();
    waiting_ = true;
  }
  void Received(size_t bytes) { Moved(bytes, Seconds()); }
  // A client may be reading steadily from its socket's buffer, which takes more only in large
  // steps. So the bytes that were sent earn it time.
  void Sent(size_t bytes) { Moved(bytes, kMostTimeoutsAhead * timeout_); }

 private:
  static constexpr double kLeastBytes = 160 << 10;
  static constexpr double kMostTimeoutsAhead = 12;

  void Moved(size_t bytes, Seconds most_ahead) {
    lag_ = std::max(lag() - timeout_ * (static_cast<double>(bytes) / kLeastBytes), -most_ahead);
    waiting_ = false;
  }

  Seconds timeout_;
  bool waiting_ = false;
  Clock::time_point since_;
  Seconds lag_{};
};

class Connection final : public Exchange {
 public:
  Connection(Shared& shared, tcp::socket socket)
      : shared_(shared), socket_(std::move(socket)), pause_(shared.io) {
    error_code ignored;
    std::ignore = socket_.set_option(tcp::no_delay(true), ignored);
    // Otherwise the kernel would hold megabytes, outside the budget, for a client that never reads.
    constexpr int kMostUnsent = 128 << 10;
    setsockopt(descriptor(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &kMostUnsent, sizeof kMostUnsent);
    buffer_.reserve(kLongestHead);
  }

  // Answers the client's requests, or only sends it the refusal.
  Task<> Converse(std::optional<Refusal> refusal) {
    interruption_ = refusal;
    try {
      ThrowIfInterrupted();
      while (co_await ReadHead()) {
        co_await shared_.site->Answer(*this);
        if (interruption_ || !response_.keep_alive()) break;
        serializer_.reset();
      }
    } catch (const Refusal& thrown) {
      refusal = thrown;
    } catch (const std::bad_alloc&) {
      refusal = Refusal(503, "out of memory");
    } catch (const std::exception& error) {
      refusal = Refusal(500, error.what());
    }
    if (refusal && !serializer_) {
      const ResponseHead head = {.code = refusal->code()};
      co_await Respond(head, refusal->ToJson());
    }
    if (serializer_) co_await Linger();
  }

  int descriptor() { return socket_.native_handle(); }
  // A connection that is on its way out does not count against the limit.
  bool has_place() const { return phase_ != Phase::kClosing && !interruption_; }
  Seconds lag() const { return pace_.lag(); }

  // Ends a wait for a client that has been silent for too long.
  void CheckProgress() {
    if (!pace_.waiting()) return;
    if (phase_ == Phase::kWriting) NoteAcknowledged();
    if (phase_ == Phase::kIdle && shared_.stopping) return Cut();
    constexpr double kLongestLinger = 1;
    const double timeout = shared_.options.client_timeout;
    const double patience = phase_ == Phase::kClosing ? std::min(timeout, kLongestLinger) : timeout;
    const bool ahead = phase_ == Phase::kWriting && lag() < Seconds();
    if (pace_.silence() > Seconds(patience) && !ahead) {
      Interrupt(Refusal(408, "the request stopped arriving (--client-timeout)"));
    } else if (interruption_ && phase_ == Phase::kReading) {
      Cut();  // A cancellation is lost if it falls between two steps of an operation.
    }
  }

  const RequestHead& request() const override { return request_; }
  bool has_more_body() const override { return parser_ && !parser_->is_done(); }

  Task<size_t> Read(std::span<char> to) override {
    ThrowIfInterrupted();
    if (std::exchange(expects_continue_, false)) {
      Begin({.code = 100});
      co_await Write({}, true);
      serializer_.reset();
      pace_.Reset();
      phase_ = Phase::kReading;
    }
    http::buffer_body::value_type& body = parser_->get().body();
    body = {.data = to.data(), .size = to.size()};
    error_code error;
    pace_.Wait();
    pace_.Received(co_await http::async_read_some(socket_, buffer_, *parser_, Into(error)));
    if (error != http::error::need_buffer) CheckRead(error);
    co_return to.size() - body.size;
  }

  void Begin(const ResponseHead& head) override {
    const bool interim = head.code < 200;
    const bool modern = !parser_ || parser_->get().version() >= 11;
    response_ = {};
    response_.result(head.code);
    serializer_ = std::make_unique<Serializer>(response_);
    phase_ = Phase::kWriting;
    if (interim) return;
    response_.version(modern ? 11 : 10);
    response_.set(http::field::content_type, head.content_type);
    if (head.json_length) response_.set(kJsonLength, std::to_string(*head.json_length));
    if (head.length) {
      response_.content_length(*head.length);
    } else {
      response_.set(http::field::cache_control, "no-cache");
      response_.chunked(modern);
    }
    response_.keep_alive(head.code < 400 && !has_more_body() && parser_->keep_alive() &&
                         (head.length || modern) && !shared_.stopping);
    serializer_->split(request_.method == "HEAD");
    shared_.site->Count(head.code);
  }

  Task<bool> Write(std::string_view piece, bool last) override {
    // Beast takes a pointer to mutable bytes, but only reads them.
    response_.body() = {.data = piece.empty() ? nullptr : const_cast<char*>(piece.data()),
                        .size = piece.size(),
                        .more = !last};
    error_code error;
    while (!error && !serializer_->is_done() &&
           !(serializer_->split() && serializer_->is_header_done())) {
      pace_.Wait();
      unacknowledged_ = 0;
      pace_.Sent(co_await http::async_write_some(socket_, *serializer_, Into(error)));
    }
    if (!error || error == http::error::need_buffer) co_return true;
    Interrupt(HangUp());
    co_return false;
  }

  Task<> Respond(ResponseHead head, std::string body) override {
    head.length = body.size();
    Begin(head);
    co_await Write(body, true);
  }

  Task<> Pause(std::optional<Clock::duration> longest) override {
    pause_.expires_at(longest ? Clock::now() + *longest : Clock::time_point::max());
    error_code woken;
    co_await pause_.async_wait(Into(woken));
  }

  void Post(std::function<void()> step) override {
    asio::post(shared_.io, [this, step = std::move(step)] {
      step();
      pause_.cancel();
    });
  }

  Task<> Offload(std::function<void()> work) override {
    std::exception_ptr thrown;
    bool done = false;
    asio::post(shared_.workers, [&] {
      try {
        if (!stop_.stop_requested()) work();
      } catch (...) {
        thrown = std::current_exception();
      }
      Post([&] { done = true; });
    });
    while (!done) co_await Pause(std::nullopt);
    ThrowIfInterrupted();
    if (thrown) std::rethrow_exception(thrown);
  }

  void Interrupt(const Refusal& why) override {
    if (!interruption_) interruption_ = why;
    stop_.request_stop();
    if (pace_.waiting()) Cut();
  }

  void ThrowIfInterrupted() const override {
    if (interruption_) throw Refusal(*interruption_);
  }

  std::stop_token stop() const override { return stop_.get_token(); }
  bool awaits_client() const override { return pace_.waiting(); }
  bool stalled() const override { return lag() > Seconds(shared_.options.client_timeout / 10); }

 private:
  enum class Phase : uint8_t { kIdle, kReading, kWriting, kClosing };

  // Returns false if no request begins. A head is small, so it must arrive within one timeout.
  Task<bool> ReadHead() {
    request_ = {};
    pace_.Reset();
    parser_ = std::make_unique<Parser>();
    parser_->header_limit(kLongestHead);
    parser_->body_limit(boost::none);
    error_code error;
    while (SkipEmptyLines()) {
      phase_ = Phase::kIdle;
      if (!pace_.waiting()) pace_.Wait();
      buffer_.commit(co_await socket_.async_read_some(buffer_.prepare(kLongestHead), Into(error)));
      if (error) co_return false;
    }
    phase_ = Phase::kReading;
    pace_.Reset();
    pace_.Wait();
    while (!error && !parser_->is_header_done()) {
      co_await http::async_read_some(socket_, buffer_, *parser_, Into(error));
    }
    pace_.Received(0);
    CheckRead(error);
    NoteHead(parser_->get());
    co_return true;
  }

  // RFC 9112 lets a client send empty lines before a request. Returns whether nothing is left.
  bool SkipEmptyLines() {
    const std::string_view held(static_cast<const char*>(buffer_.data().data()), buffer_.size());
    buffer_.consume(std::min(held.find_first_not_of("\r\n"), held.size()));
    return buffer_.size() == 0;
  }

  void NoteHead(const http::request_header<>& head) {
    request_.method = head.method_string();
    request_.target = head.target();
    if (!parser_->chunked()) request_.length = parser_->content_length().value_or(0);
    if (head.contains(kJsonLength)) request_.json_length = head[kJsonLength];
    expects_continue_ = boost::beast::iequals(head[http::field::expect], "100-continue");
    const auto encoding = head[http::field::content_encoding];
    if (!encoding.empty() && !boost::beast::iequals(encoding, "identity")) {
      throw Refusal(415, "a body cannot be compressed");
    }
  }

  void CheckRead(const error_code& error) const {
    ThrowIfInterrupted();
    if (!error) return;
    throw BadRequest("the request is cut short, or is not valid HTTP/1.1: ", error.message());
  }

  // A socket becomes writable only when much has gone, which takes long on a slow link.
  void NoteAcknowledged() {
    int left = 0;
    if (ioctl(descriptor(), SIOCOUTQ, &left) != 0) return;
    if (left < unacknowledged_) {
      pace_.Sent(unacknowledged_ - left);
      pace_.Wait();
    }
    unacknowledged_ = left;
  }

  // A client that is still sending can be told why it is cut off.
  void Cut() {
    error_code ignored;
    std::ignore = phase_ == Phase::kReading ? socket_.cancel(ignored) : socket_.close(ignored);
  }

  // Closing a socket that has unread bytes resets the connection, which may destroy the response.
  Task<> Linger() {
    phase_ = Phase::kClosing;
    buffer_.clear();
    const auto end = Clock::now() + Seconds(shared_.options.client_timeout);
    error_code error;
    std::ignore = socket_.shutdown(tcp::socket::shutdown_send, error);
    while (!error && Clock::now() < end) {
      pace_.Wait();
      co_await socket_.async_read_some(buffer_.prepare(kLongestHead), Into(error));
    }
  }

  Shared& shared_;
  tcp::socket socket_;
  asio::steady_timer pause_;
  boost::beast::flat_buffer buffer_{2 * kLongestHead};
  Phase phase_ = Phase::kIdle;
  Pace pace_{Seconds(shared_.options.client_timeout)};
  int unacknowledged_ = 0;

  // An interruption is for good: the connection takes no further request.
  std::optional<Refusal> interruption_;
  std::stop_source stop_;

  std::unique_ptr<Parser> parser_;
  RequestHead request_;
  bool expects_continue_ = false;
  http::response<http::buffer_body> response_;
  std::unique_ptr<Serializer> serializer_;  // This is set once a response has begun.
};

}  // namespace

class HttpServer::Loop {
 public:
  explicit Loop(const Options& options) : shared_{options} {}

  absl::StatusOr<std::string> Listen() {
    const Options& options = shared_.options;
    const auto address = [&](int port) {
      const bool ipv6 = options.host.find(':') != std::string::npos;
      return absl::StrCat(ipv6 ? "[" + options.host + "]" : options.host, ":", port);
    };
    error_code error;
    tcp::resolver resolver(shared_.io);
    for (const auto& found : resolver.resolve(options.host, std::to_string(options.port), error)) {
      try {
        acceptor_ = tcp::acceptor(shared_.io, found.endpoint());
        signals_.add(SIGTERM, asio::signal_set::flags::restart);
        signals_.add(SIGINT, asio::signal_set::flags::restart);
        return "http://" + address(acceptor_.local_endpoint().port());
      } catch (const boost::system::system_error& failure) {
        error = failure.code();
      }
    }
    return absl::UnavailableError(
        absl::StrCat("cannot listen on ", address(options.port), ": ", error.message()));
  }

  void Run(Site& site) {
    shared_.site = &site;
    signals_.async_wait([this](const error_code& /*error*/, int /*signal*/) {
      signals_.clear();  // A second signal ends the process.
      shared_.stopping = true;
      acceptor_.close();
    });
    asio::co_spawn(shared_.io, Accept(), asio::detached);
    asio::co_spawn(shared_.io, Supervise(), asio::detached);
    shared_.io.run();
  }

 private:
  Task<> Sleep() {
    asio::steady_timer timer(shared_.io, kTick);
    co_await timer.async_wait(asio::use_awaitable);
  }

  Task<> Accept() {
    constexpr int kMostClosing = 256;
    while (!shared_.stopping) {
      try {
        if (std::ssize(connections_) < shared_.options.max_connections + kMostClosing) {
          Admit(co_await acceptor_.async_accept(asio::use_awaitable));
          continue;
        }
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
        // The process is short of descriptors or memory for now, and clients wait in the backlog.
      }
      co_await Sleep();
    }
  }

  void Admit(tcp::socket socket) {
    std::optional<Refusal> refusal;
    if (std::ranges::count_if(connections_, &Connection::has_place) >=
        shared_.options.max_connections) {
      refusal = Refusal(503, "too many connections are open (--max-connections)");
      const auto slowest = std::ranges::max_element(connections_, {}, [](const Connection& other) {
        return other.has_place() ? other.lag() : Seconds();
      });
      if (slowest->has_place() && slowest->stalled()) {
        slowest->Interrupt(Refusal(408, "the client stalled, and another needs its connection"));
        refusal.reset();
      }
    }
    const auto added = connections_.emplace(connections_.end(), shared_, std::move(socket));
    asio::co_spawn(
        shared_.io, added->Converse(std::move(refusal)),
        [this, added](const std::exception_ptr& /*thrown*/) { connections_.erase(added); });
  }

  // One timer watches all connections, so that a request costs no system calls for its timeouts.
  Task<> Supervise() {
    while (!shared_.stopping || !connections_.empty()) {
      co_await Sleep();
      try {
        for (Connection& connection : connections_) connection.CheckProgress();
        FindHangUps();
        shared_.site->Tick();
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
        // The next tick tries again.
      }
    }
  }

  // A connection that is reading or writing finds out by itself.
  void FindHangUps() {
    std::vector<pollfd> watched;
    for (Connection& connection : connections_) {
      watched.push_back({connection.awaits_client() ? -1 : connection.descriptor(), POLLRDHUP});
    }
    if (poll(watched.data(), watched.size(), 0) <= 0) return;
    for (size_t i = 0; Connection& connection : connections_) {
      if (watched[i++].revents != 0) connection.Interrupt(HangUp());
    }
  }

  Shared shared_;
  tcp::acceptor acceptor_{shared_.io};
  asio::signal_set signals_{shared_.io};
  std::list<Connection> connections_;
};

HttpServer::HttpServer(const Options& options) : loop_(std::make_unique<Loop>(options)) {}
HttpServer::~HttpServer() = default;

absl::StatusOr<std::string> HttpServer::Listen() { return loop_->Listen(); }
void HttpServer::Run(Site& site) { loop_->Run(site); }

}  // namespace plait::serve
