// Everything that the command line says besides its results. It all goes to standard error.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "plait/plait.h"

namespace plait::cli {

// Drops notices and warnings from now on. Of several processes, only the first prints them.
void SilenceNotices();

void Inform(std::string_view message);
void Warn(std::string_view message);
// `SilenceNotices` does not drop this warning, which is for what only this process knows.
void WarnFromAnyRank(std::string_view message);
void ReportError(std::string_view message);

// Escapes the control characters in `text`, so that a name cannot control the terminal.
std::string Printable(std::string_view text);

// The bar appears only on a terminal, and only once the work has taken a while.
class ProgressBar final : public Observer {
 public:
  explicit ProgressBar(std::string title);

  bool visible() const { return painter_.joinable(); }

  // Away from a terminal, a remark is printed now and then.
  void Advance(int64_t total, const std::string& remark = "");
  void After(const Step& step) override { Advance(step.count); }

 private:
  void Paint(const std::stop_token& stop) const;

  std::string title_;
  std::atomic<int64_t> done_ = 0;
  std::atomic<int64_t> total_ = 1;
  mutable std::mutex mutex_;
  std::string remark_;
  std::chrono::steady_clock::time_point remarked_ = std::chrono::steady_clock::now();
  std::jthread painter_;
};

}  // namespace plait::cli
