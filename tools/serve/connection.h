// One client's socket. No call waits past the deadline, however the client paces its bytes.
#pragma once

#include <sys/types.h>

#include <array>
#include <chrono>
#include <span>

namespace plait::serve {

class Connection {
 public:
  using Seconds = std::chrono::duration<double>;

  // The connection takes ownership of the socket.
  Connection(int socket, Seconds timeout) : socket_(socket), timeout_(timeout) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  // Gives the client its whole time again.
  void RestartClock() { start_ = Clock::now(); }
  bool late() const { return Clock::now() - start_ >= timeout_; }

  // Returns false if the client is late, or `stop` is readable, before a request begins.
  bool AwaitRequest(int stop);

  // These behave as read(2) and write(2) do.
  ssize_t Read(std::span<char> to);
  ssize_t Write(std::span<const char> from);

  // Closing with bytes unread resets the connection, which can cost the client its answer. This
  // discards them until the client closes, for a second at most.
  void Linger();

  bool hung_up() const;

 private:
  using Clock = std::chrono::steady_clock;

  bool Await(short events, int stop = -1) const;

  int socket_;
  Seconds timeout_;
  Clock::time_point start_ = Clock::now();
  std::array<char, 16384> buffer_;
  std::span<char> unread_;
};

}  // namespace plait::serve
