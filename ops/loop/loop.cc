#include "plait/ops/loop/loop.h"

#include <utility>

#include "plait/graph/ir/loop.h"
#include "plait/graph/ir/registry.h"

namespace plait {
namespace internal {

void RegisterLoop(Builtins& builtins) {
  builtins.operators.Add(Loop());
  builtins.operators.Add(Carried());
}

}  // namespace internal

std::vector<Var> loop(const std::vector<Var>& first, const std::vector<Var>& next,
                      LoopOptions options, SourceLocation where) {
  const auto op = std::make_shared<internal::Loop>();
  op->count = std::move(options.count);
  op->index = std::move(options.index);
  op->outputs = std::ssize(first);
  std::vector<Var> values = first;
  values.insert(values.end(), next.begin(), next.end());
  return AddNode(op, values, where);
}

Var carried(Graph& graph, Dim index, std::vector<Dim> shape, DType dtype, int64_t output,
            SourceLocation where) {
  const auto op = std::make_shared<internal::Carried>();
  op->index = std::move(index);
  op->output = output;
  op->shape = std::move(shape);
  op->dtype = dtype;
  return AddNode(op, {}, where, &graph.program())[0];
}

}  // namespace plait
