// Reading an inference request.
#include <algorithm>
#include <initializer_list>
#include <utility>

#include <absl/status/status_macros.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>

#include "plait/tools/serve/document.h"
#include "plait/tools/serve/protocol.h"

namespace plait::serve {
namespace {

using Kind = Json::value_t;

struct Field {
  std::string_view key;
  Kind kind;
  bool required = false;
};

template <class Names>
absl::Status Unknown(std::string_view what, const std::string& name, const Names& known) {
  return BadRequest("unknown ", what, " ", Quote(name), "; the choices are ",
                    absl::StrJoin(known, ", "));
}

// Drops the fields that are null, which is how some clients leave one out.
absl::Status CheckFields(std::string_view what, Json& object, std::initializer_list<Field> fields,
                         bool allow_others = false) {
  if (!object.is_object()) return BadRequest(what, " must be an object, not ", Quote(object));
  std::vector<std::string_view> keys;
  for (const Field& field : fields) {
    keys.push_back(field.key);
    const auto value = object.find(field.key);
    if (value == object.end() || value->is_null()) {
      if (field.required) return BadRequest(what, " has no \"", field.key, "\"");
      object.erase(field.key);
    } else if (value->type() != field.kind) {
      const bool whole = field.kind == Kind::number_integer;
      return BadRequest("\"", field.key, "\" in ", what, " must be of type ",
                        whole ? "integer" : Json(field.kind).type_name(), ", not ", Quote(*value));
    }
  }
  for (const auto& item : object.items()) {
    if (allow_others || std::ranges::count(keys, item.key()) > 0) continue;
    return BadRequest(what, ": ", Unknown("key", item.key(), keys).message());
  }
  return absl::OkStatus();
}

Json& ParametersOf(Json& object) { return *object.emplace("parameters", Json::object()).first; }

absl::StatusOr<Shape> ReadShape(const Json& sizes) {
  Shape shape;
  for (const Json& size : sizes) {
    if (!size.is_number_integer()) {
      return BadRequest("\"shape\" must hold sizes, not ", Quote(size));
    }
    shape.push_back(size.get<int64_t>());
  }
  // Borrowing checks the shape, and allocates nothing.
  ABSL_RETURN_IF_ERROR(Tensor::Borrow(&shape, DType::kU8, shape).status());
  return shape;
}

absl::StatusOr<Tensor> FromElements(DType dtype, const Shape& shape, Elements elements) {
  if (elements.nesting.size() > 1 && elements.nesting != shape) {
    return BadRequest("\"data\" nests as ", ToString(elements.nesting), " but the shape is ",
                      ToString(shape));
  }
  if ((elements.has_bools && dtype != DType::kBool) ||
      (!elements.reals.empty() && !IsFloat(dtype))) {
    return BadRequest("\"data\" has values that are not ", Datatype(dtype));
  }
  // For a float type, an integer is rounded like any other number.
  if (IsFloat(dtype) && elements.reals.empty()) {
    elements.reals.assign(elements.integers.begin(), elements.integers.end());
  }
  ABSL_ASSIGN_OR_RETURN(const Tensor given, IsFloat(dtype)
                                                ? Tensor::Of(shape, std::move(elements.reals))
                                                : Tensor::Of(shape, std::move(elements.integers)));
  return given.To(dtype);
}

// Takes the tensor off the front of `bytes`.
absl::StatusOr<Tensor> FromBytes(DType dtype, const Shape& shape, int64_t size,
                                 std::string_view& bytes) {
  if (const int64_t needed = ElementCount(shape) * SizeOf(dtype); size != needed) {
    return BadRequest("binary_data_size is ", size, " but ", Datatype(dtype), ToString(shape),
                      " needs ", needed);
  }
  if (size > std::ssize(bytes)) {
    return BadRequest("binary_data_size is ", size, " but only ", bytes.size(), " bytes are left");
  }
  // A bool is read as a byte, so that converting it refuses any but 0 and 1.
  ABSL_ASSIGN_OR_RETURN(const Tensor tensor,
                        Tensor::Allocate(dtype == DType::kBool ? DType::kU8 : dtype, shape));
  bytes.remove_prefix(bytes.copy(tensor.data<char>(), size));
  return tensor.To(dtype);
}

absl::StatusOr<Tensor> ReadTensor(Json& input, DType dtype, std::vector<Elements>& data,
                                  std::string_view& bytes) {
  if (input["datatype"].get<std::string>() != Datatype(dtype)) {
    return BadRequest("its datatype is ", Datatype(dtype), ", not ", Quote(input["datatype"]));
  }
  ABSL_ASSIGN_OR_RETURN(const Shape shape, ReadShape(input["shape"]));
  Json& parameters = ParametersOf(input);
  ABSL_RETURN_IF_ERROR(
      CheckFields("\"parameters\"", parameters, {{"binary_data_size", Kind::number_integer}}));
  if (input.contains("data") != parameters.empty()) {
    return BadRequest("it needs either \"data\" or the parameter binary_data_size");
  }
  if (parameters.empty()) {
    return FromElements(dtype, shape, std::move(data[input["data"].get<size_t>()]));
  }
  return FromBytes(dtype, shape, parameters["binary_data_size"].get<int64_t>(), bytes);
}

absl::StatusOr<TensorRefs> ReadInputs(const std::vector<Declaration>& declared, Document& document,
                                      std::string_view bytes) {
  std::vector<std::string_view> names(declared.size());
  std::ranges::transform(declared, names.begin(), &Declaration::name);
  TensorRefs inputs;
  for (Json& input : document.tree["inputs"]) {
    ABSL_RETURN_IF_ERROR(CheckFields("an input", input,
                                     {{"name", Kind::string, true},
                                      {"datatype", Kind::string, true},
                                      {"shape", Kind::array, true},
                                      {"data", Kind::number_unsigned},
                                      {"parameters", Kind::object}}));
    const auto name = input["name"].get<std::string>();
    const auto declaration = std::ranges::find(declared, name, &Declaration::name);
    if (declaration == declared.end()) return Unknown("input", name, names);
    if (inputs.contains(name)) return BadRequest(name, " (input): it is fed twice");
    absl::StatusOr<Tensor> tensor = ReadTensor(input, declaration->dtype, document.data, bytes);
    if (!tensor.ok()) return BadRequest(name, " (input): ", tensor.status().message());
    inputs[name] = *std::move(tensor);
  }
  for (const std::string_view name : names) {
    if (!inputs.contains(name)) return BadRequest(name, " (input): it is not fed");
  }
  if (!bytes.empty()) return BadRequest("no input claims the last ", bytes.size(), " bytes");
  return inputs;
}

absl::StatusOr<std::vector<Inference::Output>> ReadOutputs(const std::vector<std::string>& names,
                                                           Json& request) {
  // Other parameters, such as a priority, do not change the answer.
  Json& parameters = ParametersOf(request);
  ABSL_RETURN_IF_ERROR(CheckFields("\"parameters\"", parameters,
                                   {{"binary_data_output", Kind::boolean}}, /*allow_others=*/true));
  const bool binary = parameters.value("binary_data_output", false);

  std::vector<Inference::Output> outputs;
  for (Json& output : request["outputs"]) {
    ABSL_RETURN_IF_ERROR(CheckFields("an output", output,
                                     {{"name", Kind::string, true}, {"parameters", Kind::object}}));
    Json& own = ParametersOf(output);
    ABSL_RETURN_IF_ERROR(CheckFields("\"parameters\"", own, {{"binary_data", Kind::boolean}}));
    const auto name = output["name"].get<std::string>();
    if (std::ranges::count(names, name) == 0) return Unknown("output", name, names);
    if (std::ranges::count(outputs, name, &Inference::Output::name) > 0) {
      return BadRequest(name, " (output): it is asked for twice");
    }
    outputs.push_back({name, own.value("binary_data", binary)});
  }
  if (outputs.empty()) {
    for (const std::string& name : names) outputs.push_back({name, binary});
  }
  return outputs;
}

}  // namespace

absl::StatusOr<Inference> ReadInference(const Session& session, std::string_view body,
                                        const std::optional<std::string>& json_length) {
  size_t length = body.size();
  if (json_length && (!absl::SimpleAtoi(*json_length, &length) || length > body.size())) {
    return BadRequest(kJsonLength, " is ", Quote(*json_length), " but the body has ", body.size(),
                      " bytes");
  }
  ABSL_ASSIGN_OR_RETURN(Document document, ParseDocument(body.substr(0, length)));
  Json& request = document.tree;
  // Some clients repeat the model's name here.
  ABSL_RETURN_IF_ERROR(CheckFields("the request", request,
                                   {{"inputs", Kind::array, true},
                                    {"outputs", Kind::array},
                                    {"id", Kind::string},
                                    {"parameters", Kind::object},
                                    {"model_name", Kind::string}}));
  Inference inference;
  if (request.contains("id")) inference.id = request["id"].get<std::string>();
  ABSL_ASSIGN_OR_RETURN(inference.inputs,
                        ReadInputs(session.inputs(), document, body.substr(length)));
  ABSL_ASSIGN_OR_RETURN(inference.outputs, ReadOutputs(session.outputs(), request));
  return inference;
}

}  // namespace plait::serve
