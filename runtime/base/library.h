// Loads shared libraries when they are first needed, so that Plait starts without them.
#pragma once

#include <absl/status/status.h>

namespace plait::internal {

class Library {
 public:
  // If the process already has the function `probe`, that copy of the library is used.
  Library(const char* soname, const char* probe);

  template <class Function>
  Function* Find(const char* name) {
    return reinterpret_cast<Function*>(FindAddress(name));
  }

  // Returns an error if the library is missing, or if any function that was looked up is.
  const absl::Status& status() const { return status_; }

 private:
  void* FindAddress(const char* name);

  const char* soname_;
  void* handle_;
  absl::Status status_;
};

// Declares a member that points to a function, in a struct that starts with a `library`.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define PLAIT_LIBRARY_FUNCTION(name) decltype(&::name) name = library.Find<decltype(::name)>(#name)

}  // namespace plait::internal
