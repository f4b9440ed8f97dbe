#include "plait/ops/onnx/subgraphs.h"

#include <unordered_set>
#include <utility>

namespace plait::internal::onnx {
namespace {

class Hoister {
 public:
  explicit Hoister(Model& model) : model_(model) {
    for (const ModelInput& input : model.inputs) taken_.insert(input.name);
    for (const StoredValue& stored : model.initializers) taken_.insert(stored.name);
    for (const ModelNode& node : model.nodes) {
      taken_.insert(node.outputs.begin(), node.outputs.end());
    }
  }

  void Run() && {
    for (ModelNode& node : model_.nodes) {
      for (ModelGraph& subgraph : node.subgraphs) Visit(subgraph, {});
    }
    model_.nodes.insert(model_.nodes.begin(), constants_.begin(), constants_.end());
  }

 private:
  void Visit(ModelGraph& graph, std::map<std::string, std::string> renamed) {
    const auto define = [&](std::string& name) {
      const std::string given = name;
      while (!name.empty() && !taken_.insert(name).second) {
        name = given + "." + std::to_string(++serial_);
      }
      if (name != given) renamed[given] = name;
    };
    const auto refer = [&](std::string& name) {
      if (const auto found = renamed.find(name); found != renamed.end()) name = found->second;
    };
    for (StoredValue& stored : std::exchange(graph.initializers, {})) {
      define(stored.name);
      model_.initializers.push_back(std::move(stored));
    }
    for (ModelInput& input : graph.inputs) define(input.name);
    for (ModelNode& node : std::exchange(graph.nodes, {})) {
      for (std::string& input : node.inputs) refer(input);
      for (ModelGraph& subgraph : node.subgraphs) Visit(subgraph, renamed);
      for (std::string& output : node.outputs) define(output);
      (node.op == "Constant" ? constants_ : graph.nodes).push_back(std::move(node));
    }
    for (std::string& output : graph.outputs) refer(output);
  }

  Model& model_;
  std::unordered_set<std::string> taken_;
  std::vector<ModelNode> constants_;
  int serial_ = 0;
};

}  // namespace

void HoistConstants(Model& model) { Hoister(model).Run(); }

}  // namespace plait::internal::onnx
