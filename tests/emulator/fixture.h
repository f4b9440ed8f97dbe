#pragma once

#include <cuda_runtime_api.h>

#include "plait/tests/cuda/support.h"
#include "plait/tests/emulator/controls.h"

namespace plait::test {

using emulator::controls;
using emulator::tally;

// Resets the emulated machine before and after a test.
struct FreshMachine {
  FreshMachine() {
    emulator::Reset();
    cudaGetLastError();
  }
  ~FreshMachine() { emulator::Reset(); }
};

}  // namespace plait::test
