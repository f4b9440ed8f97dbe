// This is what a Python session holds.
#pragma once

#include "plait/tools/python/arguments.h"

namespace plait::python {

struct OpenSession {
  explicit OpenSession(Session compiled)
      : session(std::move(compiled)), outputs(session.outputs()) {
    for (const Declaration& input : session.inputs()) inputs.emplace(input.name, input.dtype);
  }

  Session session;
  InputTypes inputs;
  std::vector<std::string> outputs;
};

}  // namespace plait::python
