// Defines what every entry point of the CUDA runtime does around its body.
#pragma once

#include <source_location>

#include "plait/tests/emulator/machine.h"

namespace plait::emulator {

// An error stays with its thread until cudaGetLastError takes it.
inline thread_local cudaError_t last_error = cudaSuccess;

// The body returns an error code. Once the current GPU is lost it no longer runs.
template <class Body>
cudaError_t RuntimeCall(const Body& body,
                        std::source_location where = std::source_location::current()) {
  const cudaError_t error = Enter(where.function_name(), cudaErrorInvalidValue, [&] {
    return LostWith(CurrentGpu()) != cudaSuccess ? LostWith(CurrentGpu()) : body();
  });
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

// The body returns nothing, but a test may have the call fail with `failure`.
template <class Body>
cudaError_t FallibleCall(cudaError_t failure, const Body& body,
                         std::source_location where = std::source_location::current()) {
  return RuntimeCall([&] { return FailsNow() ? failure : (body(), cudaSuccess); }, where);
}

inline void RequireNoCapture() {
  Require(!ThreadIsCapturing(), "this is not allowed during a capture");
}

inline void RequireCurrent(cudaStream_t stream) {
  Require(stream != nullptr && stream->gpu == CurrentGpu(),
          "the stream is not of the current device");
}

}  // namespace plait::emulator
