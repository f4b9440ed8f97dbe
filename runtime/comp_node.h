// Comp nodes: the devices that a plan's queues run on.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "plait/runtime/device.h"
#include "plait/runtime/kernel.h"
#include "plait/runtime/memory.h"

namespace plait::internal {

// What a back end provides for each mesh position. Several may share one device.
class CompNode {
 public:
  virtual ~CompNode() = default;

  virtual const DeviceInfo& device() const = 0;
  virtual absl::StatusOr<Memory> Allocate(int64_t bytes) const = 0;
  virtual absl::StatusOr<Routine> PrepareLaunch(const Kernel& kernel,
                                                const Signature& signature) const = 0;
  // A copy into this comp node's memory from that of `source`, which may be itself.
  virtual absl::StatusOr<Routine> PrepareCopy(const CompNode& source,
                                              const Signature& signature) const = 0;
};

using CompNodes = std::vector<std::shared_ptr<const CompNode>>;

absl::StatusOr<std::shared_ptr<const CompNode>> OpenCompNode(std::string_view device);

}  // namespace plait::internal
