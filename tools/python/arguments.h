// Turns the arrays that Python gives a run into what a session binds.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "plait/tools/python/arrays.h"

namespace plait::python {

using InputTypes = std::map<std::string, DType, std::less<>>;

// This holds the arrays of one run. It needs the GIL only to be made and destroyed.
class Arguments {
 public:
  // With `Access::kValues`, an input on the host is converted to its declared type and made dense.
  Arguments(const InputTypes& declared, const NamedArrays& inputs, Access access);

  // Asks for outputs that Plait allocates, and for those that it writes to `out`.
  void Want(const std::vector<std::string>& names, const NamedArrays* out);

  // This may be called only once.
  absl::StatusOr<BoundRun> Bind(const Session& session, const DimSizes& dims, const State* state);

  // Returns the streams on which the arrays' producers have ordered their work.
  std::vector<GpuStream> Streams() const;

 private:
  using Named = std::vector<std::pair<std::string, Array>>;

  absl::Status Convert();
  absl::Status CheckOverlaps() const;

  const InputTypes& declared_;
  Access access_;
  Named inputs_;
  Named out_;
  TensorRefs wanted_;  // If this is empty, the run computes every output.
};

}  // namespace plait::python
