#include "plait/runtime/io/held_signals.h"

#include <pthread.h>

#include <csignal>

namespace plait::internal {
namespace {

thread_local int signal_holders = 0;
thread_local sigset_t held_signals;

}  // namespace

HeldSignals::HeldSignals() {
  if (signal_holders++ > 0) return;
  sigset_t blocked;
  pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
  sigemptyset(&held_signals);
  for (const int number : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) {
    struct sigaction action{};
    sigaction(number, nullptr, &action);
    if (action.sa_handler == SIG_DFL && sigismember(&blocked, number) == 0) {
      sigaddset(&held_signals, number);
    }
  }
  pthread_sigmask(SIG_BLOCK, &held_signals, nullptr);
}

HeldSignals::~HeldSignals() {
  if (--signal_holders == 0) pthread_sigmask(SIG_UNBLOCK, &held_signals, nullptr);
}

absl::Status HeldSignals::Check() {
  sigset_t waiting;
  sigemptyset(&waiting);
  sigpending(&waiting);
  sigandset(&waiting, &waiting, &held_signals);
  return sigisemptyset(&waiting) == 1 ? absl::OkStatus() : absl::CancelledError("interrupted");
}

}  // namespace plait::internal
