// Tests plans for GPUs, which needs no GPU.
#include <algorithm>
#include <functional>
#include <map>
#include <tuple>
#include <utility>

#include <catch2/catch_test_macros.hpp>

#include "plait/graph/schedule/schedule.h"
#include "plait/runtime/base/library.h"
#include "plait/runtime/passes/passes.h"
#include "plait/tests/cuda/support.h"

namespace plait::test {
namespace {

using internal::Instruction;
using internal::Plan;

// Plans the graph with a GPU for each position, or else on the CPU.
Plan PlanOf(const Graph& graph, bool on_gpus, bool has_transport = false) {
  const internal::Mesh mesh = Ok(internal::Mesh::Create(graph.mesh()));
  internal::Topology topology{std::vector<internal::Device>(mesh.size()), has_transport};
  for (int i = 0; i < mesh.size() && on_gpus; ++i) topology.devices[i] = {i};
  return Ok(Schedule(Ok(Prepare(graph.program(), {}, mesh)), mesh, topology, 2)).plan;
}

Graph RingLoss() {
  Graph graph({{"dp", 4}});
  const Var image = graph.Input("image", DType::kF32, {64, 8}, {{"dp", Shard{0}}});
  const Var text = graph.Input("text", DType::kF32, {64, 8}, {{"dp", Shard{0}}});
  graph.Output("dtext", grad(clip_loss(image, text, constant(graph, 2.0)), {text})[0]);
  return graph;
}

// [i][q] is the last instruction of queue q that must finish before instruction i starts.
std::vector<std::vector<int>> Predecessors(const Plan& plan) {
  const int queues = plan.topology.queues();
  std::vector<std::vector<int>> before;
  std::vector<std::vector<int>> clocks(queues, std::vector(queues, -1));
  std::map<std::pair<int, int>, std::vector<int>> recorded;
  for (const Instruction& instruction : plan.instructions) {
    std::vector<int>& clock = clocks[instruction.queue];
    for (int q = 0; q < queues && instruction.kind == Instruction::Kind::kWait; ++q) {
      clock[q] = std::max(clock[q], recorded.at({instruction.peer, instruction.count})[q]);
    }
    before.push_back(clock);
    clock[instruction.queue] = static_cast<int>(before.size()) - 1;
    if (instruction.kind == Instruction::Kind::kRecord) {
      recorded[{instruction.queue, instruction.count}] = clock;
    }
  }
  return before;
}

TEST_CASE("the next chunk of the loss's ring travels while this one is used") {
  const Plan plan = PlanOf(RingLoss(), true);
  const std::vector<std::vector<int>> before = Predecessors(plan);
  const auto is_ring_kernel = [](const Instruction& i) {
    return i.name() == "clip_fold" || i.name() == "clip_grad";
  };
  int overlaps = 0;
  std::vector<int> last_kernel(4, -1);
  for (int i = 0; i < std::ssize(plan.instructions); ++i) {
    const Instruction& kernel = plan.instructions[i];
    if (!is_ring_kernel(kernel)) continue;
    const int previous = std::exchange(last_kernel[kernel.comp_node], i);
    const auto arrival = std::ranges::find_if(plan.instructions, [&](const Instruction& copy) {
      return copy.exchange != internal::kNone && copy.outputs[0].buffer == kernel.inputs[1].buffer;
    });
    if (previous < 0 || plan.instructions[previous].name() != kernel.name() ||
        arrival == plan.instructions.end()) {
      continue;
    }
    const auto copy = static_cast<int>(arrival - plan.instructions.begin());
    CHECK(before[previous][arrival->queue] < copy);
    CHECK(before[copy][kernel.queue] < previous);
    ++overlaps;
  }
  // Of the four chunks, the first has no kernel to overlap and the last does not travel.
  CHECK(overlaps == 2 * 4 * 2);
}

TEST_CASE("GPUs make the same copies as the CPU") {
  const auto copies = [](const Plan& plan) {
    std::vector<std::tuple<int, int, int, int64_t>> all;
    for (const Instruction& copy : plan.instructions) {
      if (copy.exchange == internal::kNone || copy.kind == Instruction::Kind::kSend) continue;
      const int sender =
          copy.is_message() ? copy.peer : plan.buffers[copy.inputs[0].buffer].comp_node;
      all.emplace_back(copy.exchange, sender, copy.comp_node, plan.MovedBytes(copy));
    }
    return all;
  };
  for (const Graph& graph : {RingLoss(), TrainingStep(3)}) {
    const auto on_cpu = copies(PlanOf(graph, false));
    CHECK(on_cpu.size() > 20);
    CHECK(copies(PlanOf(graph, true)) == on_cpu);
    CHECK(copies(PlanOf(graph, true, true)) == on_cpu);
  }
}

TEST_CASE("the verifier misses no dropped wait between a GPU's two queues, or between GPUs") {
  for (const bool has_transport : {false, true}) {
    const Plan sound = PlanOf(TrainingStep(2), true, has_transport);
    int dropped = 0;
    for (auto wait = sound.instructions.begin(); wait != sound.instructions.end(); ++wait) {
      if (wait->kind != Instruction::Kind::kWait) continue;
      // A later wait before the same work may imply this one.
      const auto work =
          std::find_if(wait, sound.instructions.end(), std::mem_fn(&Instruction::does_work));
      if (std::any_of(wait + 1, work, [&](const Instruction& i) {
            return i.queue == wait->queue && i.peer == wait->peer;
          })) {
        continue;
      }
      Plan plan = sound;
      plan.instructions.erase(plan.instructions.begin() + (wait - sound.instructions.begin()));
      CheckError(Verify(plan), {"races with"}, absl::StatusCode::kInternal);
      ++dropped;
    }
    CHECK(dropped > 40);
  }
}

TEST_CASE("a library or a function that is missing is named") {
  CheckError(internal::Library("libplait-absent.so.1", "plait_absent").status(),
             {"libplait-absent.so.1", "LD_LIBRARY_PATH"}, absl::StatusCode::kUnavailable);
  internal::Library present("libm.so.6", "plait_absent");
  CHECK(present.Find<double(double)>("sqrt")(4) == 2);
  CHECK(present.Find<void()>("plait_absent") == nullptr);
  CheckError(present.status(), {"libm.so.6", "plait_absent"}, absl::StatusCode::kUnavailable);
}

}  // namespace
}  // namespace plait::test
