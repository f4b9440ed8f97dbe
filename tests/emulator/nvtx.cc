// Emulates a profiler that records NVTX's ranges.
#define NVTX_NO_IMPL
#define NVTX_STATIC_INJECTION_IMPL
#include <nvtx3/nvToolsExt.h>

#include "plait/tests/emulator/machine.h"

namespace plait::emulator {
namespace {

int PushRange(const char* name) {
  const auto lock = Lock();
  tally().ranges.insert(name);
  return tally().open_ranges++;
}

int PopRange() {
  const auto lock = Lock();
  return --tally().open_ranges;
}

int AttachProfiler(NvtxGetExportTableFunc_t export_table) {
  NvtxFunctionTable functions = nullptr;
  unsigned count = 0;
  static_cast<const NvtxExportTableCallbacks*>(export_table(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &functions, &count);
  *functions[NVTX_CBID_CORE_RangePushA] = reinterpret_cast<NvtxFunctionPointer>(PushRange);
  *functions[NVTX_CBID_CORE_RangePop] = reinterpret_cast<NvtxFunctionPointer>(PopRange);
  return 1;
}

}  // namespace
}  // namespace plait::emulator

extern "C" {
NvtxInitializeInjectionNvtxFunc_t InitializeInjectionNvtx2_fnptr = plait::emulator::AttachProfiler;
}
