// Defines a transport whose messages are carried by Python threads. Plait's own threads only queue
// and poll them, so they never wait for the GIL.
#include <condition_variable>
#include <deque>
#include <mutex>

#include "plait/tools/python/calls.h"
#include "plait/tools/python/module.h"

namespace plait::python {
namespace {

struct Message {
  bool incoming;
  int peer;
  int tag;
  std::byte* data;
  int64_t bytes;
  HostTransport::Request request = 0;
};

class MessageQueue {
 public:
  HostTransport::Request Add(Message message) {
    const std::scoped_lock lock(mutex_);
    message.request = ++requests_;
    untaken_.push_back(message);
    has_work_.notify_one();
    return message.request;
  }

  // Waits for the next message, and returns none once the queue is closed.
  std::optional<Message> Take() {
    std::unique_lock lock(mutex_);
    has_work_.wait(lock, [&] { return closed_ || !untaken_.empty(); });
    if (closed_) return std::nullopt;
    const Message message = untaken_.front();
    untaken_.pop_front();
    return message;
  }

  void Finish(const Message& message, const std::optional<std::string>& fault) {
    const std::scoped_lock lock(mutex_);
    finished_[message.request] = {message.bytes, fault};
    news_ = true;
    has_news_.notify_one();
  }

  // A thread that polled without sleeping would take a core from those that carry the messages.
  void AwaitNews() {
    std::unique_lock lock(mutex_);
    has_news_.wait_for(lock, std::chrono::milliseconds(1), [&] { return news_; });
    news_ = false;
  }

  void Close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    has_work_.notify_all();
  }

  // This is `HostTransport::Test`. If the request is broken, `fault` gets the reason.
  int64_t Test(HostTransport::Request request, std::string& fault) {
    const std::scoped_lock lock(mutex_);
    const auto entry = finished_.extract(request);
    if (!entry && !closed_) return HostTransport::kPending;
    const Result result = entry ? entry.mapped() : Result{.fault = "the transport is closed"};
    if (!result.fault) return result.bytes;
    fault = *result.fault;
    return HostTransport::kBroken;
  }

 private:
  struct Result {
    int64_t bytes = 0;
    std::optional<std::string> fault;
  };

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable has_news_;
  bool news_ = false;  // A message has finished since the last `AwaitNews`.
  std::deque<Message> untaken_;
  std::map<HostTransport::Request, Result> finished_;
  HostTransport::Request requests_ = 0;
  bool closed_ = false;
};

// A group that is lost is never destroyed, so the transport holds no Python object.
struct SharedQueue {
  std::shared_ptr<MessageQueue> queue = std::make_shared<MessageQueue>();
};

class QueuedTransport final : public HostTransport {
 public:
  QueuedTransport(std::shared_ptr<MessageQueue> queue, int rank, int size)
      : queue_(std::move(queue)), rank_(rank), size_(size) {}

  int rank() const override { return rank_; }
  int size() const override { return size_; }

  Request Send(int to, int tag, const std::byte* data, int64_t bytes) override {
    return queue_->Add({/*incoming=*/false, to, tag, const_cast<std::byte*>(data), bytes});
  }
  Request Receive(int from, int tag, std::byte* data, int64_t room) override {
    return queue_->Add({/*incoming=*/true, from, tag, data, room});
  }

  int64_t Test(Request& request) override { return queue_->Test(request, fault_); }
  void Idle() override { queue_->AwaitNews(); }
  void Abandon(Request& /*request*/) override {}
  std::string fault() const override { return fault_; }

 private:
  std::shared_ptr<MessageQueue> queue_;
  int rank_;
  int size_;
  std::string fault_;
};

// Runs Python's signal handlers, and returns whether one has raised. `Check` raises that again.
bool Interrupted() {
  const nb::gil_scoped_acquire gil;
  return PyErr_Occurred() != nullptr || PyErr_CheckSignals() != 0;
}

Processes JoinOver(const SharedQueue& self, int rank, int size, double patience) {
  const ProcessOptions options{.patience = std::chrono::duration<double>(patience),
                               .cancelled = Interrupted};
  return ResultWithoutGil([&] {
    return Processes::Over(std::make_unique<QueuedTransport>(self.queue, rank, size), options);
  });
}

}  // namespace

void DefineTorchTransport(nb::module_& module) {
  nb::class_<Message>(module, "Message")
      .def_ro("incoming", &Message::incoming)
      .def_ro("peer", &Message::peer)
      .def_ro("tag", &Message::tag)
      .def_ro("bytes", &Message::bytes)
      .def("memory", [](const Message& self) {
        char* data = reinterpret_cast<char*>(self.data);
        return nb::steal(PyMemoryView_FromMemory(data, self.bytes, PyBUF_WRITE));
      });
  using Self = const SharedQueue&;
  nb::class_<SharedQueue>(module, "MessageQueue")
      .def(nb::init<>())
      .def("join", JoinOver)
      .def("take",
           [](Self self) {
             std::optional<Message> message;
             WithoutGil([&] { return message = self.queue->Take(), absl::OkStatus(); });
             return message;
           })
      .def(
          "finish",
          [](Self self, const Message& message, const std::optional<std::string>& fault) {
            self.queue->Finish(message, fault);
          },
          nb::arg(), nb::arg().none())
      .def("close", [](Self self) { self.queue->Close(); });
  module.def("gather", [](const Processes& processes, const std::string& text) {
    return ResultWithoutGil([&] { return processes.Gather(text); });
  });
}

}  // namespace plait::python
