#include "plait/tests/support/adversaries.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <set>
#include <thread>

#include <absl/strings/match.h>
#include <catch2/catch_test_macros.hpp>

#include "plait/graph/session/target.h"
#include "plait/runtime/executable.h"
#include "plait/runtime/verify.h"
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

// Whether the work that only this wait orders has a byte in common, which one side writes.
bool IsNeeded(const Plan& plan, const Instruction& wait) {
  const auto same_kind = [&](const Instruction& other) {
    return other.kind == Kind::kWait && other.queue == wait.queue && other.peer == wait.peer;
  };
  int known = 0;
  for (const Instruction& other : std::span(plan.instructions.data(), &wait)) {
    if (same_kind(other)) known = std::max(known, other.count);
  }
  std::array<Bytes, 2> touched;
  std::array<Bytes, 2> written;
  const auto note = [&](int side, const Instruction& work) {
    AddBytes(plan, work.inputs, touched[side]);
    AddBytes(plan, work.outputs, touched[side]);
    AddBytes(plan, work.outputs, written[side]);
  };
  int recorded = 0;
  bool superseded = false;
  for (const Instruction& other : plan.instructions) {
    if (other.queue == wait.peer && other.kind == Kind::kRecord) recorded = other.count;
    if (other.queue == wait.peer && recorded >= known && recorded < wait.count) note(0, other);
    superseded = superseded || (&other > &wait && same_kind(other));
    if (other.queue == wait.queue && &other > &wait && !superseded) note(1, other);
  }
  const auto clashes = [&](int side) {
    return std::ranges::any_of(written[side],
                               [&](auto byte) { return touched[1 - side].contains(byte); });
  };
  return clashes(0) || clashes(1);
}

int DropEachWait(Plan& plan) {
  int caught = 0;
  for (auto at = plan.instructions.begin(); at != plan.instructions.end(); ++at) {
    if (at->kind != Kind::kWait) continue;
    const Instruction wait = *at;
    at = plan.instructions.erase(at);
    const absl::Status verdict = Verify(plan);
    at = plan.instructions.insert(at, wait);
    if (verdict.ok() ? IsNeeded(plan, *at) : !absl::StrContains(verdict.message(), "races with")) {
      FAIL("without instruction " << at - plan.instructions.begin() << ": " << verdict << "\n"
                                  << Listing(plan));
    }
    caught += verdict.ok() ? 0 : 1;
  }
  return caught;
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
  for (int64_t& bytes : plan.arena_bytes) bytes *= 2;  // So that no buffer merely leaves its arena.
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
  caught.waits += DropEachWait(plan);
  caught.overlaps += OverlapLiveBuffers(plan);
}

}  // namespace plait::test
