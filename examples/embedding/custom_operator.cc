// Defines an operator outside Plait, with a sharding rule and a gradient, and uses it in a graph
// file. The arguments are the devices to run on; the default is the CPU.
#include <iostream>

#include "plait/custom.h"

namespace custom = plait::custom;

// This is defined in running_sum.cu, because nvcc must not see Abseil.
custom::cuda::KernelFn RunningSumOnGpu(const custom::Signature& signature, bool reverse);

namespace {

// This kernel reads dense f32 rows, and writes their running sums.
struct RunningSumKernel {
  static std::string_view name() { return "running_sum"; }

  custom::KernelFn ForCpu(const custom::Signature& signature) const {
    const int64_t length = signature.inputs[0].shape.back();
    return [*this, length,
            rows = signature.inputs[0].size() / length](const custom::KernelContext& context) {
      context.ParallelFor(rows, custom::GrainFor(length),
                          [&](int64_t begin, int64_t end, int /*lane*/) {
                            for (int64_t row = begin; row < end; ++row) {
                              float total = 0;
                              for (int64_t i = 0; i < length; ++i) {
                                const int64_t at = row * length + (reverse ? length - 1 - i : i);
                                context.output<float>(0)[at] = total += context.input<float>(0)[at];
                              }
                            }
                          });
    };
  }

#ifdef RUNNING_SUM_CUDA  // Without it, a GPU refuses the kernel by name.
  custom::cuda::KernelFn ForCuda(const custom::Signature& signature,
                                 custom::cuda::Setup& /*setup*/) const {
    return RunningSumOnGpu(signature, reverse);
  }
#endif

  bool reverse;
};

class RunningSum final : public custom::Cloneable<RunningSum> {
 public:
  explicit RunningSum(bool reverse = false) : reverse_(reverse) {}

  custom::OperatorInfo info() const override {
    return {"running_sum", "x", "The running sums along the last axis."};
  }
  custom::Attributes attributes() override { return {{"reverse", &reverse_}}; }

  absl::StatusOr<custom::Types> Infer(const custom::ShapeContext& in) const override {
    if (in[0].dtype != plait::DType::kF32 || in[0].rank() == 0) {
      return custom::BadInput("x must be f32, with a last axis");
    }
    return custom::Types{in[0]};
  }

  // Any axis but the last may be split.
  absl::StatusOr<custom::ShardingChoice> Place(const custom::ShardingContext& node) const override {
    custom::Labels axes = custom::Consecutive(node.in[0].rank());
    axes.back() = custom::kWhole;
    return node.Follow({{axes}, {axes}});
  }

  absl::StatusOr<custom::Gradients> Gradient(const custom::Backward& node) const override {
    return custom::Gradients{Apply(RunningSum(!reverse_), {node.grads[0]})};
  }

  void LowerPiece(custom::Piece& piece) const override {
    piece.plan().Launch(RunningSumKernel{reverse_}, {piece.plan().Dense(piece.input(0))},
                        {piece.NewOutput()});
  }

 private:
  bool reverse_;
};

// x is split along the very axis that the operator needs whole, so Plait moves it.
constexpr std::string_view kGraph = R"({
  "plait": 1,
  "mesh": [{"name": "dp", "size": 2}],
  "params": [{"name": "x", "dtype": "f32", "shape": [2, 3], "value": [[1, 2, 3], [4, 5, 6]],
              "placement": {"dp": {"shard": 1}}}],
  "nodes": [
    {"op": "running_sum", "in": ["x"], "out": ["y"]},
    {"op": "grad", "of": ["y"], "wrt": ["x"], "seed": ["x"], "out": ["dx"]}
  ],
  "outputs": ["y", "dx"]
})";

absl::Status Run(const std::vector<std::string>& devices) {
  custom::Registry operators = custom::Builtins();
  operators.Add(RunningSum());
  ABSL_ASSIGN_OR_RETURN(const plait::Graph graph, custom::ParseGraph(kGraph, operators));
  ABSL_ASSIGN_OR_RETURN(const plait::Session session, Compile(graph, {.devices = devices}));
  ABSL_ASSIGN_OR_RETURN(const plait::TensorMap outputs, session.Run({}));
  for (const auto& [name, tensor] : outputs) {
    ABSL_ASSIGN_OR_RETURN(const std::vector<float> values, tensor.Values<float>());
    std::cout << name << ':';
    for (const float value : values) std::cout << ' ' << value;
    std::cout << '\n';
  }
  return absl::OkStatus();
}

}  // namespace

int main(int argc, char** argv) {
  const absl::Status status = Run({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
