#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <onnx/onnx_pb.h>

#include <algorithm>
#include <utility>

#include "plait/ops/onnx/model.h"

namespace plait::internal::onnx {
namespace {

using ::onnx::AttributeProto;
using ::onnx::TensorProto;

class Stream final : public google::protobuf::io::CopyingInputStream {
 public:
  explicit Stream(const ByteSource& source) : source_(source) {}
  int Read(void* buffer, int size) override { return source_(buffer, size); }

 private:
  const ByteSource& source_;
};

// Narrow types are listed in the low bytes of wider numbers.
template <class Numbers>
void AppendBytes(std::string& bytes, const Numbers& numbers, size_t width) {
  for (const auto number : numbers) bytes.append(reinterpret_cast<const char*>(&number), width);
}

StoredValue Take(TensorProto& tensor) {
  StoredValue value{tensor.name(),
                    tensor.data_type(),
                    {tensor.dims().begin(), tensor.dims().end()},
                    std::make_shared<std::string>(std::move(*tensor.mutable_raw_data()))};
  const auto is = [&](auto... types) { return ((value.type == types) || ...); };
  const bool one_byte = is(TensorProto::BOOL, TensorProto::INT8, TensorProto::UINT8,
                           TensorProto::INT4, TensorProto::UINT4);
  AppendBytes(*value.bytes, tensor.float_data(), 4);
  AppendBytes(*value.bytes, tensor.double_data(), 8);
  AppendBytes(*value.bytes, tensor.int64_data(), 8);
  AppendBytes(*value.bytes, tensor.uint64_data(), is(TensorProto::UINT32) ? 4 : 8);
  AppendBytes(*value.bytes, tensor.int32_data(), is(TensorProto::INT32) ? 4 : one_byte ? 1 : 2);
  if (tensor.data_location() == TensorProto::EXTERNAL) {
    value.external["location"];
    for (const auto& entry : tensor.external_data()) value.external[entry.key()] = entry.value();
  }
  return value;
}

AttributeValue Take(AttributeProto& attribute) {
  switch (attribute.type()) {
    case AttributeProto::INT:
      return attribute.i();
    case AttributeProto::FLOAT:
      return double{attribute.f()};
    case AttributeProto::STRING:
      return attribute.s();
    case AttributeProto::TENSOR:
      return Take(*attribute.mutable_t());
    case AttributeProto::INTS:
      return std::vector<int64_t>(attribute.ints().begin(), attribute.ints().end());
    case AttributeProto::FLOATS:
      return std::vector<double>(attribute.floats().begin(), attribute.floats().end());
    default:
      return {};
  }
}

bool IsStandard(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

void Take(::onnx::GraphProto& proto, ModelGraph& graph);

ModelNode Take(::onnx::NodeProto& proto) {
  ModelNode node{
      IsStandard(proto.domain()) ? proto.op_type() : proto.domain() + "." + proto.op_type(),
      {proto.input().begin(), proto.input().end()},
      {proto.output().begin(), proto.output().end()}};
  for (AttributeProto& attribute : *proto.mutable_attribute()) {
    node.attributes[attribute.name()] = Take(attribute);
    if (attribute.type() == AttributeProto::GRAPH) {
      Take(*attribute.mutable_g(), node.subgraphs.emplace_back(attribute.name()));
    }
  }
  return node;
}

ModelInput Take(const ::onnx::ValueInfoProto& proto) {
  const auto& type = proto.type().tensor_type();
  ModelInput input{proto.name(), type.elem_type()};
  if (!type.has_shape()) return input;
  std::vector<ModelInput::Axis>& shape = input.shape.emplace();
  for (const auto& dim : type.shape().dim()) {
    ModelInput::Axis& axis = shape.emplace_back();
    if (dim.has_dim_value() && dim.dim_value() >= 0) axis = dim.dim_value();
    if (!dim.dim_param().empty() && dim.dim_param() != "?") axis = dim.dim_param();
  }
  return input;
}

void Take(::onnx::GraphProto& proto, ModelGraph& graph) {
  for (const auto& input : proto.input()) graph.inputs.push_back(Take(input));
  for (auto& tensor : *proto.mutable_initializer()) graph.initializers.push_back(Take(tensor));
  for (auto& node : *proto.mutable_node()) graph.nodes.push_back(Take(node));
  for (const auto& output : proto.output()) graph.outputs.push_back(output.name());
}

}  // namespace

[[gnu::visibility("default")]] bool PlaitParseOnnx2(const ByteSource& source, Model& model) {
  constexpr int kBlockBytes = 1 << 17;
  Stream stream(source);
  google::protobuf::io::CopyingInputStreamAdaptor blocks(&stream, kBlockBytes);
  ::onnx::ModelProto proto;
  if (!proto.ParseFromZeroCopyStream(&blocks) || !proto.has_graph()) return false;
  for (const auto& set : proto.opset_import()) {
    if (IsStandard(set.domain())) model.opset = set.version();
  }
  Take(*proto.mutable_graph(), model);
  return true;
}

}  // namespace plait::internal::onnx
