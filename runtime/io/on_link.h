#pragma once

#include <cstdint>

namespace plait {

// If its path is a symbolic link, saving replaces either the file that the link leads to or the
// link itself.
enum class OnLink : uint8_t { kFollow, kReplace };

}  // namespace plait
