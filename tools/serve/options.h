// Where the server listens, and its limits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace plait::serve {

struct Options {
  std::string name;
  std::string host = "127.0.0.1";
  int port = 8000;
  int concurrency = 0;  // Zero means the number of CPU threads.
  int max_queue = 64;
  int max_connections = 512;
  int64_t max_body = 64 << 20;
  double client_timeout = 10;
  std::optional<int64_t> cache_bytes;
};

}  // namespace plait::serve
