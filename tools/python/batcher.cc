// Defines batchers, and the threads and the memory that they may share.
#include <future>

#include <absl/status/status_macros.h>

#include "plait/tools/python/calls.h"
#include "plait/tools/python/module.h"
#include "plait/tools/python/session.h"

namespace plait::python {
namespace {

// An answer that kept its part of the budget could block the request that the caller awaits first.
absl::StatusOr<TensorMap> OutsideBudget(absl::StatusOr<TensorMap> answer) {
  ABSL_RETURN_IF_ERROR(answer.status());
  for (auto& [name, tensor] : *answer) {
    ABSL_ASSIGN_OR_RETURN(tensor, CopyOf(tensor));
  }
  return answer;
}

// A request has its own copy of its inputs, so the library's threads never need the GIL.
class Request {
 public:
  Request(const Batcher& batcher, const NamedArrays& inputs, std::vector<std::string> outputs,
          DimSizes dims, std::optional<double> timeout, bool budgeted) {
    Batcher::Request request{
        .outputs = std::move(outputs), .stop = stop_.get_token(), .dims = std::move(dims)};
    for (const auto [key, value] : inputs) {
      const auto name = nb::cast<std::string>(key);
      request.inputs[name] = CopyOf(value, name);
    }
    if (timeout) request.timeout.emplace(*timeout);
    const auto promise = std::make_shared<std::promise<absl::StatusOr<TensorMap>>>();
    answer_ = promise->get_future();
    batcher.Submit(std::move(request), [promise, budgeted](absl::StatusOr<TensorMap> answer) {
      promise->set_value(budgeted ? OutsideBudget(std::move(answer)) : std::move(answer));
    });
  }
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  ~Request() { Cancel(); }

  void Cancel() const { stop_.request_stop(); }
  bool Done() const { return Await({}); }

  NamedArrays Result(const RunSettings* settings) const {
    RunWithoutGil(settings, [&](const RunOptions& options) {
      const std::stop_callback cancel(options.stop, [&] { Cancel(); });
      while (options.poll && !Await(std::chrono::milliseconds(100))) options.poll();
      return answer_.get().status();
    });
    return ToNumpy(*answer_.get());
  }

 private:
  bool Await(std::chrono::milliseconds patience) const {
    return answer_.wait_for(patience) == std::future_status::ready;
  }

  std::stop_source stop_;
  std::shared_future<absl::StatusOr<TensorMap>> answer_;
};

void DefineStats(nb::module_& module) {
  nb::class_<BatcherStats>(module, "BatcherStats")
      .def_ro("waiting", &BatcherStats::waiting)
      .def_ro("running", &BatcherStats::running)
      .def_ro("requests", &BatcherStats::requests)
      .def_ro("failures", &BatcherStats::failures)
      .def_ro("runs", &BatcherStats::runs)
      .def_ro("joined", &BatcherStats::joined)
      .def_ro("rows", &BatcherStats::rows)
      .def_prop_ro("queue_seconds",
                   [](const BatcherStats& self) { return self.queue_time.count(); })
      .def_prop_ro("run_seconds", [](const BatcherStats& self) { return self.run_time.count(); })
      .def_ro("device_lost", &BatcherStats::device_lost);
}

}  // namespace

void DefineBatchers(nb::module_& module) {
  DefineStats(module);
  nb::class_<MemoryBudget>(module, "MemoryBudget", "The bytes that batchers may hold together.")
      .def(
          "__init__",
          [](MemoryBudget* self, double limit) {
            const bool valid = limit > 0 && limit < 0x1p63;
            if (!valid) Check(BadArgument("a budget cannot be ", limit, " bytes"));
            new (self) MemoryBudget(static_cast<int64_t>(limit));
          },
          nb::arg("limit"))
      .def_prop_ro("limit", &MemoryBudget::limit)
      .def_prop_ro("used", &MemoryBudget::used);
  nb::class_<BatcherOptions>(module, "BatcherOptions")
      .def(nb::init<>())
      .def_rw("budget", &BatcherOptions::budget, nb::arg().none())
      .def_rw("max_rows", &BatcherOptions::max_rows)
      .def_rw("max_running", &BatcherOptions::max_running)
      .def_rw("max_waiting", &BatcherOptions::max_waiting);
  nb::class_<Batcher>(module, "Batcher")
      .def("__init__",
           [](Batcher* self, const OpenSession& open, const BatcherOptions& options) {
             new (self)
                 Batcher(ResultWithoutGil([&] { return Batcher::Create(open.session, options); }));
           })
      .def("stats", &Batcher::stats);
  nb::class_<Request>(module, "Request")
      .def(nb::init<const Batcher&, const NamedArrays&, std::vector<std::string>, DimSizes,
                    std::optional<double>, bool>(),
           nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg(),
           nb::keep_alive<1, 2>())
      .def("cancel", &Request::Cancel)
      .def("done", &Request::Done)
      .def("result", &Request::Result, nb::arg().none());
}

}  // namespace plait::python
