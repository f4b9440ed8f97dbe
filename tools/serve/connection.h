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

  // Takes the socket, which must not block.
  Connection(int socket, Seconds patience) : socket_(socket), patience_(patience) {}
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  // Gives the client its whole time again.
  void RestartClock() { start_ = Clock::now(); }
  bool late() const { return Clock::now() - start_ >= patience_; }

  // Whether a request begins before the client is late, or the descriptor `stop` is readable.
  bool AwaitRequest(int stop);

  // As read(2) and write(2).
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
  Seconds patience_;
  Clock::time_point start_ = Clock::now();
  std::array<char, 16384> buffer_;
  std::span<char> unread_;
};

}  // namespace plait::serve
