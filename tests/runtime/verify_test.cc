#include <algorithm>

#include <catch2/catch_test_macros.hpp>

#include "plait/graph/schedule/schedule.h"
#include "plait/runtime/passes/passes.h"
#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

using internal::Instruction;
using internal::Plan;

// A ring, an all-to-all and an all-reduce on two comp nodes.
Plan SoundPlan() {
  Graph graph({{"dp", 2}});
  const Var image = tanh(graph.Input("image", DType::kF32, {9, 4}, {{"dp", Shard{0}}}));
  const Var text = graph.Input("text", DType::kF32, {9, 4}, {{"dp", Shard{1}}});
  const Var scale = graph.Input("scale", DType::kF32, {});
  const std::vector<Var> gradients = grad(clip_loss(image, exp(text), scale), {text, scale});
  graph.Output("dtext", gradients[0]);
  graph.Output("dscale", gradients[1]);
  const internal::Mesh mesh = Ok(internal::Mesh::Create(graph.mesh()));
  return Ok(Schedule(Ok(Prepare(graph.program(), {}, mesh)), mesh,
                     {std::vector<internal::Device>(2)}, 2))
      .plan;
}

void CheckUnsound(const Plan& plan, const std::string& words) {
  CheckError(Verify(plan), {words}, absl::StatusCode::kInternal);
}

TEST_CASE("the verifier names both instructions of a race") {
  Plan plan = SoundPlan();
  std::erase_if(plan.instructions, [](const Instruction& instruction) {
    return instruction.kind == Instruction::Kind::kWait;
  });
  CheckUnsound(plan, "(copy on comp node 0 for ");
  CheckUnsound(plan, ") races with instruction ");
}

TEST_CASE("the verifier refuses deadlock, unwritten bytes and overruns") {
  Plan plan = SoundPlan();
  SECTION("a wait that is never met") {
    std::ranges::find(plan.instructions, Instruction::Kind::kWait, &Instruction::kind)->count =
        1000;
    CheckUnsound(plan, "no earlier instruction records");
  }
  SECTION("a kernel that is left out") {
    plan.instructions.erase(plan.instructions.begin());
    CheckUnsound(plan, "nothing has written");
  }
  SECTION("a view that is shifted") {
    ++plan.instructions[0].inputs[0].layout.offset;
    CheckUnsound(plan, "leaves its buffer");
  }
  SECTION("a send that is longer than its receive") {
    --std::ranges::find(plan.instructions, Instruction::Kind::kCopy, &Instruction::kind)
          ->outputs[0]
          .layout.shape[0];
    CheckUnsound(plan, "receives another type or shape than is sent");
  }
  SECTION("an input that is overwritten") {
    plan.instructions[0].outputs = plan.instructions[0].inputs;
    CheckUnsound(plan, "writes an input");
  }
}

}  // namespace
}  // namespace plait::test
