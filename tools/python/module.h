// Lists the parts of `plait._core`. The package beside it gives them their public form.
#pragma once

#include <nanobind/nanobind.h>

namespace plait::python {

void DefineGraphs(nanobind::module_& module);
void DefineOptions(nanobind::module_& module);
void DefineSessions(nanobind::module_& module);
void DefineBatchers(nanobind::module_& module);
void DefineGenerators(nanobind::module_& module);
void DefineTorchLoss(nanobind::module_& module);
void DefineTorchTransport(nanobind::module_& module);

}  // namespace plait::python
