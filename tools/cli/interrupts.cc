#include "plait/tools/cli/interrupts.h"

#include <semaphore.h>

#include <array>
#include <atomic>
#include <csignal>
#include <string_view>
#include <thread>
#include <utility>

#include <absl/strings/str_cat.h>

namespace plait::cli {
namespace {

// Schedulers and `ulimit -t` send the last four as a warning that time is running out.
constexpr std::array<std::pair<int, std::string_view>, 7> kDeferred = {{{SIGINT, "SIGINT"},
                                                                        {SIGTERM, "SIGTERM"},
                                                                        {SIGHUP, "SIGHUP"},
                                                                        {SIGUSR1, "SIGUSR1"},
                                                                        {SIGUSR2, "SIGUSR2"},
                                                                        {SIGXCPU, "SIGXCPU"},
                                                                        {SIGALRM, "SIGALRM"}}};

std::atomic<int> deferred_signal = 0;
sem_t signal_arrival;

// A further signal changes nothing, since `timeout` and launchers send theirs more than once.
void Defer(int number) {
  int none = 0;
  if (deferred_signal.compare_exchange_strong(none, number)) sem_post(&signal_arrival);
}

}  // namespace

std::stop_token DeferInterrupts() {
  const std::stop_source source;
  sem_init(&signal_arrival, 0, 0);
  // Requesting a stop runs callbacks, which a signal handler must not do.
  std::thread([source] {
    while (sem_wait(&signal_arrival) != 0) continue;
    std::stop_source(source).request_stop();
  }).detach();

  struct sigaction deferring{};
  deferring.sa_handler = Defer;
  deferring.sa_flags = SA_RESTART;
  for (const auto& [number, name] : kDeferred) {
    struct sigaction old{};
    sigaction(number, nullptr, &old);
    // A signal that is ignored, as under nohup, stays so.
    if (old.sa_handler != SIG_IGN) sigaction(number, &deferring, nullptr);
  }
  std::signal(SIGPIPE, SIG_IGN);
  return source.get_token();
}

absl::Status CheckInterrupts() {
  for (const auto& [number, name] : kDeferred) {
    if (number == deferred_signal) {
      return absl::CancelledError(absl::StrCat("interrupted by ", name));
    }
  }
  return absl::OkStatus();
}

void DeliverInterrupt() {
  if (deferred_signal == 0) return;
  std::signal(deferred_signal, SIG_DFL);
  std::raise(deferred_signal);
}

}  // namespace plait::cli
