#include "plait/tools/serve/request.h"

#include <algorithm>
#include <utility>

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>

#include "plait/tools/serve/document.h"
#include "plait/tools/serve/elements.h"
#include "plait/tools/serve/exchange.h"

namespace plait::serve {
namespace {

using Kind = Json::value_t;
using Port = Signature::Port;

const Port& FindPort(const char* what, const std::vector<Port>& ports, const Json& object) {
  const auto name = object["name"].get<std::string>();
  const auto found = std::ranges::find(ports, name, &Port::name);
  if (found != ports.end()) return *found;
  const auto append = [](std::string* text, const Port& port) { *text += port.name; };
  throw BadRequest("unknown ", what, " ", Quote(name), "; the choices are ",
                   absl::StrJoin(ports, ", ", append));
}

// Parameters such as a content type or a priority do not change the answer, and are ignored.
Json& ParametersOf(Json& object, Field known) {
  Json& parameters = *object.emplace("parameters", Json::object()).first;
  CheckFields("\"parameters\"", parameters, {known}, /*allow_others=*/true);
  for (const char* key : {"shared_memory_region", "classification"}) {
    if (!parameters.contains(key)) continue;
    throw BadRequest("unknown key \"", key, "\": this server lacks that extension");
  }
  return parameters;
}

// Calls `read`, and names the input in what it refuses.
template <class Read>
auto AtInput(const std::string& name, const Read& read) {
  try {
    return read();
  } catch (const Refusal& refusal) {
    throw Refusal(refusal.code(), name, " (input): ", refusal.what());
  }
}

Shape ReadShape(std::string_view list) {
  constexpr size_t kLongest = 1024;
  const Json sizes = Json::parse(list.substr(0, kLongest), nullptr, /*allow_exceptions=*/false);
  if (!sizes.is_array() || !std::ranges::all_of(sizes, IsInt64)) {
    throw BadRequest("\"shape\" must hold sizes, not ", list.substr(0, 60));
  }
  Shape shape = sizes.get<Shape>();
  // Borrowing checks the shape, and allocates nothing.
  ValueOrRefuse(Tensor::Borrow(&shape, DType::kU8, shape));
  return shape;
}

// Takes a binary tensor off the front of `bytes`.
Inference::Input ReadInput(const Port& port, Json& input, const Document& document,
                           std::string_view& bytes) {
  if (input["datatype"].get<std::string>() != Datatype(port.dtype)) {
    throw BadRequest("its datatype is ", Datatype(port.dtype), ", not ", Quote(input["datatype"]));
  }
  const Shape shape = ReadShape(document.ListAt(input["shape"]));
  const Json& parameters = ParametersOf(input, {"binary_data_size", Kind::number_integer});
  if (input.contains("data") == parameters.contains("binary_data_size")) {
    throw BadRequest("it needs either \"data\" or the parameter binary_data_size");
  }
  if (input.contains("data")) {
    const std::string_view list = document.ListAt(input["data"]);
    if (const int64_t count = CountElements(list); count != ElementCount(shape)) {
      throw BadRequest("shape ", ToString(shape), " needs ", ElementCount(shape), " values, not ",
                       count);
    }
    return {port.name, port.dtype, shape, list, false};
  }
  const auto size = parameters["binary_data_size"].get<int64_t>();
  if (const int64_t needed = ElementCount(shape) * SizeOf(port.dtype); size != needed) {
    throw BadRequest("binary_data_size is ", size, " but ", Datatype(port.dtype), ToString(shape),
                     " needs ", needed);
  }
  if (size > std::ssize(bytes)) {
    throw BadRequest("binary_data_size is ", size, " but only ", bytes.size(), " bytes are left");
  }
  const std::string_view data = bytes.substr(0, size);
  bytes.remove_prefix(size);
  return {port.name, port.dtype, shape, data, true};
}

std::vector<Inference::Input> ReadInputs(const Signature& model, Document& document,
                                         std::string_view bytes) {
  std::vector<Inference::Input> inputs;
  const auto is_fed = [&](const Port& port) {
    return std::ranges::count(inputs, port.name, &Inference::Input::name) > 0;
  };
  for (Json& input : document.tree["inputs"]) {
    if (input.contains("data") && input["data"].is_primitive() && !input["data"].is_null()) {
      throw BadRequest("\"data\" must be a list, not ", Quote(input["data"]));
    }
    CheckFields("an input", input,
                {{"name", Kind::string, true},
                 {"datatype", Kind::string, true},
                 {"shape", Kind::array, true},
                 {"data", Kind::array},
                 {"parameters", Kind::object}});
    const auto name = input["name"].get<std::string>();
    if (model.folded.contains(name)) {
      throw BadRequest(name, " cannot be fed: its default decides a shape, or nothing reads it");
    }
    const bool optional = std::ranges::count(model.optional, name, &Port::name) > 0;
    const Port& port = FindPort("input", optional ? model.optional : model.inputs, input);
    if (is_fed(port)) throw BadRequest(port.name, " (input): it is fed twice");
    inputs.push_back(AtInput(port.name, [&] { return ReadInput(port, input, document, bytes); }));
  }
  for (const Port& port : model.inputs) {
    if (!is_fed(port)) throw BadRequest(port.name, " (input): it is not fed");
  }
  if (!bytes.empty()) throw BadRequest("no input claims the last ", bytes.size(), " bytes");
  return inputs;
}

std::vector<Inference::Output> AllOutputs(const std::vector<Port>& ports, bool binary) {
  std::vector<Inference::Output> outputs;
  outputs.reserve(ports.size());
  for (const Port& port : ports) outputs.push_back({port.name, binary});
  return outputs;
}

std::vector<Inference::Output> ReadOutputs(const std::vector<Port>& ports, Json& request) {
  const bool binary = ParametersOf(request, {"binary_data_output", Kind::boolean})
                          .value("binary_data_output", false);
  std::vector<Inference::Output> outputs;
  for (Json& output : request["outputs"]) {
    CheckFields("an output", output, {{"name", Kind::string, true}, {"parameters", Kind::object}});
    const Json& own = ParametersOf(output, {"binary_data", Kind::boolean});
    const std::string& name = FindPort("output", ports, output).name;
    if (std::ranges::count(outputs, name, &Inference::Output::name) > 0) {
      throw BadRequest(name, " (output): it is asked for twice");
    }
    outputs.push_back({name, own.value("binary_data", binary)});
  }
  return outputs.empty() ? AllOutputs(ports, binary) : outputs;
}

// A raw request is the bytes of the only input, whose number gives the size of one axis.
Inference::Input ReadRaw(const Port& port, std::string_view bytes) {
  Shape shape = port.shape;
  // Triton takes a raw request for a batch of one.
  if (std::ranges::count(shape, -1) == 2 && shape[0] == -1) shape[0] = 1;
  if (std::ranges::count(shape, -1) > 1) {
    throw BadRequest("a raw request cannot give the sizes of ", ToString(port.shape));
  }
  if (const auto free = std::ranges::find(shape, -1); free != shape.end()) {
    *free = 1;
    *free = std::ssize(bytes) / std::max<int64_t>(ElementCount(shape) * SizeOf(port.dtype), 1);
  }
  if (ElementCount(shape) * SizeOf(port.dtype) != std::ssize(bytes)) {
    throw BadRequest(bytes.size(), " bytes do not make ", Datatype(port.dtype),
                     ToString(port.shape));
  }
  return {port.name, port.dtype, shape, bytes, true};
}

Tensor FromBytes(const Inference::Input& input) {
  const auto is_bit = [](char byte) { return byte == 0 || byte == 1; };
  if (input.dtype == DType::kBool) {
    if (const auto other = std::ranges::find_if_not(input.data, is_bit);
        other != input.data.end()) {
      throw BadRequest("the value ", static_cast<uint8_t>(*other), " does not fit in bool");
    }
  }
  Tensor tensor = ValueOrRefuse(Tensor::Allocate(input.dtype, input.shape));
  std::ranges::copy(input.data, tensor.data<char>());
  return tensor;
}

}  // namespace

Signature Signature::Of(const Graph& graph, const DimSizes& fixed) {
  const auto sizes = [&](const std::vector<Dim>& dims) {
    Shape shape;
    for (const Dim& dim : dims) shape.push_back(dim.Evaluate(fixed).value_or(-1));
    return shape;
  };
  Signature signature;
  for (const Declaration& input : graph.inputs()) {
    signature.inputs.push_back({input.name, input.dtype, sizes(input.shape)});
  }
  signature.folded = {graph.optional_inputs().begin(), graph.optional_inputs().end()};
  for (const Declaration& param : graph.params()) {
    if (signature.folded.erase(param.name) == 0) continue;
    signature.optional.push_back({param.name, param.dtype, sizes(param.shape)});
  }
  const std::vector<std::string> names = graph.outputs();
  for (size_t i = 0; const Var& var : graph.output_vars()) {
    signature.outputs.push_back({names[i++], var.dtype(), sizes(var.shape())});
  }
  return signature;
}

Inference Inference::Read(const Signature& model, std::string_view body,
                          const std::optional<std::string>& json_length) {
  size_t length = body.size();
  if (json_length && (!absl::SimpleAtoi(*json_length, &length) || length > body.size())) {
    throw BadRequest(kJsonLength, " is ", Quote(*json_length), " but the body has ", body.size(),
                     " bytes");
  }
  Inference inference;
  if (json_length && length == 0) {
    if (model.inputs.size() != 1) {
      throw BadRequest("a raw request needs a model with one input, not ", model.inputs.size());
    }
    const Port& port = model.inputs[0];
    inference.inputs = {AtInput(port.name, [&] { return ReadRaw(port, body); })};
    inference.outputs = AllOutputs(model.outputs, /*binary=*/true);
    return inference;
  }
  Document document = ParseDocument(body.substr(0, length));
  Json& request = document.tree;
  // Some clients repeat the model's name and version here.
  CheckFields("the request", request,
              {{"inputs", Kind::array, true},
               {"outputs", Kind::array},
               {"id", Kind::string},
               {"parameters", Kind::object},
               {"model_name", Kind::string},
               {"model_version", Kind::string}});
  if (request.contains("id")) inference.id = request["id"].get<std::string>();
  inference.inputs = ReadInputs(model, document, body.substr(length));
  for (const Input& input : inference.inputs) {
    if (std::ranges::count(model.inputs, input.name, &Port::name) > 0) continue;
    inference.optional.insert(input.name);
  }
  inference.outputs = ReadOutputs(model.outputs, request);
  return inference;
}

int64_t Inference::bytes() const {
  int64_t bytes = id ? std::ssize(*id) : 0;
  for (const Input& input : inputs) bytes += ElementCount(input.shape) * SizeOf(input.dtype);
  return bytes;
}

TensorMap Inference::ReadTensors() const {
  TensorMap tensors;
  for (const Input& input : inputs) {
    tensors[input.name] = AtInput(input.name, [&] {
      return input.binary ? FromBytes(input) : ReadElements(input.data, input.dtype, input.shape);
    });
  }
  return tensors;
}

}  // namespace plait::serve
