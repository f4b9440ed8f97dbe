// The entry points for libFuzzer. tests/fuzz/run builds and starts it.
#include <cstdlib>
#include <fstream>

#include "plait/tests/fuzz/targets.h"

namespace {

const plait::test::FuzzTarget* chosen_target;

}  // namespace

// Takes the target from the name of the corpus folder, the last argument, and seeds that folder.
extern "C" int LLVMFuzzerInitialize(const int* argc, char*** argv) {
  const std::string folder = (*argv)[*argc - 1];
  for (const plait::test::FuzzTarget& target : plait::test::FuzzTargets()) {
    if (!folder.ends_with("/" + std::string(target.name))) continue;
    chosen_target = &target;
    for (size_t i = 0; i < target.seeds.size(); ++i) {
      std::ofstream(folder + "/seed-" + std::to_string(i), std::ios::binary) << target.seeds[i];
    }
    return 0;
  }
  std::abort();
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  chosen_target->read({data, size});
  return 0;
}
