#include "plait/tests/support/adversaries.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <map>
#include <set>
#include <thread>

#include <absl/strings/match.h>
#include <catch2/catch_test_macros.hpp>

#include "plait/graph/schedule/schedule.h"
#include "plait/graph/target/target.h"
#include "plait/runtime/exec/executable.h"
#include "plait/runtime/passes/passes.h"
#include "plait/tests/support/checks.h"

namespace plait::test {
namespace {

using internal::Instruction;
using internal::Operand;
using internal::Plan;
using Kind = Instruction::Kind;

bool Uses(const Instruction& instruction, int buffer) {
  const auto is_of = [&](const Operand& x) { return x.buffer == buffer && x.layout.size() > 0; };
  return std::ranges::any_of(instruction.inputs, is_of) ||
         std::ranges::any_of(instruction.outputs, is_of);
}

void Poison(const internal::LiveStep& step) {
  if (step.plan.topology.OnGpu(step.instruction.comp_node)) return;
  const std::span earlier(step.plan.instructions.data(), &step.instruction);
  for (const Operand& output : step.instruction.outputs) {
    const internal::Buffer& buffer = step.plan.buffers[output.buffer];
    const auto uses = [&](const Instruction& other) { return Uses(other, output.buffer); };
    if (!buffer.in_arena() || !uses(step.instruction) || std::ranges::any_of(earlier, uses)) {
      continue;
    }
    std::memset(step.slots[buffer.slot] + buffer.offset, 0xFF, buffer.bytes);
  }
}

using Bytes = std::set<std::pair<int, int64_t>>;

void AddBytes(const Plan& plan, const std::vector<Operand>& operands, Bytes& bytes) {
  for (const Operand& operand : operands) {
    const internal::Address first = plan.AddressOf(operand);
    const int64_t width = SizeOf(operand.dtype());
    ForEachIndex(operand.shape(), [&](const Index& index) {
      int64_t at = first.offset;
      for (size_t axis = 0; axis < index.size(); ++axis) {
        at += index[axis] * operand.layout.strides[axis] * width;
      }
      for (int64_t byte = 0; byte < width; ++byte) bytes.emplace(first.slot, at + byte);
    });
  }
}

bool Clash(const Plan& plan, const Instruction& writer, const Instruction& other) {
  Bytes written;
  Bytes touched;
  AddBytes(plan, writer.outputs, written);
  AddBytes(plan, other.inputs, touched);
  AddBytes(plan, other.outputs, touched);
  return std::ranges::any_of(written, [&](auto byte) { return touched.contains(byte); });
}

// Returns whether dropping this wait would leave conflicting work of its two queues unordered.
bool IsNeeded(const Plan& plan, const Instruction& wait) {
  // These hold how many of the peer's records each queue, and each record, is known to follow.
  std::vector<int> known(plan.topology.queues());
  std::map<std::pair<int, int>, int> known_at;
  // Each has the count of records before it.
  std::vector<std::pair<int, const Instruction*>> peers_work;
  for (const Instruction& now : plan.instructions) {
    int& own = known[now.queue];
    if (now.kind == Kind::kRecord) {
      if (now.queue == wait.peer) own = now.count;
      known_at[{now.queue, now.count}] = own;
    } else if (now.kind == Kind::kWait) {
      if (&now != &wait) own = std::max(own, known_at[{now.peer, now.count}]);
    } else if (now.queue == wait.peer && own < wait.count) {
      peers_work.emplace_back(own, &now);
    } else if (now.queue == wait.queue && &now > &wait) {
      for (const auto& [after, work] : peers_work) {
        if (after >= own && (Clash(plan, *work, now) || Clash(plan, now, *work))) return true;
      }
    }
  }
  return false;
}

void DropEachWait(Plan& plan, Mutations& caught) {
  for (auto at = plan.instructions.begin(); at != plan.instructions.end(); ++at) {
    if (at->kind != Kind::kWait) continue;
    const Instruction wait = *at;
    at = plan.instructions.erase(at);
    const absl::Status status = Verify(plan);
    at = plan.instructions.insert(at, wait);
    if (status.ok() ? IsNeeded(plan, *at) : !absl::StrContains(status.message(), "races with")) {
      FAIL("without instruction " << at - plan.instructions.begin() << ": " << status << "\n"
                                  << Listing(plan));
    }
    if (status.ok()) continue;
    if (++caught.waits % 100 == 1 && IsNeeded(plan, *at)) ++caught.confirmed;
  }
}

int OverlapLiveBuffers(Plan& plan) {
  std::vector<std::pair<int, int>> lives(plan.buffers.size(), {-1, -1});
  for (int now = 0; const Instruction& instruction : plan.instructions) {
    for (const auto* operands : {&instruction.inputs, &instruction.outputs}) {
      for (const Operand& operand : *operands) {
        auto& [first, last] = lives[operand.buffer];
        if (operand.layout.size() > 0) {
          std::tie(first, last) = std::pair(first < 0 ? now : first, now);
        }
      }
    }
    ++now;
  }
  for (int64_t& bytes : plan.arena_bytes) bytes *= 2;  // Then no buffer merely leaves its arena.
  int caught = 0;
  for (size_t a = 0; a < lives.size(); ++a) {
    for (size_t b = a + 1; b < lives.size(); ++b) {
      const internal::Buffer& host = plan.buffers[a];
      internal::Buffer& guest = plan.buffers[b];
      const bool together =
          std::max(lives[a].first, lives[b].first) <= std::min(lives[a].second, lives[b].second);
      if (!host.in_arena() || host.slot != guest.slot || lives[a].first < 0 || !together) continue;
      const int64_t own = std::exchange(guest.offset, host.offset);
      if (Verify(plan).ok()) FAIL("b" << b << " may lie on b" << a << "\n" << Listing(plan));
      guest.offset = own;
      ++caught;
    }
  }
  return caught;
}

}  // namespace

Hook Shaker(unsigned seed) {
  return Hook([seed](const Step& step) {
    const bool laggard = std::cmp_equal(step.comp_node, seed % 4) && step.index < 12;
    if (laggard || (step.index * 2654435761U + seed) % 61 == 0) {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
    Poison(*step.live);
  });
}

void CheckMutationsAreCaught(const Graph& graph, const SessionOptions& options, Mutations& caught) {
  const internal::Target target = Ok(internal::Target::For(graph.program(), options));
  Plan plan = Ok(Schedule(Ok(Prepare(graph.program(), {}, target.mesh)), target.mesh,
                          target.topology, target.threads))
                  .plan;
  DropEachWait(plan, caught);
  caught.overlaps += OverlapLiveBuffers(plan);
}

}  // namespace plait::test
