#include "plait/tools/cli/terminal.h"

#include <unistd.h>

#include <bit>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <mutex>

#include <absl/strings/str_cat.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_color_sinks.h>

namespace plait::cli {
namespace {

bool silenced = false;
std::atomic<bool> bar_painted = false;  // A message erases the bar, which then reappears below it.

void Log(spdlog::level::level_enum level, std::string_view message) {
  static spdlog::logger logger("plait", std::make_shared<spdlog::sinks::stderr_color_sink_mt>());
  logger.set_pattern(level == spdlog::level::info ? "%n: %v" : "%n: %^%l%$: %v");
  if (bar_painted.exchange(false)) std::fputs("\r\x1b[K", stderr);
  logger.log(level, spdlog::string_view_t(Printable(message)));
}

// Returns the length of the first character, or 0 if it is not UTF-8 or is a control character.
size_t PlainCharacterAt(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  if (lead < 0x80) return lead >= ' ' && lead != 0x7F ? 1 : 0;
  const size_t length = std::countl_one(lead);
  if (length < 2 || length > std::min<size_t>(4, text.size())) return 0;
  uint32_t code = lead & 0x7F >> length;
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xC0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3F);
  }
  // These end a line, or turn the direction of the text that follows.
  const bool steers = (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069);
  return code < 0xA0 || steers ? 0 : length;
}

}  // namespace

void SilenceNotices() { silenced = true; }

void Inform(std::string_view message) {
  if (!silenced) Log(spdlog::level::info, message);
}

void Warn(std::string_view message) {
  if (!silenced) WarnFromAnyRank(message);
}

void WarnFromAnyRank(std::string_view message) { Log(spdlog::level::warn, message); }
void ReportError(std::string_view message) { Log(spdlog::level::err, message); }

std::string Printable(std::string_view text) {
  std::string shown;
  while (!text.empty()) {
    const size_t length = PlainCharacterAt(text);
    if (length == 0) absl::StrAppend(&shown, "\\x", absl::Hex(text[0], absl::kZeroPad2));
    shown += text.substr(0, length);
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return shown;
}

ProgressBar::ProgressBar(std::string title) : title_(std::move(title)) {
  if (!silenced && isatty(STDERR_FILENO)) {
    painter_ = std::jthread([this](const std::stop_token& stop) { Paint(stop); });
  }
}

void ProgressBar::Advance(int64_t total, const std::string& remark) {
  constexpr std::chrono::seconds kInterval(10);
  total_ = total;
  ++done_;
  if (remark.empty()) return;
  const std::scoped_lock lock(mutex_);
  remark_ = remark;
  if (const auto now = std::chrono::steady_clock::now();
      !visible() && now - remarked_ > kInterval) {
    remarked_ = now;
    Inform(remark);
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
    const std::scoped_lock reading(mutex_);
    std::fprintf(stderr, "\r%s [%s] %3d%% %.1f s  %s\x1b[K", title_.c_str(), bar.c_str(),
                 static_cast<int>(100 * done / total), elapsed.count(), Printable(remark_).c_str());
    bar_painted = painted = true;
  }
  if (bar_painted.exchange(false)) std::fputs("\r\x1b[K", stderr);
}

}  // namespace plait::cli
