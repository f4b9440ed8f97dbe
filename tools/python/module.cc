#include "plait/tools/python/module.h"

#include "plait/tools/python/arrays.h"
#include "plait/tools/python/calls.h"

NB_MODULE(_core, module) {
  // Objects that are still alive at exit belong to daemon threads or to tracebacks.
  nb::set_leak_warnings(false);
  plait::python::FindMainThread();
  plait::python::ImportNumpy();
  module.def("version", &plait::Version);
  plait::python::DefineGraphs(module);
  plait::python::DefineOptions(module);
  plait::python::DefineSessions(module);
  plait::python::DefineBatchers(module);
  plait::python::DefineGenerators(module);
  plait::python::DefineTorchLoss(module);
  plait::python::DefineTorchTransport(module);
}
