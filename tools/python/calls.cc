#include "plait/tools/python/calls.h"

#include <pthread.h>
#include <unistd.h>

#include <stdexcept>
#include <vector>

#include <absl/cleanup/cleanup.h>
#include <absl/status/status_macros.h>

namespace plait::python {
namespace {

uint64_t main_thread;
thread_local std::vector<std::pair<LogLevel, std::string>> unlogged;

nb::object FromReporting(const char* function) {
  return nb::module_::import_("plait._reporting").attr(function);
}

nb::bytes BytesOf(std::string_view text) { return nb::bytes(text.data(), text.size()); }

// Once the interpreter is exiting, Python ends a daemon thread that asks for the GIL by unwinding
// it, which would abort the process. That thread sleeps here instead, as it does from Python 3.14.
void Reacquire(PyThreadState* thread) {
  absl::Cleanup hang = [] {
    while (true) pause();
  };
  PyEval_RestoreThread(thread);
  std::move(hang).Cancel();
}

}  // namespace

void FindMainThread() {
  main_thread =
      nb::cast<uint64_t>(nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
}

void Check(const absl::Status& status) {
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  if (status.ok()) return;
  const nb::object error = FromReporting("exception_for")(
      absl::StatusCodeToString(status.code()), BytesOf(status.message()), IsOutOfMemory(status));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

void WithoutGil(absl::FunctionRef<absl::Status()> work) {
  absl::Status status;
  {
    const absl::Cleanup reacquire = [thread = PyEval_SaveThread()] { Reacquire(thread); };
    status = work();
  }
  const auto messages = std::exchange(unlogged, {});
  Check(absl::OkStatus());
  for (const auto& [level, message] : messages) {
    FromReporting("log")(level == LogLevel::kWarning, BytesOf(message));
  }
  Check(status);
}

void LogLater(LogLevel level, std::string_view message) { unlogged.emplace_back(level, message); }

InUse::InUse(bool* flag, const char* what) : flag_(flag) {
  if (flag == nullptr || !std::exchange(*flag, true)) return;
  throw std::runtime_error(absl::StrCat("this ", what, " is in use; give each thread its own"));
}

InUse::~InUse() {
  if (flag_ != nullptr) *flag_ = false;
}

std::vector<GpuStream> StreamsOf(const std::map<int, uintptr_t>& handles) {
  std::vector<GpuStream> streams;
  streams.reserve(handles.size());
  for (const auto& [gpu, handle] : handles) {
    streams.push_back({gpu, std::bit_cast<void*>(handle)});
  }
  return streams;
}

void RunWithoutGil(const RunSettings* settings, absl::FunctionRef<absl::Status(RunOptions&)> run) {
  const std::stop_source stop;
  RunOptions options{.stop = stop.get_token()};
  if (PyThread_get_thread_ident() == main_thread) {
    options.poll = [&stop] {
      if (stop.stop_requested()) return;
      const nb::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) stop.request_stop();  // `Check` raises the exception.
    };
  }
  if (settings == nullptr) return WithoutGil([&] { return run(options); });

  const std::stop_callback follow(settings->stop ? settings->stop->get_token() : std::stop_token(),
                                  [&] { stop.request_stop(); });
  if (settings->timeout) options.timeout.emplace(*settings->timeout);
  options.streams = StreamsOf(settings->streams);
  const std::unique_ptr<Observer> nan_check = settings->stop_at_nan ? NewNanCheck() : nullptr;
  if (nan_check != nullptr) options.observers.push_back(nan_check.get());
  Trace trace;
  if (settings->trace) options.observers.push_back(&trace);
  WithoutGil([&] {
    absl::Status status = run(options);
    if (settings->trace) status.Update(trace.Save(*settings->trace));
    return status;
  });
}

}  // namespace plait::python
