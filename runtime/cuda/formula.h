// Describes elementwise work as plain data, so that a GPU can do a whole chain of it in one launch.
#pragma once

#include <vector>

#include "plait/runtime/kernel/signature.h"

namespace plait::internal {

// All operands have one number of elements, and elements with the same row-major index belong
// together. So their shapes and strides may differ.
struct Formula {
  // The runtime knows these two functions. The other numbers are those of ops/elementwise.
  static constexpr uint8_t kAdd = 0;
  static constexpr uint8_t kCast = 255;

  // A kernel's arguments have room for this many operands and steps.
  static constexpr int kMaxOperands = 12;
  static constexpr int kMaxSteps = 32;
  // Shared memory has room for this many bytes of each element, over all inputs and steps.
  static constexpr int64_t kMaxBytes = 176;

  struct Value {
    bool operator==(const Value&) const = default;

    enum Source : uint8_t { kInput, kStep } source;
    int index;
  };

  // An operation computes in f32 if its last argument is a float, and otherwise in i64. Its result
  // is stored as `dtype`, so a chain gives the same bits as its steps do one at a time.
  struct Operation {
    uint8_t function;
    DType dtype;
    std::vector<Value> arguments;
  };

  // Returns the formula that applies one function to all the inputs.
  static Formula Of(uint8_t function, const Signature& signature) {
    Operation step{function, signature.outputs[0].dtype};
    for (int i = 0; i < Count(signature.inputs); ++i) step.arguments.push_back({Value::kInput, i});
    return {{step}, {{Value::kStep, 0}}};
  }

  // Returns the formula of an AddKernel.
  static Formula Sum(const Signature& signature) {
    const DType dtype = signature.outputs[0].dtype;
    Formula sum{.results = {{Value::kInput, 0}}};
    for (int i = 1; i < Count(signature.inputs); ++i) {
      const DType wide = IsFloat(dtype) ? DType::kF32 : DType::kI64;
      sum.steps.push_back({kAdd, wide, {sum.results[0], {Value::kInput, i}}});
      sum.results[0] = {Value::kStep, i - 1};
    }
    sum.steps.back().dtype = dtype;
    return sum;
  }

  std::vector<Operation> steps;
  std::vector<Value> results;  // There is one for each output, of its type.
};

}  // namespace plait::internal
