#pragma once

#include <cstdint>

namespace plait {

// What saving does if its path is a symbolic link: it replaces the file that the link leads to, or
// else the link itself.
enum class OnLink : uint8_t { kFollow, kReplace };

}  // namespace plait
