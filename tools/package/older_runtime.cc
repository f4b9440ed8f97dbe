// A process must have one libstdc++: two copies share their locales' ids but not their tables.
// So Plait's libraries use the host's, which may be as old as GCC 12's. This file supplies the
// functions that code from a newer GCC calls and that library lacks.
#include <cxxabi.h>

#include <exception>
#include <ios>
#include <string>

#if _GLIBCXX_RELEASE >= 13
// NOLINTNEXTLINE(bugprone-std-namespace-modification)
template void std::string::_M_replace_cold(char*, size_t, const char*, size_t, size_t);
#endif

namespace plait::internal {

[[noreturn]] void CallTerminate(void* exception) noexcept asm("__cxa_call_terminate");
void CallTerminate(void* exception) noexcept {
  if (exception != nullptr) abi::__cxa_begin_catch(exception);
  std::terminate();
}

// <iostream> only names this function, to require a library that constructs the streams itself.
[[gnu::constructor]] void ConstructStreams() asm("_ZSt21ios_base_library_initv");
void ConstructStreams() { static const std::ios_base::Init kStreams; }

}  // namespace plait::internal
