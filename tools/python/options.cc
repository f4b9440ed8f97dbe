// Defines the options of sessions and runs, and what they may name.
#include "plait/tools/python/arrays.h"
#include "plait/tools/python/calls.h"
#include "plait/tools/python/module.h"

namespace plait::python {
namespace {

// The options do not own the function, which the package keeps for as long as they live.
void SetMissingParam(SessionOptions& options, nb::handle supply) {
  options.missing_param = [supply](const Declaration& param) -> absl::StatusOr<Tensor> {
    const nb::gil_scoped_acquire gil;
    try {
      if (PyErr_Occurred() == nullptr) return CopyOf(supply(Declaration(param)), param.name);
    } catch (nb::python_error& error) {
      error.restore();  // `Check` raises it.
    }
    return absl::CancelledError("missing_param raised an exception");
  };
}

void DefineSessionOptions(nb::module_& module) {
  nb::enum_<Quantization>(module, "Quantization")
      .value("int8", Quantization::kInt8)
      .value("int4", Quantization::kInt4);
  nb::enum_<Transport>(module, "Transport")
      .value("auto", Transport::kAuto)
      .value("copy", Transport::kCopy)
      .value("nccl", Transport::kNccl);
  nb::enum_<Capture>(module, "Capture")
      .value("auto", Capture::kWhenWarm)
      .value("on", Capture::kAtOnce)
      .value("off", Capture::kNever);
  nb::class_<CudaOptions>(module, "CudaOptions")
      .def(nb::init<Transport, Capture, bool, int, int>());
  nb::class_<SharedThreads>(module, "SharedThreads", "CPU threads that several sessions use.")
      .def(nb::init<int>(), nb::arg("count") = 0)
      .def_prop_ro("count", &SharedThreads::size);
  nb::class_<SessionOptions>(module, "SessionOptions")
      .def("__init__", [](SessionOptions* self) { new (self) SessionOptions{.log = LogLater}; })
      .def_rw("devices", &SessionOptions::devices)
      .def_rw("threads", &SessionOptions::threads)
      .def_rw("shared_threads", &SessionOptions::shared_threads, nb::arg().none())
      .def_rw("max_memory", &SessionOptions::max_memory)
      .def_rw("dims", &SessionOptions::dims)
      .def_rw("cuda", &SessionOptions::cuda)
      .def_rw("processes", &SessionOptions::processes, nb::arg().none())
      .def_rw("fuse", &SessionOptions::fuse)
      .def_rw("cache_bytes", &SessionOptions::cache_bytes, nb::arg().none())
      .def_rw("join_kernels", &SessionOptions::join_kernels)
      .def_rw("micro_batch", &SessionOptions::micro_batch)
      .def_rw("fully_shard", &SessionOptions::fully_shard)
      .def_rw("reproducible", &SessionOptions::reproducible)
      .def("set_quantize", [](SessionOptions& self, Quantization to) { self.quantize = to; })
      .def("set_precision",
           [](SessionOptions& self, std::string_view dtype) {
             self.precision = Check(ParseDType(dtype));
           })
      .def("set_checkpoint",
           [](SessionOptions& self, const std::filesystem::path& path) { self.checkpoint = path; })
      .def("set_missing_param", SetMissingParam, nb::keep_alive<1, 2>());
}

void DefineProcesses(nb::module_& module) {
  nb::class_<Processes>(module, "Processes", "A group of processes that share a mesh.")
      .def_static(
          "start", [] { return ResultWithoutGil([] { return Processes::Start(); }); },
          "Starts MPI, and joins all the processes that mpirun started.")
      .def_prop_ro("rank", &Processes::rank)
      .def_prop_ro("size", &Processes::size)
      .def(
          "leave", [](const Processes& self) { WithoutGil([&] { return self.Leave(); }); },
          "Tells the other processes that this one is done. It must be the last call.");
}

}  // namespace

void DefineOptions(nb::module_& module) {
  DefineProcesses(module);
  DefineSessionOptions(module);
  nb::class_<std::stop_source>(module, "Stop", "Lets any thread cancel the runs that are given it.")
      .def(nb::init<>())
      .def("set", [](const std::stop_source& self) { self.request_stop(); })
      .def("is_set", [](const std::stop_source& self) { return self.stop_requested(); });
  nb::class_<RunSettings>(module, "RunSettings")
      .def(nb::init<std::optional<double>, std::optional<std::stop_source>,
                    std::optional<std::filesystem::path>, bool, std::map<int, uintptr_t>>(),
           nb::arg().none(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg());
  nb::class_<DeviceInfo>(module, "Device")
      .def_ro("name", &DeviceInfo::name)
      .def_ro("description", &DeviceInfo::description)
      .def_ro("memory_bytes", &DeviceInfo::memory_bytes)
      .def("__repr__", [](const DeviceInfo& self) { return self.name + ": " + self.description; });
  module.def("available_devices", &AvailableDevices, "Lists the CPU and each usable GPU.");
  module.def("unusable_gpus", &UnusableGpus, "Says why each of the other GPUs cannot be used.");
}

}  // namespace plait::python
