// Where the server listens, and its limits.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace plait::serve {

struct Options {
  std::string host = "127.0.0.1";
  int port = 8000;
  int threads = 0;         // Zero means all that the process may use.
  int concurrency = 0;     // Zero leaves it to the batcher.
  int64_t max_memory = 0;  // Zero means a share of the machine's memory.
  std::optional<int> max_queue;
  int max_connections = 512;
  int64_t max_body = 64 << 20;
  double timeout = 300;
  double client_timeout = 10;
  std::optional<int64_t> cache_bytes;
};

}  // namespace plait::serve
