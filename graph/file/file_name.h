// Other programs tell a file's format from its name. A name that promises another format is
// therefore a slip, and often the name of a file that the caller needs, such as the model.
#pragma once

#include <string>
#include <string_view>

#include <absl/status/status.h>

#include "plait/runtime/io/on_link.h"

namespace plait::internal {

// Checks a destination for a file whose usual name ends in `extension`, such as ".json".
absl::Status CheckFileName(const std::string& path, std::string_view extension,
                           OnLink on_link = OnLink::kFollow);

}  // namespace plait::internal
