#pragma once

#include <catch2/catch_message.hpp>
#include <hwy/targets.h>

namespace plait::test {

// Runs `body` with the kernels of each instruction set that this processor has.
template <class Body>
void ForEachInstructionSet(const Body& body) {
  struct Restore {
    ~Restore() { hwy::SetSupportedTargetsForTest(0); }
  } restore;
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    INFO(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body();
  }
}

}  // namespace plait::test
