// A process must have one libstdc++: two copies share their locales' ids but not their tables.
// So Plait's libraries use the host's, which may be as old as GCC 11's. This file supplies the
// functions that code from a newer GCC calls and that library lacks. They are hidden.
#include <cxxabi.h>
#include <pthread.h>

#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <ios>
#include <mutex>

namespace plait::internal {

[[noreturn]] void CallTerminate(void* exception) noexcept asm("__cxa_call_terminate");
void CallTerminate(void* exception) noexcept {
  if (exception != nullptr) abi::__cxa_begin_catch(exception);
  std::terminate();
}

// Unoptimised code checks the preconditions of containers.
[[noreturn]] void FailAssertion(const char* file, int line, const char* function,
                                const char* condition) noexcept
    asm("_ZSt21__glibcxx_assert_failPKciS0_S0_");
void FailAssertion(const char* file, int line, const char* function,
                   const char* condition) noexcept {
  if (file != nullptr) std::fprintf(stderr, "%s:%d: %s: %s\n", file, line, function, condition);
  std::abort();
}

// <iostream> only names this function, to require a library that constructs the streams itself.
[[gnu::constructor]] void ConstructStreams() asm("_ZSt21ios_base_library_initv");
void ConstructStreams() { static const std::ios_base::Init kStreams; }

void Wait(std::condition_variable& condition, std::unique_lock<std::mutex>& lock) asm(
    "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE");
void Wait(std::condition_variable& condition, std::unique_lock<std::mutex>& lock) {
  pthread_cond_wait(condition.native_handle(), lock.mutex()->native_handle());
}

}  // namespace plait::internal
