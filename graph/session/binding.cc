#include "plait/graph/session/binding.h"

#include "plait/graph/dims.h"
#include "plait/runtime/status.h"

namespace plait::internal {

absl::Status Binding::Bind(const TensorMap& inputs) {
  std::map<std::string, Shape> shapes;
  for (const Declaration& input : engine_->program().inputs.declared) {
    const auto given = inputs.find(input.name);
    if (given == inputs.end()) return BadInput(input.name, " (input): it is not fed");
    shapes[input.name] = given->second.shape();
  }
  ABSL_ASSIGN_OR_RETURN(const DimSizes sizes,
                        InferDims(engine_->program(), shapes, engine_->fixed_dims()));
  ABSL_ASSIGN_OR_RETURN(compiled_, engine_->CompileFor(sizes));
  ABSL_RETURN_IF_ERROR(context_->Load(*compiled_->executable));

  const Ports& ports = compiled_->ports;
  for (const Port& port : ports.inputs) {
    absl::StatusOr<HostPieces> pieces =
        Scatter(inputs.at(port.name), port.dtype, port.distribution, engine_->mesh());
    if (!pieces.ok()) return Within(port.name + " (input)", pieces.status());
    BindSlots(port, inputs_.emplace_back(*std::move(pieces)));
  }
  for (int i = 0; i < Count(ports.params); ++i) BindSlots(ports.params[i], engine_->params()[i]);
  for (const Port& port : ports.outputs) {
    ABSL_ASSIGN_OR_RETURN(outputs_.emplace_back(), OutputBuffers::Allocate(port, engine_->mesh()));
    BindSlots(port, outputs_.back().pieces());
  }
  return absl::OkStatus();
}

void Binding::BindSlots(const Port& port, const HostPieces& pieces) {
  for (int position = 0; position < Count(pieces); ++position) {
    if (port.slots[position] != kNone) {
      context_->Bind(port.slots[position], pieces[position].data());
    }
  }
}

absl::Status Binding::Run(const RunOptions& options) {
  absl::Status status = context_->Run(options);
  succeeded_ = status.ok();
  return status;
}

absl::StatusOr<TensorMap> Binding::Outputs() const {
  if (!succeeded_) {
    return absl::FailedPreconditionError("there are no outputs until a run succeeds");
  }
  TensorMap wholes;
  for (int i = 0; i < Count(outputs_); ++i) {
    const Port& port = compiled_->ports.outputs[i];
    ABSL_ASSIGN_OR_RETURN(wholes[port.name], outputs_[i].Assemble(port, engine_->mesh()));
  }
  return wholes;
}

}  // namespace plait::internal
