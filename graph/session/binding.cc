// Binds a run: finds its plan, and gives each of the plan's slots its memory.
#include "plait/graph/session/binding.h"

#include <algorithm>
#include <ranges>
#include <set>

#include "plait/graph/io/own_pieces.h"
#include "plait/graph/ir/dims.h"
#include "plait/graph/session/fingerprint.h"
#include "plait/runtime/base/status.h"

namespace plait::internal {

absl::Status Convert(const Program& program, TensorRefs& inputs) {
  for (const Declaration& input : program.inputs.declared) {
    const auto given = inputs.find(input.name);
    if (given == inputs.end()) continue;
    const Tensor& fed = given->second.tensors()[0];
    if (fed.dtype() == input.dtype && fed.dense()) continue;
    absl::StatusOr<Tensor> tensor = AsDeclared(fed, input.dtype);
    if (tensor.ok()) tensor = tensor->To(input.dtype);
    ABSL_ASSIGN_OR_RETURN(given->second, Annotate(input.name + " (input)", std::move(tensor)));
  }
  return absl::OkStatus();
}

absl::StatusOr<PlanKey> PlanKeyFor(const Engine& engine, const TensorRefs& inputs,
                                   const TensorRefs* outputs, DimSizes dims,
                                   const std::map<std::string, Distribution>& measured) {
  const Program& program = engine.program();
  const Topology& topology = engine.target().topology;
  PlanKey key;
  std::map<std::string, Shape> shapes;
  const TensorRef unfed;
  for (const std::string& name : program.optional_inputs) {
    if (!inputs.contains(name)) continue;
    return BadInput(name, " (input): it is fed, but the session was compiled with its default; ",
                    "call Graph::RequireInputs first");
  }
  for (const Declaration& input : program.inputs.declared) {
    const auto given = inputs.find(input.name);
    const TensorRef& ref = given == inputs.end() ? unfed : given->second;
    absl::StatusOr<IoLayout> found = IoLayout::Of(ref, topology, /*written=*/false);
    if (!found.ok()) return Annotate(input.name + " (input)", found.status());
    IoLayout& layout = *found;
    if (measured.contains(input.name)) layout.sharding = measured.at(input.name);
    shapes[input.name] = layout.sharding ? layout.sharding->shape() : ref.shape();
    if (layout != IoLayout()) key.layouts.inputs[input.name] = std::move(layout);
  }
  ABSL_ASSIGN_OR_RETURN(dims, engine.WithFixedDims(std::move(dims)));
  ABSL_ASSIGN_OR_RETURN(key.sizes, InferDims(program, shapes, std::move(dims)));
  if (outputs == nullptr) return key;

  std::vector<std::string_view> names(program.outputs.size());
  std::ranges::transform(program.outputs, names.begin(), &Program::Output::name);
  if (outputs->empty()) return BadInput("no output is asked for");
  const std::set<std::string_view> known(names.begin(), names.end());
  auto& wanted = key.layouts.outputs.emplace();
  for (const auto& [name, ref] : *outputs) {
    if (!known.contains(name)) return UnknownName("output", name, names);
    ABSL_ASSIGN_OR_RETURN(
        wanted[name], Annotate(name + " (output)", IoLayout::Of(ref, topology, /*written=*/true)));
  }
  return key;
}

absl::StatusOr<DimSizes> WithDimsOf(const StateMemory* states, const Engine& engine,
                                    DimSizes dims) {
  if (states == nullptr) return dims;
  if (states->engine.get() != &engine) return BadInput("the state belongs to another session");
  for (const auto& [name, size] : states->sizes) {
    const int64_t asked = dims.try_emplace(name, size).first->second;
    if (asked != size) {
      return BadInput("dim \"", name, "\" is ", size, " in the state, not ", asked);
    }
  }
  return dims;
}

Binding::~Binding() {
  MakeIdle({}).IgnoreError();
  // The GPU work that remains of an interrupted run matters only if it uses the caller's memory or
  // state.
  if ((!slots_.callers_gpus.empty() || states_ != nullptr) && result_) Wait({}).IgnoreError();
  slots_ = {};
  engine_->contexts().Return(std::move(context_));
}

absl::Status Binding::Bind(TensorRefs inputs, const TensorRefs* outputs, const DimSizes& dims,
                           Updates updates) {
  const Program& program = engine_->program();
  updates_ = program.updates.empty() ? Updates::kLeftOut : updates;
  const auto lock = engine_->coordinator().Lock();
  ABSL_ASSIGN_OR_RETURN(
      const auto measured,
      MeasureOwnPieces(program.inputs.declared, inputs, engine_->mesh(), engine_->coordinator()));
  return CompareRuns(CatchExceptions([&]() -> absl::Status {
    inputs_ = std::move(inputs);
    if (outputs == nullptr) ABSL_RETURN_IF_ERROR(Convert(program, inputs_));
    if (outputs != nullptr) outputs_ = *outputs;
    ABSL_ASSIGN_OR_RETURN(const DimSizes sizes, WithDimsOf(states_.get(), *engine_, dims));
    ABSL_ASSIGN_OR_RETURN(key_, PlanKeyFor(*engine_, inputs_, outputs, sizes, measured));
    key_.updates = updates_ != Updates::kLeftOut;
    ABSL_ASSIGN_OR_RETURN(compiled_, engine_->CompileFor(key_));
    if (states_ == nullptr && !program.states.vars.empty()) {
      ABSL_ASSIGN_OR_RETURN(states_, StateMemory::Allocate(engine_, key_.sizes));
    }
    absl::Status status = BindAll();
    if (!absl::IsResourceExhausted(status)) return status;

    engine_->Log(LogLevel::kWarning,
                 absl::StrCat(status.message(), "; freeing the memory kept for other runs"));
    slots_ = {};
    context_->ReleaseMemory();
    engine_->contexts().ReleaseIdleMemory();
    return BindAll();
  }));
}

absl::Status Binding::CompareRuns(const absl::Status& status) {
  Coordinator& coordinator = engine_->coordinator();
  ABSL_RETURN_IF_ERROR(coordinator.Compare(kBindingInputs, status, [&] {
    return FingerprintOf(engine_->id(), key_, *compiled_, slots_.fetched_names);
  }));
  fingerprint_ = coordinator.last_compared();
  return absl::OkStatus();
}

absl::Status Binding::BindAll() {
  context_->Recycle();
  ABSL_ASSIGN_OR_RETURN(slots_.frame, context_->Load(*compiled_->executable));
  const Ports& ports = compiled_->ports;
  slots_.held.reserve(ports.inputs.size());
  for (const Port& port : ports.inputs) {
    const bool declared = &port - ports.inputs.data() < Count(engine_->program().inputs.vars);
    const absl::Status bound = declared ? BindInput(port) : BindScaling(port);
    if (!bound.ok()) return Annotate(port.name + " (input)", bound);
  }
  for (const auto& [slot, address] : compiled_->weights) slots_.frame.slots[slot] = address;
  for (int i = 0; i < Count(ports.states); ++i) BindPieces(ports.states[i], states_->pieces[i]);
  for (const Port& port : ports.outputs) {
    const absl::Status bound = BindOutput(port);
    if (!bound.ok()) return Annotate(port.name + " (output)", bound);
  }
  if (key_.layouts.outputs) return absl::OkStatus();
  for (const HostTensor& input : slots_.held) ABSL_RETURN_IF_ERROR(input.Copy(*context_));
  return absl::OkStatus();
}

absl::Status Binding::BindScaling(const Port& port) {
  ABSL_ASSIGN_OR_RETURN(Tensor zeros, Tensor::Of<float>({2}, {0, 0}));
  ABSL_ASSIGN_OR_RETURN(
      slots_.scaling, BindOnHost(port, *port.host, std::move(zeros)));  // NOLINT(*-optional-access)
  return absl::OkStatus();
}

absl::Status Binding::BindInput(const Port& port) {
  const TensorRef& ref = inputs_.at(port.name);
  if (!port.host) {
    BindOnDevices(port, ref, key_.layouts.inputs.at(port.name));
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(HostTensor input, BindOnHost(port, *port.host, ref.tensors()[0]));
  const bool at_every_run = key_.layouts.outputs && input.needs_copies();
  (at_every_run ? slots_.feeds : slots_.held).push_back(std::move(input));
  return absl::OkStatus();
}

absl::Status Binding::BindOutput(const Port& port) {
  const TensorRef allocated;
  const auto given = outputs_.find(port.name);
  const TensorRef& ref = given == outputs_.end() ? allocated : given->second;
  if (!port.host) {
    BindOnDevices(port, ref, key_.layouts.outputs->at(port.name));  // NOLINT(*-optional-access)
    return absl::OkStatus();
  }
  const bool callers = !ref.tensors().empty();
  ABSL_ASSIGN_OR_RETURN(
      Tensor whole,
      callers ? ref.tensors()[0] : Tensor::Allocate(port.dtype, port.distribution.shape()));
  ABSL_ASSIGN_OR_RETURN(HostTensor output, BindOnHost(port, *port.host, std::move(whole)));
  if (!callers) {
    slots_.allocated.try_emplace(port.name, &port, std::move(output));
  } else if (output.needs_copies()) {
    slots_.fetches.push_back(std::move(output));
    slots_.fetched_names.push_back(port.name);
  }
  return absl::OkStatus();
}

absl::StatusOr<HostTensor> Binding::BindOnHost(const Port& port, const HostCopies& copies,
                                               Tensor whole) {
  if (whole.dtype() != port.dtype || whole.shape() != port.distribution.shape()) {
    return BadInput("it is ", port.dtype, ToString(port.distribution.shape()),
                    ", but its memory is ", whole.dtype(), ToString(whole.shape()));
  }
  const auto lend = [&](int position, int64_t bytes) {
    return context_->Lend(engine_->target().topology.devices[position], bytes);
  };
  ABSL_ASSIGN_OR_RETURN(HostTensor bound,
                        HostTensor::Bind(copies, std::move(whole), *context_, lend));
  BindPieces(port, bound.pieces());
  return bound;
}

void Binding::BindOnDevices(const Port& port, const TensorRef& ref, const IoLayout& layout) {
  const Topology& topology = engine_->target().topology;
  for (int position = 0; position < Count(port.slots); ++position) {
    if (port.slots[position] == kNone || !topology.IsLocal(position)) continue;
    slots_.frame.slots[port.slots[position]] = layout.SlotAddress(ref, position);
    const Device device = topology.devices[position];
    if (device.is_gpu() && std::ranges::count(slots_.callers_gpus, device) == 0) {
      slots_.callers_gpus.push_back(device);
    }
  }
}

void Binding::BindPieces(const Port& port, const DevicePieces& pieces) {
  for (int position = 0; position < Count(pieces); ++position) {
    const int slot = port.slots[position];
    if (slot != kNone) slots_.frame.slots[slot] = pieces[position].get();
  }
}

absl::Status Binding::CheckFinished(std::string_view output) const {
  if (state_ != State::kIdle || !result_ || !result_->ok()) {
    return absl::FailedPreconditionError("there are no outputs until a run has succeeded");
  }
  if (slots_.allocated.contains(output)) return absl::OkStatus();
  const auto names = std::views::keys(slots_.allocated);
  return UnknownName("allocated output", output, std::vector(names.begin(), names.end()));
}

absl::StatusOr<Tensor> Binding::Output(std::string_view name) {
  ABSL_RETURN_IF_ERROR(CheckFinished(name));
  const HostTensor& output = slots_.allocated.at(name).second;
  const auto lock = engine_->coordinator().Lock();
  ABSL_RETURN_IF_ERROR(engine_->coordinator().Compare("fetching a tensor", absl::OkStatus(), [&] {
    return Fingerprint{
        {"what they fetch", absl::StrCat(name, " of run ", absl::Hex(fingerprint_))}};
  }));
  ABSL_RETURN_IF_ERROR(output.Copy(*context_));
  return output.whole();
}

absl::StatusOr<TensorMap> Binding::Outputs() {
  TensorMap wholes;
  for (const auto& [name, output] : slots_.allocated) {
    ABSL_ASSIGN_OR_RETURN(wholes[std::string(name)], Output(name));
  }
  return wholes;
}

absl::StatusOr<std::vector<Tensor>> Binding::OwnPieces(std::string_view name) const {
  ABSL_RETURN_IF_ERROR(CheckFinished(name));
  const auto& [port, output] = slots_.allocated.at(name);
  const Distribution& distribution = port->distribution;
  const auto& [topology, gpus] = engine_->comp_nodes();
  std::vector<Tensor> pieces;
  for (int position = 0; position < topology.size(); ++position) {
    if (!topology.IsLocal(position)) continue;
    Tensor& piece = pieces.emplace_back();
    if (!distribution.Includes(position)) continue;
    ABSL_ASSIGN_OR_RETURN(piece,
                          Tensor::Allocate(distribution.StorageOf(port->dtype),
                                           distribution.BoxAt(engine_->mesh(), position).shape));
    const std::byte* from = output.pieces()[position].get();
    const int64_t bytes = piece.layout().bytes();
    if (topology.OnGpu(position)) {
      ABSL_RETURN_IF_ERROR(gpus->Download(topology.devices[position], from, piece.data(), bytes));
    } else {
      std::copy_n(from, bytes, piece.data());
    }
  }
  return pieces;
}

}  // namespace plait::internal
