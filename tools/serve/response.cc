// Writing outputs and metadata.
#include <array>
#include <charconv>
#include <cmath>

#include <absl/status/status_macros.h>

#include "plait/tools/serve/document.h"
#include "plait/tools/serve/protocol.h"

namespace plait::serve {
namespace {

Json DescribeTensor(const std::string& name, DType dtype, const Shape& shape) {
  return {{"name", name}, {"datatype", Datatype(dtype)}, {"shape", shape}};
}

void AppendNumber(std::string& text, int64_t value) { absl::StrAppend(&text, value); }
void AppendNumber(std::string& text, uint8_t value) { text += value != 0 ? "true" : "false"; }

// JSON has no number that is not finite, so those are spelled as Protocol Buffers spells them.
void AppendNumber(std::string& text, float value) {
  if (std::isnan(value)) {
    text += R"("NaN")";
  } else if (std::isinf(value)) {
    text += value > 0 ? R"("Infinity")" : R"("-Infinity")";
  } else if (value == 0 && std::signbit(value)) {
    text += "-0.0";
  } else {
    std::array<char, 32> digits;
    text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
  }
}

template <class T>
absl::Status AppendData(std::string& text, const Tensor& tensor) {
  ABSL_ASSIGN_OR_RETURN(const Tensor values, tensor.To(DTypeOf<T>()));
  text += R"(,"data":[)";
  for (int64_t i = 0; i < values.size(); ++i) {
    if (i > 0) text += ',';
    AppendNumber(text, values.data<T>()[i]);
  }
  text += ']';
  return absl::OkStatus();
}

// Leaves the object open for more members.
void AppendOpen(std::string& text, const Json& object) {
  text += Dump(object);
  text.pop_back();
}

Json DescribeTensors(const std::vector<Declaration>& tensors, const DimSizes& fixed) {
  Json described = Json::array();
  for (const Declaration& tensor : tensors) {
    Shape shape;
    for (const Dim& dim : tensor.shape) shape.push_back(dim.Evaluate(fixed).value_or(-1));
    described.push_back(DescribeTensor(tensor.name, tensor.dtype, shape));
  }
  return described;
}

}  // namespace

std::string_view Datatype(DType dtype) {
  // In the order of the enum.
  constexpr std::array kNames = {"FP32", "FP16", "BF16", "INT64", "INT32", "UINT8", "BOOL"};
  return kNames.at(static_cast<size_t>(dtype));
}

absl::StatusOr<Response> WriteOutputs(const std::string& model, const Inference& inference,
                                      const TensorMap& outputs) {
  Json heading = {{"model_name", model}, {"model_version", "1"}};
  if (inference.id) heading["id"] = *inference.id;
  Response response;
  std::string& text = response.body;
  AppendOpen(text, heading);
  text += R"(,"outputs":[)";
  std::vector<std::string_view> binaries;
  for (const auto& [name, binary] : inference.outputs) {
    const Tensor& tensor = outputs.at(name);
    AppendOpen(text, DescribeTensor(name, tensor.dtype(), tensor.shape()));
    if (binary) {
      binaries.emplace_back(tensor.data<char>(), tensor.size() * SizeOf(tensor.dtype()));
      absl::StrAppend(&text, R"(,"parameters":{"binary_data_size":)", binaries.back().size(), "}");
    } else {
      const auto append = IsFloat(tensor.dtype())          ? AppendData<float>
                          : tensor.dtype() == DType::kBool ? AppendData<uint8_t>
                                                           : AppendData<int64_t>;
      ABSL_RETURN_IF_ERROR(append(text, tensor));
    }
    text += "},";
  }
  text.back() = ']';
  text += '}';
  if (binaries.empty()) return response;

  response.content_type = "application/octet-stream";
  response.json_length = text.size();
  for (const std::string_view bytes : binaries) text += bytes;
  return response;
}

std::string DescribeModel(const std::string& model, const Session& session, const DimSizes& fixed) {
  return Dump({{"name", model},
               {"versions", Json::array({"1"})},
               {"platform", "plait"},
               {"inputs", DescribeTensors(session.inputs(), fixed)},
               {"outputs", DescribeTensors(session.output_types(), fixed)}});
}

}  // namespace plait::serve
