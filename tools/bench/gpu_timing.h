// Times the GPU cases against the GPU's own limits, or against peers.
#pragma once

#include "plait/tools/bench/gpu_cases.h"
#include "plait/tools/bench/peers.h"

namespace plait::bench {

// Compares each case with a device copy of its least bytes, or cuBLASLt's rate on square matrices.
std::vector<Case> GpuLimitCases(const std::string& gpu, int64_t bytes);

// `names` are peers that peer_gpu.py knows.
std::vector<Case> GpuPeerCases(const std::string& gpu, int64_t bytes, Peers& peers,
                               const std::vector<std::string>& names);

// Returns the work and its operands, as JSON for peer_gpu.py.
absl::StatusOr<std::string> Describe(const GpuCase& work);

}  // namespace plait::bench
