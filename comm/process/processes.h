// Runs one mesh in several processes. docs/processes.md has the rules.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include "plait/comm/sharding/mesh.h"
#include "plait/comm/sharding/placement.h"
#include "plait/comm/transport/host_transport.h"
#include "plait/runtime/tensor/tensor_file.h"

namespace plait {
namespace internal {
class ProcessGroup;
}

struct ProcessOptions {
  // A process waits this long for another, unless a run's timeout comes first.
  std::chrono::duration<double> patience = std::chrono::minutes(30);
  // Any thread may call this with a message that names the awaited processes, once a wait has
  // lasted `long_wait` and each time that doubles. It must not throw, or call Plait.
  std::function<void(std::string_view)> on_long_wait;
  std::chrono::duration<double> long_wait = std::chrono::seconds(10);
  // A thread that waits for other processes outside a run asks this ten times a second. Once it
  // returns true, they have a second to answer before the group is lost. It must not throw.
  std::function<bool()> cancelled;
};

// Sessions share this handle to a group of processes. Every process must compile, bind, run and
// fetch from them in the same order, and each call then returns the same status in all.
class Processes {
 public:
  // Joins the host program's MPI_Comm. MPI must allow MPI_THREAD_SERIALIZED or more.
  template <class Communicator>
  static absl::StatusOr<Processes> Join(Communicator communicator,
                                        const ProcessOptions& options = {}) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): Open MPI's handles are pointers.
    return JoinAt(static_cast<const void*>(&communicator), sizeof(communicator), options);
  }
  // Initializes MPI and joins all that mpirun started, for a program that does not use MPI itself.
  static absl::StatusOr<Processes> Start(const ProcessOptions& options = {}) {
    return JoinAt(nullptr, 0, options);
  }
  // Joins the processes that the program's own transport connects. This needs no MPI.
  static absl::StatusOr<Processes> Over(std::unique_ptr<HostTransport> transport,
                                        const ProcessOptions& options = {});

  int rank() const;
  int size() const;

  // Returns this process's positions in a mesh of `mesh_size`: from `first` up to `second`.
  std::pair<int, int> PositionsOf(int mesh_size) const;
  // Returns the parts of a tensor that are placed at this process's positions. If the placement is
  // invalid it asks for the whole tensor, and leaves the error to the session.
  TensorParts PartsOf(const std::vector<MeshAxis>& mesh, const Placement& placement,
                      const Shape& shape) const;
  // Returns `SessionOptions::devices` that share out the GPUs of each host among its processes. The
  // result is empty if there are too few GPUs for every process to have one.
  std::vector<std::string> DealGpus(int mesh_size, int gpus_on_host) const;

  // Gives every process the first failure that any of them has. Each of `facts` is a name and a
  // value, and it is a failure too if their values differ between processes.
  absl::Status Agree(const absl::Status& status,
                     const std::vector<std::pair<std::string, std::string>>& facts = {}) const;
  // Gives every process the text of each, by rank.
  absl::StatusOr<std::vector<std::string>> Gather(std::string text) const;

  // This must be the last call, before MPI is finalized; after `Start` it finalizes MPI too. The
  // other processes learn of it, and of `status`, whatever they are doing.
  absl::Status Leave(const absl::Status& status = {}) const;

  // Internal.
  explicit Processes(std::shared_ptr<internal::ProcessGroup> group) : group_(std::move(group)) {}
  const std::shared_ptr<internal::ProcessGroup>& group() const { return group_; }

 private:
  static absl::StatusOr<Processes> JoinAt(const void* communicator, size_t bytes,
                                          const ProcessOptions& options);

  std::shared_ptr<internal::ProcessGroup> group_;
};

}  // namespace plait
