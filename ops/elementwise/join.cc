// Joins elementwise launches on a GPU into formulas.
#include <algorithm>
#include <optional>

#include <absl/strings/str_cat.h>

#include "plait/ops/elementwise/kernels.h"
#include "plait/runtime/passes/join_launches.h"

namespace plait::internal {
namespace {

std::optional<Formula> FormulaOf(const Instruction& launch) {
  if (launch.kind != Instruction::Kind::kLaunch) return std::nullopt;
  if (const auto* chain = launch.kernel.As<FormulaKernel>()) return chain->formula;
  Signature signature{.outputs = {launch.outputs[0].layout}};
  for (const Operand& input : launch.inputs) signature.inputs.push_back(input.layout);
  if (const auto* single = launch.kernel.As<ElementwiseKernel>()) {
    return Formula::Of(static_cast<uint8_t>(single->function), signature);
  }
  if (launch.kernel.As<ConvertKernel>() != nullptr) return Formula::Of(Formula::kCast, signature);
  if (launch.kernel.As<AddKernel>() != nullptr) return Formula::Sum(signature);
  return std::nullopt;
}

// Appends the steps of `part`, which read `inputs`, and returns its results as values of `whole`.
std::vector<Formula::Value> Append(Formula& whole, Formula part,
                                   const std::vector<Formula::Value>& inputs) {
  const int first_step = Count(whole.steps);
  const auto move = [&](Formula::Value& value) {
    value = value.source == Formula::Value::kInput
                ? inputs[value.index]
                : Formula::Value{Formula::Value::kStep, first_step + value.index};
  };
  for (const Formula::Operation& step : part.steps) {
    std::ranges::for_each(whole.steps.emplace_back(step).arguments, move);
  }
  std::ranges::for_each(part.results, move);
  return part.results;
}

bool Fits(const Formula& formula, const Instruction& launch) {
  int64_t bytes = 0;
  for (const Operand& input : launch.inputs) bytes += SizeOf(input.dtype());
  for (const Formula::Operation& step : formula.steps) bytes += SizeOf(step.dtype);
  return Count(launch.inputs) + Count(launch.outputs) <= Formula::kMaxOperands &&
         Count(formula.steps) <= Formula::kMaxSteps && bytes <= Formula::kMaxBytes;
}

}  // namespace

bool ElementwiseKernel::Join(const KernelPair& pair, Instruction& joined) {
  const auto& [producer, consumer, needed, on_gpu] = pair;
  if (!on_gpu) return false;
  const std::optional<Formula> first = FormulaOf(producer);
  const std::optional<Formula> second = FormulaOf(consumer);
  if (!first || !second) return false;

  const auto read = [&](const Operand& input) {
    const auto index = std::ranges::find(joined.inputs, input) - joined.inputs.begin();
    if (index == Count(joined.inputs)) joined.inputs.push_back(input);
    return Formula::Value{Formula::Value::kInput, static_cast<int>(index)};
  };
  Formula formula;
  std::vector<Formula::Value> inputs(producer.inputs.size());
  std::ranges::transform(producer.inputs, inputs.begin(), read);
  const std::vector<Formula::Value> made = Append(formula, *first, inputs);

  inputs.clear();
  for (const Operand& input : consumer.inputs) {
    const int output = pair.OutputUnder(input);
    if (output != kNone && !InSameOrder(producer.outputs[output], input)) return false;
    inputs.push_back(output == kNone ? read(input) : made[output]);
  }
  formula.results = Append(formula, *second, inputs);
  joined.outputs = consumer.outputs;
  for (int i = 0; i < Count(made); ++i) {
    if (!needed(producer.outputs[i])) continue;
    formula.results.push_back(made[i]);
    joined.outputs.push_back(producer.outputs[i]);
  }
  if (!Fits(formula, joined)) return false;
  joined.kernel = FormulaKernel{std::move(formula), pair.name()};
  return true;
}

std::vector<int> AddendsOf(const Instruction& launch) {
  const std::optional<Formula> formula = FormulaOf(launch);
  if (!formula || launch.outputs.size() != 1) return {};
  const DType dtype = launch.outputs[0].dtype();
  std::vector<int> addends;
  for (int i = 0; const auto& [function, type, arguments] : formula->steps) {
    const Formula::Value so_far{Formula::Value::kStep, i - 1};
    if (function != Formula::kAdd || type != dtype ||
        (i++ > 0 && std::ranges::count(arguments, so_far) != 1)) {
      return {};
    }
    for (const Formula::Value& term : arguments) {
      if (term == so_far) continue;
      if (term.source != Formula::Value::kInput || launch.inputs[term.index].dtype() != dtype) {
        return {};
      }
      addends.push_back(term.index);
    }
  }
  return addends;
}

}  // namespace plait::internal
