// The server's part of the command line. It is inline so that CLI11 is compiled only once.
#pragma once

#include <functional>
#include <string>

#include <CLI/CLI.hpp>

#include "plait/tools/serve/options.h"

namespace plait::serve {

// `in_bytes` turns a size with a unit into a number.
inline void AddFlags(CLI::App& command, Options& options,
                     const std::function<std::string(std::string)>& in_bytes) {
  constexpr int kMostClients = 65536;
  constexpr double kDay = 86400;
  const auto add = [&](const char* name, const char* form, auto& value, const char* help) {
    return command.add_option(name, value, help)->option_text(form);
  };
  command.get_option("--timeout")
      ->description("Refuse a request that is not answered so long after it came (default: 300)");
  command.get_option("--max-memory")
      ->description("The server's memory in all, such as 4GiB (default: most of the machine's)");
  add("--host", "ADDRESS", options.host, "Where to listen (default: 127.0.0.1)");
  add("--port", "N", options.port, "The port, or 0 for any free one (default: 8000)")
      ->check(CLI::Range(0, 65535));
  add("--concurrency", "N", options.concurrency,
      "The most runs of a model at once (default: as the threads allow)")
      ->check(CLI::Range(1, kMostClients));
  add("--max-queue", "N", options.max_queue,
      "Requests that a model takes beyond --concurrency; more get 503 (default: no limit)")
      ->check(CLI::Range(0, kMostClients));
  add("--max-connections", "N", options.max_connections,
      "Open connections; more get 503 (default: 512)")
      ->check(CLI::Range(1, kMostClients));
  add("--max-body", "BYTES", options.max_body, "A larger request gets 413 (default: 64MiB)")
      ->transform(in_bytes);
  add("--client-timeout", "SECONDS", options.client_timeout,
      "How long a client may make no progress (default: 10)")
      ->check(CLI::Range(0.001, kDay));
  add("--cache", "BYTES", options.cache_bytes,
      "The most that is kept in plans and idle arenas (default: a twelfth of --max-memory)")
      ->transform(
          [in_bytes](const std::string& text) { return text == "0" ? text : in_bytes(text); });
}

}  // namespace plait::serve
