// Putting off the signals that ask the process to end, until its work is safe.
#pragma once

#include <stop_token>

#include <absl/status/status.h>

namespace plait::cli {

// From now on, the signals that ask the process to end only request a stop through this token, and
// a closed pipe is an error from `write`. Call it once.
std::stop_token DeferInterrupts();

// Returns an error that names the signal, once one has come.
absl::Status CheckInterrupts();

// Lets that signal end the process, so that a shell or a scheduler sees why it ended.
void DeliverInterrupt();

}  // namespace plait::cli
