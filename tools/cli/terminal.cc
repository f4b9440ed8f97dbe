#include "plait/tools/cli/terminal.h"

#include <unistd.h>

#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <mutex>

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

namespace plait::cli {
namespace {

void Log(spdlog::level::level_enum level, std::string_view message) {
  static spdlog::logger logger("plait", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  logger.set_pattern(level == spdlog::level::info ? "%n: %v" : "%n: %^%l%$: %v");
  logger.log(level, spdlog::string_view_t(Printable(message)));
}

}  // namespace

void Inform(std::string_view message) { Log(spdlog::level::info, message); }
void Warn(std::string_view message) { Log(spdlog::level::warn, message); }
void Complain(std::string_view message) { Log(spdlog::level::err, message); }

std::string Printable(std::string_view text) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string shown;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    if ((byte < ' ' && letter != '\n') || byte == 0x7F) {
      shown += {'\\', 'x', kDigits[byte >> 4], kDigits[byte & 15]};
    } else {
      shown += letter;
    }
  }
  return shown;
}

ProgressBar::ProgressBar(std::string title) : title_(std::move(title)) {
  if (isatty(STDERR_FILENO)) {
    painter_ = std::jthread([this](const std::stop_token& stop) { Paint(stop); });
  }
}

void ProgressBar::Paint(const std::stop_token& stop) const {
  using namespace std::chrono_literals;
  constexpr int64_t kWidth = 30;
  const auto start = std::chrono::steady_clock::now();
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  bool painted = false;
  while (
      !never.wait_for(lock, stop, painted ? 100ms : 500ms, [&] { return stop.stop_requested(); })) {
    const int64_t done = done_;
    const int64_t total = std::max<int64_t>(total_, done);
    std::string bar(kWidth * done / total, '#');
    bar.resize(kWidth, '.');
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::fprintf(stderr, "\r%s [%s] %3d%% %.1f s", title_.c_str(), bar.c_str(),
                 static_cast<int>(100 * done / total), elapsed.count());
    painted = true;
  }
  if (painted) std::fputs("\r\x1b[K", stderr);
}

}  // namespace plait::cli
