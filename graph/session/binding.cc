#include "plait/graph/session/binding.h"

#include <algorithm>
#include <set>

#include <absl/strings/str_join.h>

#include "plait/graph/ir/dims.h"
#include "plait/graph/session/attach.h"
#include "plait/graph/session/fingerprint.h"
#include "plait/graph/session/own_pieces.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

absl::StatusOr<PlanKey> PlanKeyFor(const Engine& engine, const TensorRefs& inputs,
                                   const TensorRefs* outputs, DimSizes dims,
                                   const std::map<std::string, Distribution>& measured) {
  const Program& program = engine.program();
  const Topology& topology = engine.target().topology;
  PlanKey key;
  std::map<std::string, Shape> shapes;
  for (const std::string& name : program.optional_inputs) {
    if (!inputs.contains(name)) continue;
    return BadInput(name, " (input): it is fed, but the session was compiled with its default; ",
                    "call Graph::RequireInput first");
  }
  for (const Declaration& input : program.inputs.declared) {
    const auto given = inputs.find(input.name);
    const TensorRef& ref = given == inputs.end() ? TensorRef() : given->second;
    ABSL_ASSIGN_OR_RETURN(Attachment attachment,
                          Annotate(input.name + " (input)", AttachmentOf(ref, topology, false)));
    if (measured.contains(input.name)) attachment.sharding = measured.at(input.name);
    shapes[input.name] = attachment.sharding ? attachment.sharding->shape() : ref.shape();
    if (attachment.in_plan()) key.attachments.inputs[input.name] = std::move(attachment);
  }
  ABSL_ASSIGN_OR_RETURN(dims, engine.WithFixedDims(std::move(dims)));
  ABSL_ASSIGN_OR_RETURN(key.sizes, InferDims(program, shapes, std::move(dims)));
  if (outputs == nullptr) return key;

  std::vector<std::string_view> names(program.outputs.size());
  std::ranges::transform(program.outputs, names.begin(), &Program::Output::name);
  if (outputs->empty()) return BadInput("no output is asked for");
  const std::set<std::string_view> known(names.begin(), names.end());
  auto& wanted = key.attachments.outputs.emplace();
  for (const auto& [name, ref] : *outputs) {
    if (!known.contains(name)) return UnknownName("output", name, names);
    ABSL_ASSIGN_OR_RETURN(wanted[name],
                          Annotate(name + " (output)", AttachmentOf(ref, topology, true)));
  }
  return key;
}

absl::Status CheckWhole(const Port& port, const Tensor& whole) {
  if (whole.dtype() == port.dtype && whole.shape() == port.distribution.shape()) {
    return absl::OkStatus();
  }
  return BadInput("it is ", port.dtype, ToString(port.distribution.shape()), ", but its memory is ",
                  whole.dtype(), ToString(whole.shape()));
}

}  // namespace

Binding::~Binding() {
  const auto attached = [](const std::vector<Port>& ports) {
    return std::ranges::any_of(ports, &Port::attached);
  };
  const bool callers_memory =
      compiled_ && (attached(compiled_->ports.inputs) || attached(compiled_->ports.outputs));
  MakeIdle({}).IgnoreError();
  // What a GPU has left of an interrupted run matters only if it is in the caller's memory.
  if (callers_memory && result_) Wait({}).IgnoreError();
  engine_->contexts().Return(std::move(context_));
}

absl::Status Binding::Bind(const TensorRefs& inputs, const TensorRefs* outputs,
                           const DimSizes& dims, Updates updates) {
  updates_ = engine_->program().updates.empty() ? Updates::kLeftOut : updates;
  const auto turn = engine_->TakeTurn();
  ABSL_ASSIGN_OR_RETURN(const auto measured, MeasureOwnPieces(*engine_, inputs));
  return Agree(CatchExceptions([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(key_, PlanKeyFor(*engine_, inputs, outputs, dims, measured));
    key_.updates = updates_ != Updates::kLeftOut;
    return BindHere(inputs, outputs);
  }));
}

absl::Status Binding::Agree(const absl::Status& status) {
  ProcessGroup* group = engine_->comp_nodes().group.get();
  if (group == nullptr) return status;
  ProcessGroup::Fingerprint fingerprint;
  if (status.ok()) fingerprint = FingerprintOf(engine_->number(), key_, *compiled_);
  ABSL_RETURN_IF_ERROR(group->Agree(Phase::kBinding, status, fingerprint));
  group->agreed_run = identity_ =
      std::hash<std::string>()(absl::StrJoin(fingerprint, "\n", absl::PairFormatter(" ")));
  return absl::OkStatus();
}

absl::Status Binding::BindHere(const TensorRefs& inputs, const TensorRefs* outputs) {
  ABSL_ASSIGN_OR_RETURN(compiled_, engine_->CompileFor(key_));
  input_refs_ = inputs;
  if (outputs != nullptr) output_refs_ = *outputs;
  absl::Status status = BindPorts();
  if (!absl::IsResourceExhausted(status)) return status;

  engine_->Log(LogLevel::kWarning,
               absl::StrCat(status.message(), "; freeing the memory kept for other runs"));
  inputs_.clear();
  allocated_.clear();
  written_.clear();
  before_ = after_ = {};
  context_->ReleaseMemory();
  engine_->contexts().ReleaseIdleMemory();
  return BindPorts();
}

absl::Status Binding::BindPorts() {
  ABSL_RETURN_IF_ERROR(context_->Load(*compiled_->executable));
  const Ports& ports = compiled_->ports;
  for (const Port& port : ports.inputs) {
    ABSL_RETURN_IF_ERROR(Annotate(port.name + " (input)", BindInput(port)));
  }
  const ParamStore::Snapshot snapshot(engine_->params());
  for (int i = 0; i < Count(ports.params); ++i) BindSlots(ports.params[i], snapshot.params()[i]);
  for (int i = 0;
       const Plan::PrepackedWeight& prepacked : compiled_->executable->plan().prepacked) {
    context_->Bind(prepacked.slot, ports.prepacked[i++].get());
  }
  for (const Port& port : ports.outputs) {
    ABSL_RETURN_IF_ERROR(Annotate(port.name + " (output)", BindOutput(port)));
  }
  return absl::OkStatus();
}

absl::Status Binding::BindInput(const Port& port) {
  const TensorRef& ref = input_refs_.at(port.name);
  if (port.attached) {
    BindAttached(port, ref, key_.attachments.inputs.at(port.name));
    return absl::OkStatus();
  }
  const Tensor& whole = ref.tensors()[0];
  HostCopies* again = key_.attachments.outputs ? &before_ : nullptr;
  if (again != nullptr) ABSL_RETURN_IF_ERROR(CheckWhole(port, whole));
  ABSL_ASSIGN_OR_RETURN(const HostPieces pieces,
                        Scatter(whole, port.dtype, port.distribution, engine_->mesh(),
                                engine_->target().topology, again));
  ABSL_ASSIGN_OR_RETURN(inputs_.emplace_back(),
                        Deliver(pieces, engine_->comp_nodes(),
                                std::bind_front(&RunContext::Hold, context_.get()), again));
  BindSlots(port, inputs_.back());
  return absl::OkStatus();
}

absl::Status Binding::BindOutput(const Port& port) {
  const TensorRef& ref = output_refs_[port.name];
  if (const auto& wanted = key_.attachments.outputs; wanted && port.attached) {
    BindAttached(port, ref, wanted->at(port.name));
    return absl::OkStatus();
  }
  const bool callers = !ref.tensors().empty();
  ABSL_ASSIGN_OR_RETURN(
      const Tensor whole,
      callers ? ref.tensors()[0] : Tensor::Allocate(port.dtype, port.distribution.shape()));
  ABSL_RETURN_IF_ERROR(CheckWhole(port, whole));
  OutputBuffers& buffers =
      callers ? written_.emplace_back() : (allocated_[port.name] = {&port}).buffers;
  ABSL_ASSIGN_OR_RETURN(buffers, OutputBuffers::For(whole, port, engine_->mesh()));
  const Topology& topology = engine_->comp_nodes().topology;
  for (int position = 0; position < Count(port.slots); ++position) {
    if (port.slots[position] == kNone || !topology.IsLocal(position)) continue;
    const Tensor& piece = buffers.pieces()[position];
    std::byte* address = piece.data();
    if (topology.OnGpu(position)) {
      ABSL_ASSIGN_OR_RETURN(const Memory held, context_->Hold(position, piece.layout().bytes()));
      address = held.get();
    }
    context_->Bind(port.slots[position], address);
  }
  if (callers) after_.Append(Fetching(port, buffers));
  return absl::OkStatus();
}

void Binding::BindSlots(const Port& port, const DevicePieces& pieces) {
  for (int position = 0; position < Count(pieces); ++position) {
    if (port.slots[position] != kNone) context_->Bind(port.slots[position], pieces[position].get());
  }
}

void Binding::BindAttached(const Port& port, const TensorRef& ref, const Attachment& attachment) {
  const Topology& topology = engine_->target().topology;
  for (int position = 0; position < Count(port.slots); ++position) {
    if (port.slots[position] == kNone || !topology.IsLocal(position)) continue;
    context_->Bind(port.slots[position], SlotAddress(ref, attachment, position));
    const Device device = topology.devices[position];
    if (device.is_gpu() && std::ranges::count(callers_gpus_, device) == 0) {
      callers_gpus_.push_back(device);
    }
  }
}

HostCopies Binding::Fetching(const Port& port, const OutputBuffers& buffers) const {
  std::vector<std::byte*> addresses;
  addresses.reserve(port.slots.size());
  for (const int slot : port.slots) {
    addresses.push_back(slot == kNone ? nullptr : context_->AddressOf(slot));
  }
  return buffers.Fetching(port, engine_->mesh(), engine_->comp_nodes(), addresses);
}

absl::StatusOr<const Binding::AllocatedOutput*> Binding::Finished(std::string_view name) const {
  if (state_ != State::kIdle || !result_ || !result_->ok()) {
    return absl::FailedPreconditionError("there are no outputs until a run has succeeded");
  }
  if (const auto found = allocated_.find(name); found != allocated_.end()) return &found->second;
  std::vector<std::string_view> names;
  names.reserve(allocated_.size());
  for (const auto& [known, output] : allocated_) names.push_back(known);
  return UnknownName("allocated output", name, names);
}

absl::StatusOr<Tensor> Binding::Output(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(const AllocatedOutput* output, Finished(name));
  const auto turn = engine_->TakeTurn();
  ABSL_RETURN_IF_ERROR(Fetching(*output->port, output->buffers).Run());
  return output->buffers.whole();
}

absl::StatusOr<TensorMap> Binding::Outputs() const {
  TensorMap wholes;
  for (const auto& [name, output] : allocated_) {
    ABSL_ASSIGN_OR_RETURN(wholes[output.port->name], Output(name));
  }
  return wholes;
}

absl::StatusOr<std::vector<Tensor>> Binding::OwnPieces(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(const AllocatedOutput* output, Finished(name));
  const auto& [topology, gpus, group] = engine_->comp_nodes();
  std::vector<Tensor> pieces;
  for (int position = 0; position < topology.size(); ++position) {
    if (!topology.IsLocal(position)) continue;
    const Tensor& piece = pieces.emplace_back(output->buffers.pieces()[position]);
    if (!topology.OnGpu(position) || piece.size() == 0) continue;
    ABSL_RETURN_IF_ERROR(gpus->Download(topology.devices[position],
                                        context_->AddressOf(output->port->slots[position]),
                                        piece.data(), piece.layout().bytes()));
  }
  return pieces;
}

}  // namespace plait::internal
