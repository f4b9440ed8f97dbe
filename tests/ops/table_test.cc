#include "plait/tests/ops/table.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <random>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/adversaries.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/instruction_sets.h"

namespace plait::test {
namespace {

constexpr std::array kFloatTypes = {DType::kF32, DType::kF16, DType::kBF16};

// A few units in the last place: a gradient may be rounded at several steps.
double ToleranceOf(DType dtype) {
  return dtype == DType::kF32 ? 3e-6 : dtype == DType::kF16 ? 2e-3 : 1.6e-2;
}

struct Setting {
  std::vector<MeshAxis> mesh = {{"a", 1}, {"b", 1}};
  std::function<Placement(const Shape&)> place = [](const Shape&) { return Placement(); };
  int threads = 1;
  bool strided = false;
};

// One row in one float type: its inputs, and graphs for its value "y" and each gradient "dN".
class Trial {
 public:
  Trial(const Row& row, DType dtype) : row_(row), dtype_(dtype) {
    for (const Input& input : row.inputs) {
      const auto seed = static_cast<unsigned>(inputs_.size());
      inputs_.push_back(
          Random(input.shape, seed, input.low, input.high).ToTensor(input.dtype.value_or(dtype)));
      exact_.push_back(Array::Of(inputs_.back()));
    }
    expected_ = row.expect(exact_);
    result_type_ = Run({}).at("y").dtype();
    if (IsFloat(result_type_)) dy_ = Random(expected_.shape, 99, -1, 1).ToTensor(result_type_);
  }

  TensorMap Run(const Setting& setting) const {
    TensorMap feeds;
    const Graph graph = Build(setting, feeds);
    return RunOnce(graph, feeds, setting.threads);
  }

  Graph Build(const Setting& setting, TensorMap& feeds) const {
    Graph graph(setting.mesh);
    Vars inputs;
    Vars floats;
    std::vector<std::string> gradient_names;
    for (size_t i = 0; i < inputs_.size(); ++i) {
      inputs.push_back(Feed(graph, "x" + std::to_string(i), inputs_[i], setting, feeds));
      if (!IsFloat(inputs_[i].dtype())) continue;
      floats.push_back(inputs.back());
      gradient_names.push_back("d" + std::to_string(i));
    }
    const Var y = row_.build(graph, inputs);
    graph.Output("y", y);
    if (!dy_ || floats.empty()) return graph;
    const Vars gradients = grad({y}, floats, {Feed(graph, "dy", *dy_, setting, feeds)});
    for (size_t i = 0; i < floats.size(); ++i) graph.Output(gradient_names[i], gradients[i]);
    return graph;
  }

  void CheckValue(const TensorMap& got) const {
    CheckClose(got.at("y"), expected_, IsFloat(result_type_) ? ToleranceOf(result_type_) : 0);
  }

  // Central differences of the f64 reference, at every element of a small input and at a
  // spread of elements of a large one.
  void CheckGradients(const TensorMap& got) const {
    constexpr double kStep = 1e-6;
    for (size_t i = 0; i < inputs_.size() && dy_; ++i) {
      if (!IsFloat(inputs_[i].dtype())) continue;
      INFO("input " << i);
      const Tensor& gradient = got.at("d" + std::to_string(i));
      REQUIRE(gradient.dtype() == inputs_[i].dtype());
      REQUIRE(gradient.shape() == inputs_[i].shape());
      Array want = Array::Of(gradient);
      const int64_t count = gradient.size();
      const int64_t probes =
          std::min<int64_t>(count, ElementCount(expected_.shape) + count > 400 ? 6 : 200);
      for (int64_t probe = 0; probe < probes; ++probe) {
        const int64_t at = (count - 1) * probe / std::max<int64_t>(probes - 1, 1);
        want.values[at] = Difference(i, at, kStep) / (2 * kStep);
      }
      CheckClose(gradient, want, ToleranceOf(dtype_));
    }
  }

  void CheckAgree(const TensorMap& got, const TensorMap& want) const {
    for (const auto& [name, tensor] : want) {
      INFO(name);
      REQUIRE(got.at(name).dtype() == tensor.dtype());
      CheckClose(got.at(name), Array::Of(tensor),
                 IsFloat(tensor.dtype()) ? ToleranceOf(dtype_) : 0);
    }
  }

 private:
  // If strided: stored with its axes reversed and a gap after each row, and viewed back.
  static Var Feed(Graph& graph, const std::string& name, const Tensor& tensor,
                  const Setting& setting, TensorMap& feeds) {
    const bool strided = setting.strided && !tensor.shape().empty();
    std::vector<int> reversed(tensor.shape().size());
    std::iota(reversed.rbegin(), reversed.rend(), 0);
    feeds[name] = tensor;
    if (strided) {
      const Array stored = reference::Transpose(Array::Of(tensor), reversed);
      feeds[name] = reference::Concat({stored, stored}, stored.rank() - 1).ToTensor(tensor.dtype());
    }
    const Shape& shape = feeds[name].shape();
    const Var input =
        graph.Input(name, tensor.dtype(), {shape.begin(), shape.end()}, setting.place(shape));
    if (!strided) return input;
    return transpose(slice(input, {.axis = -1, .start = tensor.shape()[0]}),
                     {reversed.begin(), reversed.end()});
  }

  double Difference(size_t input, int64_t at, double step) const {
    const auto& function = row_.differentiate ? row_.differentiate : row_.expect;
    reference::Arrays moved = exact_;
    moved[input].values[at] += step;
    const Array above = function(moved);
    moved[input].values[at] -= 2 * step;
    const Array below = function(moved);
    const Array weights = Array::Of(dy_.value_or(Tensor()));
    double total = 0;
    for (size_t k = 0; k < above.values.size(); ++k) {
      total += (above.values[k] - below.values[k]) * weights.values[k];
    }
    return total;
  }

  const Row& row_;
  DType dtype_;
  std::vector<Tensor> inputs_;
  reference::Arrays exact_;
  Array expected_;
  DType result_type_;
  std::optional<Tensor> dy_;
};

void ForEachTrial(std::span<const DType> dtypes, const std::function<void(const Trial&)>& check) {
  for (const Row& row : OperatorTable()) {
    for (const DType dtype : dtypes) {
      INFO(row.name << " in " << Name(dtype));
      check(Trial(row, dtype));
      if (std::ranges::all_of(row.inputs,
                              [](const Input& input) { return input.dtype.has_value(); })) {
        break;
      }
    }
  }
}

// Splits each var at random: along any axes or none, evenly or in given sizes with empty ones.
Setting RandomSetting(int64_t a, int64_t b, unsigned seed) {
  Setting setting{.mesh = {{"a", a}, {"b", b}}, .threads = 3};
  setting.place = [mesh = setting.mesh, bits = std::mt19937(seed)](const Shape& shape) mutable {
    Placement placement;
    const std::array axes = {bits() % (shape.size() + 1), bits() % (shape.size() + 1)};
    for (size_t i = 0; i < mesh.size(); ++i) {
      if (axes[i] == shape.size()) continue;
      Shard shard{static_cast<int64_t>(axes[i])};
      if (axes[0] != axes[1] && bits() % 3 == 0) {
        shard.sizes.resize(mesh[i].size);
        shard.sizes[bits() % mesh[i].size] += shape[axes[i]] / 3;
        shard.sizes[bits() % mesh[i].size] += shape[axes[i]] - shape[axes[i]] / 3;
      }
      placement.axes[mesh[i].name] = shard;
    }
    return placement;
  };
  return setting;
}

TEST_CASE("every operator has a row in the table") {
  const std::vector<Row> table = OperatorTable();
  for (const OperatorDescription& op : ListOperators()) {
    INFO(op.name);
    CHECK(std::ranges::any_of(
        table, [&](const Row& row) { return row.name.substr(0, row.name.find(' ')) == op.name; }));
  }
}

TEST_CASE("operators match their references, and gradients match finite differences",
          "[anywhere]") {
  ForEachTrial(kFloatTypes, [](const Trial& trial) {
    const TensorMap got = trial.Run({});
    trial.CheckValue(got);
    trial.CheckGradients(got);
  });
}

TEST_CASE("operators agree on every instruction set") {
  ForEachTrial(kFloatTypes, [](const Trial& trial) {
    const TensorMap want = trial.Run({});
    ForEachInstructionSet([&] { trial.CheckAgree(trial.Run({.threads = 2}), want); });
  });
}

TEST_CASE("no operator's bits depend on the threads") {
  ForEachTrial(std::array{DType::kF32, DType::kBF16}, [](const Trial& trial) {
    const TensorMap shared = trial.Run({.threads = 5});
    for (const auto& [name, want] : trial.Run({})) CHECK(SameBits(shared.at(name), want));
  });
}

TEST_CASE("placement does not change an operator's value or gradients", "[anywhere]") {
  ForEachTrial(std::array{DType::kF32, DType::kBF16}, [](const Trial& trial) {
    const TensorMap want = trial.Run({});
    unsigned seed = 0;
    for (const auto& [a, b] : {std::pair{2, 1}, {3, 1}, {1, 5}, {2, 2}, {2, 3}, {3, 2}}) {
      for (int repeat = 0; repeat < 2; ++repeat) {
        INFO("mesh " << a << " x " << b << ", seed " << ++seed);
        trial.CheckAgree(trial.Run(RandomSetting(a, b, seed)), want);
      }
    }
    const auto pinned = [](const Shape&) { return Placement::Pinned(1); };
    trial.CheckAgree(trial.Run({.mesh = {{"a", 3}, {"b", 1}}, .place = pinned}), want);
  });
}

TEST_CASE("no operator's plan can lose a wait or overlap live buffers unnoticed") {
  Mutations caught;
  unsigned seed = 0;
  ForEachTrial(std::array{DType::kF32}, [&](const Trial& trial) {
    TensorMap feeds;
    CheckMutationsAreCaught(trial.Build(RandomSetting(2, 2, ++seed), feeds), {.threads = 2},
                            caught);
  });
  CHECK(caught.waits > 500);
  CHECK(caught.overlaps > 1000);
}

TEST_CASE("a transposed, sliced view is as good an input as its dense copy", "[anywhere]") {
  ForEachTrial(std::array{DType::kF32, DType::kF16}, [](const Trial& trial) {
    trial.CheckAgree(trial.Run({.strided = true}), trial.Run({}));
  });
}

TEST_CASE("every operator survives a graph file, and repeats bit for bit", "[anywhere]") {
  ForEachTrial(std::array{DType::kF32}, [](const Trial& trial) {
    TensorMap feeds;
    const Graph graph = trial.Build(RandomSetting(2, 2, 7), feeds);
    const std::string text = Ok(FormatGraph(graph));
    const Graph reread = Ok(ParseGraph(text));
    CHECK(Ok(FormatGraph(reread)) == text);
    const TensorMap again = RunOnce(reread, feeds, 8);
    for (const auto& [name, tensor] : RunOnce(graph, feeds, 8)) {
      CHECK(SameBits(again.at(name), tensor));
    }
  });
}

}  // namespace
}  // namespace plait::test
