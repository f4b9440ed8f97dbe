// Measures how soon a run on the CPU returns once it is cancelled or passes its deadline.
#pragma once

#include <absl/status/status.h>

namespace plait::bench {

// Prints a table.
absl::Status MeasureStopping();

}  // namespace plait::bench
