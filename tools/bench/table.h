// Times cases, and prints them as a Markdown table.
#pragma once

#include "plait/tools/bench/cases.h"

namespace plait::bench {

void PrintHeading();

// Plait and its rivals are timed alternately, so that all meet the same noise. There is a row for
// each rival. One that fails to start is left out, and its error is returned at the end.
absl::Status Measure(const Case& work, bool print = true);

}  // namespace plait::bench
