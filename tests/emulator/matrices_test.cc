// Tests the layouts of the emulated matrix instructions, with no kernel of Plait's. The emulator
// goes from lanes to elements by the PTX manual's formulas, and these tests go back by a table.
#include <array>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/emulator/fixture.h"
#include "plait/tests/emulator/shim.h"

extern uint4 plait_shared_memory[];

namespace plait::test {
namespace {

// Each fragment repeats this pattern of 8 by 8 elements, which shows the lane that holds each. A
// lane has the first of its two in the low half of a register.
constexpr int kLaneOf[8][8] = {{0, 0, 1, 1, 2, 2, 3, 3},         {4, 4, 5, 5, 6, 6, 7, 7},
                               {8, 8, 9, 9, 10, 10, 11, 11},     {12, 12, 13, 13, 14, 14, 15, 15},
                               {16, 16, 17, 17, 18, 18, 19, 19}, {20, 20, 21, 21, 22, 22, 23, 23},
                               {24, 24, 25, 25, 26, 26, 27, 27}, {28, 28, 29, 29, 30, 30, 31, 31}};

// Returns the calling lane's two of the elements `element(row, column)`.
template <class Element>
auto OwnPair(const Element& element) {
  std::array<decltype(element(0, 0)), 2> pair{};
  int found = 0;
  for (int row = 0; row < 8; ++row) {
    for (int column = 0; column < 8; ++column) {
      if (kLaneOf[row][column] == emulator::Lane()) pair[found++] = element(row, column);
    }
  }
  return pair;
}

// Returns whether `lane()` is true for all the lanes of a warp, in both orders.
bool HoldsForWarp(const std::function<bool()>& lane) {
  int held = 0;
  for (const auto order :
       {emulator::Controls::Order::kRising, emulator::Controls::Order::kFalling}) {
    controls().threads = order;
    emulator::RunGrid({1, 32, 1024}, [&] {
      const bool holds = lane();
      held += holds ? 1 : 0;
    });
  }
  return held == 64;
}

template <class Half>
bool MultipliesRightly() {
  const auto a = [](int m, int k) { return static_cast<float>((m * 16 + k) * 37 % 251 - 125); };
  const auto b = [](int k, int n) { return static_cast<float>((k * 8 + n) * 29 % 127 - 60); };
  const auto c = [](int m, int n) { return static_cast<float>(m * 8 + n) / 2; };
  const auto word = [](const auto& element) {
    return std::bit_cast<uint32_t>(OwnPair([&](int row, int column) {
      const Half half = element(row, column);
      uint16_t bits = 0;
      std::memcpy(&bits, &half, sizeof(bits));
      return bits;
    }));
  };
  const auto of_a = [&](int top, int left) {
    return word([&](int row, int column) { return a(top + row, left + column); });
  };
  // B has the pattern transposed.
  const auto of_b = [&](int top) {
    return word([&](int row, int column) { return b(top + column, row); });
  };
  const auto sums = [&](int depth) {
    std::array<std::array<float, 2>, 2> both;
    for (const int top : {0, 8}) {
      both[top / 8] = OwnPair([&](int row, int column) {
        float sum = c(top + row, column);
        for (int k = 0; k < depth; ++k) sum += a(top + row, k) * b(k, column);
        return sum;
      });
    }
    return std::bit_cast<std::array<float, 4>>(both);
  };
  return emulator::MultiplyMatrices({of_a(0, 0), of_a(8, 0), of_a(0, 8), of_a(8, 8)},
                                    {of_b(0), of_b(8)}, sums(0),
                                    std::is_same_v<Half, __nv_bfloat16>) == sums(16);
}

TEST_CASE_METHOD(FreshMachine, "mma has the manual's layouts", "[emulated]") {
  CHECK(HoldsForWarp(MultipliesRightly<__half>));
  CHECK(HoldsForWarp(MultipliesRightly<__nv_bfloat16>));
}

TEST_CASE_METHOD(FreshMachine, "ldmatrix has the manual's layouts", "[emulated]") {
  for (const bool transposed : {false, true}) {
    const bool holds = HoldsForWarp([&] {
      // The rows are scattered, and each element is the number of its row's lane and its column.
      const int lane = emulator::Lane();
      auto* own = reinterpret_cast<uint16_t*>(&plait_shared_memory[lane * 5 % 64]);
      for (int column = 0; column < 8; ++column) own[column] = lane * 8 + column;
      __syncwarp();
      std::array<uint32_t, 4> want;
      for (int i = 0; i < 4; ++i) {
        want[i] = std::bit_cast<uint32_t>(OwnPair([&](int row, int column) -> uint16_t {
          return i * 64 + (transposed ? column * 8 + row : row * 8 + column);
        }));
      }
      return emulator::LoadMatrices(own, transposed) == want;
    });
    CHECK(holds);
  }
}

TEST_CASE_METHOD(FreshMachine, "a matrix instruction needs its whole warp, and aligned shared rows",
                 "[emulated]") {
  controls().collect_violations = true;
  const auto check_refused = [](const std::function<void()>& lane, const char* words) {
    emulator::RunGrid({1, 32, 32}, lane);
    REQUIRE(tally().violations.size() == 1);
    CHECK(std::exchange(tally().violations, {})[0].find(words) != std::string::npos);
  };
  const auto* shared = reinterpret_cast<const std::byte*>(plait_shared_memory);
  for (const int offset : {8, 32}) {
    check_refused([&] { emulator::LoadMatrices(shared + offset, false); }, "16 aligned bytes");
  }
  check_refused([&] { emulator::LoadMatrices(shared, threadIdx.x == 7); }, "only some lanes");
}

TEST_CASE_METHOD(FreshMachine,
                 "an asynchronous copy leaves neither old nor new bytes until its wait",
                 "[emulated]") {
  const uint4 source = {7};
  CHECK(HoldsForWarp([&] {
    uint4& to = plait_shared_memory[emulator::Lane()] = {3};
    __pipeline_memcpy_async(&to, &source, sizeof(to));
    __pipeline_commit();
    __syncthreads();
    const unsigned early = to.x;
    __pipeline_wait_prior(0);
    return early != 3 && early != 7 && to.x == 7;
  }));
}

}  // namespace
}  // namespace plait::test
