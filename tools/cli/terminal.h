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

// Drops notices and warnings from now on. Of several processes, only the first speaks.
void Hush();

void Inform(std::string_view message);
void Warn(std::string_view message);
// A warning that only this process can give, and so one that `Hush` does not drop.
void WarnAloud(std::string_view message);
void ReportError(std::string_view message);

// `text` with its control characters spelled out, so that a name cannot steer the terminal.
std::string Printable(std::string_view text);

// Appears only on a terminal, and only once the work has taken a while.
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
