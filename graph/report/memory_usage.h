// Works out how much memory a session needs on each device.
#pragma once

#include <map>
#include <vector>

#include "plait/graph/report/report.h"
#include "plait/graph/schedule/schedule.h"
#include "plait/graph/target/target.h"

namespace plait::internal {

// Holds bytes for each device. A graph may ask for any amount, so the sums saturate.
using MemoryUsage = std::map<Device, int64_t>;

// Returns a run's workspace, inputs, params, constants and outputs. The comp nodes of a device
// share equal pieces of an input or a param, and the host has each input and output whole.
MemoryUsage MemoryUsageOf(const Scheduled& scheduled, const Mesh& mesh);

std::vector<PlanReport::Position> MemoryUsageByPosition(const Program& program,
                                                        const Scheduled& scheduled,
                                                        const Mesh& mesh);

absl::StatusOr<MemoryUsage> MemoryUsageOfParams(const Program& program, const Target& target);

int64_t Total(const MemoryUsage& usage);

}  // namespace plait::internal
