// Warnings of options that cannot take effect, in cases where the result is right without them. A
// script may pass the same options to every command and on every machine, so they are not refused.
#pragma once

#include <initializer_list>
#include <string_view>

#include "plait/tools/cli/job.h"

namespace plait::cli {

// Warns that each of `flags` that was given has no effect, and says why.
void WarnIfGiven(const Options& options, std::initializer_list<const char*> flags,
                 std::string_view reason);

// Gives the warnings that are known once the job is loaded.
void WarnOfIgnoredOptions(const Options& options, const Job& job);

}  // namespace plait::cli
