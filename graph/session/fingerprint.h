// Builds the fingerprints that processes compare before any data moves.
#pragma once

#include "plait/comm/process/coordinator.h"
#include "plait/graph/session/plan_cache.h"
#include "plait/graph/target/target.h"

namespace plait::internal {

// The values of params are compared later, by `ParamDigests`.
Fingerprint FingerprintOf(const Program& program, const Target& target,
                          const SessionOptions& options);
// `fetched` names the outputs that every run fetches whole, which involves all the processes.
Fingerprint FingerprintOf(int session, const PlanKey& key, const Compiled& compiled,
                          const std::vector<std::string>& fetched);

}  // namespace plait::internal
