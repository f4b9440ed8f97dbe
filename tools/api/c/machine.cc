// Describes this build and its devices, and joins other processes.
#include <memory>

#include "plait/tools/api/c/handles.h"

namespace plait::internal {
namespace {

absl::Status StatusOfFailure(const char* failure) {
  return failure == nullptr ? absl::OkStatus() : absl::AbortedError(failure);
}

absl::StatusOr<Processes> JoinCommunicator(const void* communicator, size_t size,
                                           const ProcessOptions& options) {
  if (communicator == nullptr) return Processes::Start(options);
  // An MPI_Comm is an int in MPICH, and a pointer in Open MPI.
  if (size == sizeof(int)) return Processes::Join(*static_cast<const int*>(communicator), options);
  if (size != sizeof(void*)) return BadInput("no MPI_Comm has ", size, " bytes");
  return Processes::Join(*static_cast<void* const*>(communicator), options);
}

struct DeviceList {
  DeviceList() {
    for (const DeviceInfo& device : devices) {
      described.push_back({device.name.c_str(), device.description.c_str(), device.memory_bytes});
    }
  }

  std::vector<DeviceInfo> devices = AvailableDevices();
  std::vector<std::string> unusable = UnusableGpus();
  std::vector<plait_device> described;
};

// Returns null if there was no memory for the list.
const DeviceList* ListDevices() noexcept {
  try {
    static const DeviceList kList;
    return &kList;
  } catch (...) {
    return nullptr;
  }
}

}  // namespace

extern "C" {

const char* plait_version() { return PLAIT_VERSION; }

const plait_device* plait_available_device(size_t index) {
  const DeviceList* list = ListDevices();
  return list != nullptr && index < list->described.size() ? &list->described[index] : nullptr;
}

const char* plait_unusable_gpu(size_t index) {
  const DeviceList* list = ListDevices();
  return list == nullptr ? nullptr : NameAt(list->unusable, index);
}

plait_status* plait_processes_join(const void* communicator, size_t size,
                                   const plait_process_options* options,
                                   plait_processes** processes) {
  return Making(__func__, {}, processes, [&]() -> absl::StatusOr<plait_processes*> {
    ABSL_ASSIGN_OR_RETURN(const plait_process_options given, ReadOptions(options));
    const double seconds = given.patience_seconds;
    if (!(seconds >= 0)) return BadInput("patience_seconds cannot be ", seconds);
    ProcessOptions waits;
    if (seconds > 0) waits.patience = std::chrono::duration<double>(seconds);
    ABSL_ASSIGN_OR_RETURN(Processes joined, JoinCommunicator(communicator, size, waits));
    return new plait_processes{std::move(joined)};
  });
}

int plait_processes_rank(const plait_processes* processes) {
  return processes == nullptr ? 0 : processes->processes.rank();
}

int plait_processes_size(const plait_processes* processes) {
  return processes == nullptr ? 1 : processes->processes.size();
}

plait_status* plait_processes_agree(const plait_processes* processes, const char* failure) {
  return Boundary(__func__, {processes},
                  [&] { return processes->processes.Agree(StatusOfFailure(failure)); });
}

plait_status* plait_processes_leave(plait_processes* processes, const char* failure) {
  const std::unique_ptr<plait_processes> owned(processes);
  return Boundary(__func__, {processes},
                  [&] { return processes->processes.Leave(StatusOfFailure(failure)); });
}

}  // extern "C"
}  // namespace plait::internal
