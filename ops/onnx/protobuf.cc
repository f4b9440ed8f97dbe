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

class Sink final : public google::protobuf::io::CopyingOutputStream {
 public:
  explicit Sink(const ByteSink& sink) : sink_(sink) {}
  bool Write(const void* buffer, int size) override { return sink_(buffer, size); }

 private:
  const ByteSink& sink_;
};

constexpr int kBlockBytes = 1 << 17;

bool Parse(const ByteSource& source, ::onnx::ModelProto& proto) {
  Stream stream(source);
  google::protobuf::io::CopyingInputStreamAdaptor blocks(&stream, kBlockBytes);
  return proto.ParseFromZeroCopyStream(&blocks) && proto.has_graph();
}

std::string MetadataOf(const auto& proto, std::string_view key) {
  for (const auto& entry : proto.metadata_props()) {
    if (entry.key() == key) return entry.value();
  }
  return "";
}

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
  node.scopes = MetadataOf(proto, "pkg.torch.onnx.name_scopes");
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
  graph.signature = MetadataOf(proto, "pkg.torch.export.ExportedProgram.graph_signature");
  for (const auto& value : proto.value_info()) {
    std::string sources = MetadataOf(value, "pkg.onnxscript.optimizer.folded_from");
    if (!sources.empty()) graph.folded_from[value.name()] = std::move(sources);
  }
}

// A constant goes by the name of its node's output.
void TakeTensors(::onnx::GraphProto& graph, std::vector<TensorProto*>& protos,
                 std::vector<StoredValue>& values) {
  const auto take = [&](TensorProto& tensor, const std::string& name) {
    if (tensor.data_type() == TensorProto::STRING) return;
    protos.push_back(&tensor);
    values.emplace_back(Take(tensor)).name = name;
  };
  for (TensorProto& tensor : *graph.mutable_initializer()) take(tensor, tensor.name());
  for (::onnx::NodeProto& node : *graph.mutable_node()) {
    const bool is_constant = node.op_type() == "Constant" && node.output_size() > 0;
    for (AttributeProto& attribute : *node.mutable_attribute()) {
      if (attribute.has_t()) take(*attribute.mutable_t(), is_constant ? node.output(0) : "");
      if (attribute.has_g()) TakeTensors(*attribute.mutable_g(), protos, values);
    }
  }
}

void Put(StoredValue& value, TensorProto& tensor) {
  TensorProto plain;
  *plain.mutable_dims() = tensor.dims();
  *plain.mutable_metadata_props() = tensor.metadata_props();
  plain.set_data_type(tensor.data_type());
  if (tensor.has_name()) plain.set_name(tensor.name());
  if (value.external.empty()) {
    plain.set_raw_data(std::move(*value.bytes));
  } else {
    plain.set_data_location(TensorProto::EXTERNAL);
  }
  for (const auto& [key, text] : value.external) {
    auto& entry = *plain.add_external_data();
    entry.set_key(key);
    entry.set_value(text);
  }
  tensor.Swap(&plain);
}

}  // namespace

[[gnu::visibility("default")]] bool PlaitParseOnnx3(const ByteSource& source, Model& model) {
  ::onnx::ModelProto proto;
  if (!Parse(source, proto)) return false;
  for (const auto& set : proto.opset_import()) {
    if (IsStandard(set.domain())) model.opset = set.version();
  }
  Take(*proto.mutable_graph(), model);
  return true;
}

[[gnu::visibility("default")]] bool PlaitEditOnnx1(
    const ByteSource& source, const std::function<bool(std::vector<StoredValue>&)>& edit,
    const ByteSink& sink) {
  ::onnx::ModelProto proto;
  if (!Parse(source, proto)) return false;
  std::vector<TensorProto*> protos;
  std::vector<StoredValue> values;
  TakeTensors(*proto.mutable_graph(), protos, values);
  if (!edit(values)) return false;
  for (size_t i = 0; i < protos.size(); ++i) Put(values[i], *protos[i]);
  Sink stream(sink);
  google::protobuf::io::CopyingOutputStreamAdaptor blocks(&stream, kBlockBytes);
  return proto.SerializeToZeroCopyStream(&blocks) && blocks.Flush();
}

}  // namespace plait::internal::onnx
