#include "plait/tests/support/processes.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>
#include <tuple>

#include "plait/runtime/base/status.h"

namespace plait::test {
namespace {

struct Network {
  struct Message {
    const std::byte* from = nullptr;
    std::byte* to = nullptr;
    int64_t bytes = -1;  // It is negative until the message is sent.
    int64_t room = 0;
    bool delivered = false;
  };

  struct Channel {
    std::map<int, Message> messages;
    int sent = 0;
    int awaited = 0;
  };

  std::mutex mutex;
  std::map<std::tuple<int, int, int>, Channel> channels;
  std::vector<Message*> requests;
};

class ThreadTransport final : public HostTransport {
 public:
  ThreadTransport(std::shared_ptr<Network> network, int rank, int size)
      : network_(std::move(network)), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  std::string fault() const override { return ""; }
  void Abandon(Request& /*request*/) override {}

  Request Send(int to, int tag, const std::byte* data, int64_t bytes) override {
    const std::scoped_lock lock(network_->mutex);
    Network::Channel& channel = network_->channels[{rank_, to, tag}];
    Network::Message& message = channel.messages[channel.sent++];
    message.from = data;
    message.bytes = bytes;
    network_->requests.push_back(&message);
    return network_->requests.size() - 1;
  }

  Request Receive(int from, int tag, std::byte* data, int64_t room) override {
    const std::scoped_lock lock(network_->mutex);
    Network::Channel& channel = network_->channels[{from, rank_, tag}];
    Network::Message& message = channel.messages[channel.awaited++];
    message.to = data;
    message.room = room;
    network_->requests.push_back(&message);
    return network_->requests.size() - 1;
  }

  int64_t Test(Request& request) override {
    const std::scoped_lock lock(network_->mutex);
    Network::Message& message = *network_->requests[request];
    if (message.bytes < 0 || message.to == nullptr) return kPending;
    if (message.bytes > message.room) return kBroken;
    if (!std::exchange(message.delivered, true)) {
      std::copy_n(message.from, message.bytes, message.to);
    }
    return message.bytes;
  }

 private:
  std::shared_ptr<Network> network_;
  int rank_;
  int size_;
};

}  // namespace

std::vector<absl::Status> InProcesses(int count,
                                      const std::function<absl::Status(const Processes&)>& body,
                                      const ProcessOptions& options) {
  const auto network = std::make_shared<Network>();
  std::vector<absl::Status> statuses(count);
  std::vector<std::jthread> threads(count);
  for (int rank = 0; rank < count; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      statuses[rank] = internal::CatchExceptions([&]() -> absl::Status {
        auto transport = std::make_unique<ThreadTransport>(network, rank, count);
        ABSL_ASSIGN_OR_RETURN(const Processes all, Processes::Over(std::move(transport), options));
        return body(all);
      });
    });
  }
  threads.clear();
  return statuses;
}

}  // namespace plait::test
