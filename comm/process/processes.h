// Running one mesh in several processes. docs/processes.md has the rules.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

namespace plait {
namespace internal {
class ProcessGroup;
}

struct ProcessOptions {
  // How long to wait for another process, where no run's timeout comes first.
  std::chrono::duration<double> patience = std::chrono::minutes(30);
  // It is told whom this process is waiting for, once a wait has lasted `long_wait` and each time
  // that doubles. Any thread may call it. It must not throw, or call Plait.
  std::function<void(std::string_view)> on_long_wait;
  std::chrono::duration<double> long_wait = std::chrono::seconds(10);
};

// A handle, which sessions share. They must be compiled, bound, run and fetched from by every
// process in the same order; each of those calls then gives all the same status.
class Processes {
 public:
  // Takes the host program's MPI_Comm. MPI must allow MPI_THREAD_SERIALIZED or more.
  template <class Communicator>
  static absl::StatusOr<Processes> Join(Communicator communicator,
                                        const ProcessOptions& options = {}) {
    // NOLINTNEXTLINE(bugprone-sizeof-expression): Open MPI's handles are pointers.
    return JoinAt(static_cast<const void*>(&communicator), sizeof(communicator), options);
  }
  // For a program that does not use MPI itself: starts it, and joins all that mpirun started.
  static absl::StatusOr<Processes> Start(const ProcessOptions& options = {}) {
    return JoinAt(nullptr, 0, options);
  }

  int rank() const;
  int size() const;

  // This process's positions of a mesh that has so many: from `first` up to `second`.
  std::pair<int, int> PositionsOf(int mesh_size) const;
  // `SessionOptions::devices` that share out the GPUs of each host among its processes. It is empty
  // if there are too few for all to have one.
  std::vector<std::string> DealGpus(int mesh_size, int gpus_on_host) const;

  // Gives every process the first failure that any of them has. Each of `facts` is a name and a
  // value, and it is a failure too if their values differ between processes.
  absl::Status Agree(const absl::Status& status,
                     const std::vector<std::pair<std::string, std::string>>& facts = {}) const;

  // The last call, before MPI is finalized; after `Start` it does that too. The others hear of
  // it, and of `status`, whatever they are doing.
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
