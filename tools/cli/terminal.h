// Everything that the command line says besides its results. It all goes to standard error.
#pragma once

#include <atomic>
#include <string>
#include <string_view>
#include <thread>

#include "plait/plait.h"

namespace plait::cli {

void Inform(std::string_view message);
void Warn(std::string_view message);
void Complain(std::string_view message);

// `text` with its control characters spelled out, so that a name cannot steer the terminal.
std::string Printable(std::string_view text);

// Appears only on a terminal, and only once the work has taken a while.
class ProgressBar final : public Observer {
 public:
  explicit ProgressBar(std::string title);

  bool visible() const { return painter_.joinable(); }

  void Advance(int total) {
    total_ = total;
    ++done_;
  }
  void After(const Step& step) override { Advance(step.count); }

 private:
  void Paint(const std::stop_token& stop) const;

  std::string title_;
  std::atomic<int> done_ = 0;
  std::atomic<int> total_ = 1;
  std::jthread painter_;
};

}  // namespace plait::cli
