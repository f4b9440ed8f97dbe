#include <cstdlib>
#include <random>

#include <absl/strings/escaping.h>
#include <catch2/catch_test_macros.hpp>

#include "plait/tests/fuzz/targets.h"

namespace plait::test {
namespace {

std::string Mutated(const FuzzTarget& target, std::mt19937& bits) {
  const auto any = [&](const std::vector<std::string>& all) { return all[bits() % all.size()]; };
  std::string bytes = any(target.seeds);
  do {
    const size_t at = bits() % (bytes.size() + 1);
    const size_t length = 1 + bits() % 8;
    const std::string word = any(target.words);
    switch (bits() % 6) {
      case 0:
        bytes.replace(at, 1, 1, static_cast<char>(bits()));
        break;
      case 1:
        bytes.replace(at, word.size(), word);
        break;
      case 2:
        bytes.replace(at, length - 1, word);
        break;
      case 3:
        bytes.erase(at, length);
        break;
      case 4:
        bytes.insert(at, bytes.substr(bits() % (bytes.size() + 1), 4 * length));
        break;
      default:
        // Another digit leaves the syntax whole, and so reaches the checks behind it.
        if (const size_t digit = bytes.find_first_of("0123456789", at); digit < bytes.size()) {
          bytes[digit] = static_cast<char>('0' + bits() % 10);
        }
    }
  } while (bits() % 2 == 0);
  return bytes;
}

void CheckFate(const FuzzTarget& target, const std::string& bytes, int& taken) {
  try {
    taken += target.read(bytes) ? 1 : 0;
  } catch (const std::exception& error) {
    FAIL(target.name << ": " << error.what() << " on \"" << absl::CEscape(bytes) << '"');
  }
}

TEST_CASE("damaged files are read or refused, never worse") {
  const char* asked = std::getenv("PLAIT_FUZZ_RUNS");  // NOLINT(concurrency-mt-unsafe)
  const int runs = asked == nullptr ? 2000 : std::stoi(asked);
  for (const FuzzTarget& target : FuzzTargets()) {
    INFO(target.name);
    for (const std::string& seed : target.seeds) REQUIRE(target.read(seed));
    std::mt19937 bits(1);
    int taken = 0;
    for (int run = 0; run < runs; ++run) CheckFate(target, Mutated(target, bits), taken);
    CHECK(taken > 0);
    CHECK(taken < runs);
  }
}

TEST_CASE("no file that is cut short is taken") {
  for (const FuzzTarget& target : FuzzTargets()) {
    int taken = 0;
    for (const std::string& seed : target.seeds) {
      for (size_t size = 0; size < seed.size(); ++size) {
        CheckFate(target, seed.substr(0, size), taken);
      }
    }
    INFO(target.name);
    CHECK(taken == 0);
  }
}

}  // namespace
}  // namespace plait::test
