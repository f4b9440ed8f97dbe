#include "plait/tools/serve/connection.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace plait::serve {

Connection::~Connection() { close(socket_); }

bool Connection::Await(short events, int stop) const {
  std::array<pollfd, 2> watched = {{{socket_, events}, {stop, POLLIN}}};
  while (!late()) {
    const auto left = ceil<std::chrono::milliseconds>(start_ + timeout_ - Clock::now()).count();
    if (poll(watched.data(), watched.size(), std::max(0, static_cast<int>(left))) > 0) {
      return watched[0].revents != 0;
    }
  }
  return false;
}

bool Connection::AwaitRequest(int stop) {
  RestartClock();
  const bool begun = !unread_.empty() || Await(POLLIN, stop);
  RestartClock();
  return begun;
}

ssize_t Connection::Read(std::span<char> to) {
  while (unread_.empty()) {
    if (!Await(POLLIN)) return -1;
    const ssize_t got = recv(socket_, buffer_.data(), buffer_.size(), MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN) continue;
    if (got <= 0) return got;
    unread_ = std::span(buffer_).first(got);
  }
  const size_t count = std::min(to.size(), unread_.size());
  std::copy_n(unread_.begin(), count, to.begin());
  unread_ = unread_.subspan(count);
  return static_cast<ssize_t>(count);
}

ssize_t Connection::Write(std::span<const char> from) {
  while (true) {
    const ssize_t sent = send(socket_, from.data(), from.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent >= 0 || errno != EAGAIN || !Await(POLLOUT)) return sent;
  }
}

void Connection::Linger() {
  shutdown(socket_, SHUT_WR);
  timeout_ = std::min(timeout_, Seconds(1));
  RestartClock();
  while (Await(POLLIN) && recv(socket_, buffer_.data(), buffer_.size(), MSG_DONTWAIT) > 0) {
  }
}

bool Connection::hung_up() const {
  pollfd watched = {socket_, POLLRDHUP};
  return poll(&watched, 1, 0) > 0;
}

}  // namespace plait::serve
