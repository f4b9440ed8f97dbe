// Tensors large enough to bypass the cache, and to pass 32-bit offsets.
#include <cstring>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/checks.h"
#include "plait/tests/support/instruction_sets.h"

namespace plait::test {
namespace {

TEST_CASE("rows that bypass the cache equal those that do not, at any alignment") {
  constexpr int64_t kWidth = 1021;
  constexpr int64_t kRows = 16;
  constexpr int64_t kCopies = 520;
  for (const DType dtype : {DType::kF32, DType::kBF16}) {
    const auto run = [&](int64_t copies) {
      Graph graph;
      const Var one = graph.Param("x", dtype, {1, kRows, kWidth},
                                  {.value = Random({1, kRows, kWidth}, 1).ToTensor()});
      const Var x = concat(std::vector(copies, one), 0);
      const Var gamma =
          graph.Param("gamma", dtype, {kWidth}, {.value = Random({kWidth}, 2).ToTensor()});
      const Var y = softmax(rms_norm(x, gamma), {.causal = Causal::kBottomRight});
      graph.Output("y", y);
      graph.Output("dx", grad({y}, {x}, {x})[0]);
      return RunOnce(graph);
    };
    ForEachInstructionSet([&] {
      const TensorMap small = run(1);
      for (const auto& [name, large] : run(kCopies)) {
        CheckClose(Ok(large.Slice(0, kCopies - 1, kCopies)), Array::Of(small.at(name)),
                   dtype == DType::kF32 ? 1e-6 : 8e-3);
      }
    });
  }
}

TEST_CASE("the last row of a tensor past 2^31 elements is right", "[huge]") {
  if (AvailableDevices()[0].memory_bytes < int64_t{16} << 30) SKIP("this needs 16 GiB of memory");
  constexpr int64_t kWidth = 4096;
  constexpr int64_t kRows = (int64_t{1} << 31) / kWidth + 3;
  const Tensor x = Ok(Tensor::Allocate(DType::kBF16, {kRows, kWidth}));
  const Tensor row = Random({1, kWidth}, 1).ToTensor(DType::kBF16);
  std::memset(x.data(), 0, x.size() * 2);
  std::memcpy(x.data<uint16_t>() + x.size() - kWidth, row.data(), kWidth * 2);

  const auto run = [](const Tensor& input) {
    Graph graph({{"w", 2}});
    const Var all = graph.Input("x", DType::kBF16, {"rows", kWidth}, Placement::Pinned(0));
    const Var vector =
        graph.Param("vector", DType::kBF16, {kWidth}, {.value = Random({kWidth}, 2).ToTensor()});
    const auto last = [&](const char* name, Var var) {
      graph.Output(name, slice(var, {.start = -1}));
    };
    last("elementwise", all * vector);
    last("softmax", softmax(all));
    last("rms_norm", rms_norm(all, vector));
    last("matmul", matmul(all, vector));
    last("row sums", sum(all, {{1}}));
    last("gather", gather(all, constant(graph, Array{{1}, {-1}}.ToTensor(), DType::kI64)));
    last("copy", copy(all, 1));
    graph.Output("column sums", sum(all, {{0}}));
    return RunOnce(graph, {{"x", input}});
  };
  const TensorMap want = run(row);
  for (const auto& [name, got] : run(x)) {
    INFO(name);
    CheckClose(got, Array::Of(want.at(name)), name == "matmul" ? 8e-3 : 0);
  }
}

}  // namespace
}  // namespace plait::test
