// The operator table. table_test.cc puts every row through every check.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "plait/tests/ops/reference.h"

namespace plait::test {

struct Input {
  Shape shape;
  double low = -2;
  double high = 2;
  std::optional<DType> dtype;  // By default, each float type in turn.
};

using Vars = std::vector<Var>;

struct Row {
  std::string name;  // Starts with the operator's.
  std::vector<Input> inputs;
  std::function<Var(Graph&, const Vars&)> build;
  std::function<Array(const reference::Arrays&)> expect;
  // What finite differences are taken of, where that is not `expect`.
  std::function<Array(const reference::Arrays&)> differentiate;
};

std::vector<Row> OperatorTable();

}  // namespace plait::test
