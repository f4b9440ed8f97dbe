// What processes compare before any data moves.
#pragma once

#include "plait/comm/process/process_group.h"
#include "plait/graph/session/plan_cache.h"
#include "plait/graph/target/target.h"

namespace plait::internal {

// The values of params are compared later, by `ParamDigests`.
ProcessGroup::Fingerprint FingerprintOf(const Program& program, const Target& target,
                                        const SessionOptions& options);
// `session` counts those of the group.
ProcessGroup::Fingerprint FingerprintOf(int session, const PlanKey& key, const Compiled& compiled);

}  // namespace plait::internal
