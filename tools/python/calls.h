// Calls the library from Python: without the GIL, open to signals, and with exceptions for errors.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stop_token>
#include <string_view>
#include <utility>

#include <absl/functional/function_ref.h>
#include <absl/strings/str_cat.h>

#include "plait/tools/python/casters.h"

namespace plait::python {

template <class... Parts>
absl::Status BadArgument(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// This must come before the other functions.
void FindMainThread();

// Raises the exception that a callback or a signal handler has left, or else that of `status`.
void Check(const absl::Status& status);

template <class T>
T Check(absl::StatusOr<T> result) {
  Check(result.status());
  return *std::move(result);
}

// Calls `work` while other Python threads run, and then checks its status.
void WithoutGil(absl::FunctionRef<absl::Status()> work);

template <class Work>
auto ResultWithoutGil(const Work& work) {
  decltype(work()) result;
  WithoutGil([&] { return (result = work()).status(); });
  return *std::move(result);
}

// Keeps a message until `WithoutGil` can give it to Python's logging.
void LogLater(LogLevel level, std::string_view message);

// Marks an object as in use for as long as it lives, since the GIL no longer keeps other threads
// out. It raises an exception if the object is in use already. A null flag marks nothing.
class InUse {
 public:
  InUse(bool* flag, const char* what);
  InUse(const InUse&) = delete;
  InUse& operator=(const InUse&) = delete;
  ~InUse();

 private:
  bool* flag_;
};

// These are the options of one run, as Python gives them.
struct RunSettings {
  std::optional<double> timeout;
  std::optional<std::stop_source> stop;
  std::optional<std::filesystem::path> trace;
  bool stop_at_nan = false;
  std::map<int, uintptr_t> streams;
};

std::vector<GpuStream> StreamsOf(const std::map<int, uintptr_t>& handles);

// Calls `run` without the GIL, with the options that `settings` describe, if there are any. On the
// main thread, signal handlers run meanwhile, and one that raises an exception stops the run.
void RunWithoutGil(const RunSettings* settings, absl::FunctionRef<absl::Status(RunOptions&)> run);

}  // namespace plait::python
