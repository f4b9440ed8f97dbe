#include "plait/runtime/base/memory_budget.h"

#include <atomic>
#include <limits>
#include <thread>

#include <catch2/catch_test_macros.hpp>

namespace plait::test {
namespace {

TEST_CASE("a budget keeps room for small reservations beside large ones") {
  const MemoryBudget budget(1600);
  CHECK(budget.largest() == 1500);
  CHECK_FALSE(budget.TryReserve(1501));
  CHECK_FALSE(budget.TryReserve(std::numeric_limits<int64_t>::max()));
  MemoryBudget::Reservation large;
  REQUIRE(budget.TryGrow(large, 1000));
  REQUIRE(budget.TryGrow(large, 1500));
  CHECK_FALSE(budget.TryGrow(large, 1501));
  CHECK_FALSE(budget.TryReserve(51));
  CHECK(budget.TryReserve(50));
  CHECK(budget.refusals() == 4);

  large.Shrink(700);
  MemoryBudget::Reservation moved = std::move(large);
  CHECK(budget.used() == 700);
  moved = {};
  CHECK(budget.used() == 0);
}

TEST_CASE("newcomers that are not small leave memory to one who has waited long") {
  using std::chrono::hours;
  const MemoryBudget budget(1600);
  const MemoryBudget::Time now = MemoryBudget::Time::clock::now();
  const MemoryBudget::Time newcomer = now + hours(2);
  const auto young = budget.NoteWaiting(now + hours(1));
  CHECK_FALSE(budget.MustYield(newcomer, 51));
  auto old = budget.NoteWaiting(now - hours(1));
  CHECK(budget.MustYield(newcomer, 51));
  CHECK_FALSE(budget.MustYield(newcomer, 50));
  CHECK_FALSE(budget.MustYield(now - hours(1), 1500));
  CHECK_FALSE(budget.MustYield(now - std::chrono::seconds(17), 1500));
  old = nullptr;
  CHECK_FALSE(budget.MustYield(newcomer, 51));
}

TEST_CASE("threads that share a budget never pass it together", "[threads]") {
  const MemoryBudget budget(1000);
  std::atomic<int> holders = 0;
  std::atomic<bool> passed = false;
  const auto compete = [&, budget] {
    for (int i = 0; i < 10'000; ++i) {
      const std::optional<MemoryBudget::Reservation> held = budget.TryReserve(600);
      if (!held) continue;
      if (++holders > 1) passed = true;
      --holders;
    }
  };
  {
    const std::jthread other(compete);
    compete();
  }
  CHECK_FALSE(passed);
  CHECK(budget.used() == 0);
}

}  // namespace
}  // namespace plait::test
