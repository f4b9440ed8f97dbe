#include "plait/runtime/base/library.h"

#include <dlfcn.h>

#include <absl/strings/str_cat.h>

namespace plait::internal {

Library::Library(const char* soname, const char* probe) : soname_(soname), handle_(RTLD_DEFAULT) {
  if (dlsym(RTLD_DEFAULT, probe) != nullptr) return;
  handle_ = dlopen(soname, RTLD_NOW | RTLD_LOCAL);
  if (handle_ != nullptr) return;
  const char* why = dlerror();  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread.
  status_ = absl::UnavailableError(
      absl::StrCat("cannot load ", why, "; install it, or add its folder to LD_LIBRARY_PATH"));
}

void* Library::FindAddress(const char* name) {
  void* address = status_.ok() ? dlsym(handle_, name) : nullptr;
  if (address == nullptr) {
    status_.Update(absl::UnavailableError(absl::StrCat(soname_, " is too old to have ", name)));
  }
  return address;
}

}  // namespace plait::internal
