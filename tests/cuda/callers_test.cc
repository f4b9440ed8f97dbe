// Tests runs on the caller's GPU memory and streams.
#include <array>
#include <tuple>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "plait/c_api.h"
#include "plait/runtime/cuda/memory.h"
#include "plait/tests/cuda/support.h"

namespace plait::test {
namespace {

// Models a host program's stream and tensors on one GPU. Its copies are only queued.
class Program {
 public:
  // It uses a non-blocking stream of its own, unless it is given one of the default streams.
  explicit Program(const std::string& device, cudaStream_t given = nullptr)
      : gpu_(std::stoi(device.substr(device.find(':') + 1))),
        own_(Ok(internal::cuda::NewStream(gpu_, false))),
        stream_(given != nullptr ? given : own_.get()) {}

  GpuStream stream() const { return {gpu_, stream_}; }

  // Keeps the stream busy for a while, so that a run which does not wait for it gets ahead.
  void Dawdle() {
    const Tensor ballast = NewTensor(DType::kF32, {2, 1 << 14});
    for (int i = 0; i < 100; ++i) {
      Copy(Ok(ballast.Slice(0, 0, 1)), Ok(ballast.Slice(0, 1, 2)), cudaMemcpyDeviceToDevice);
    }
  }

  // Returns a dense tensor that starts `skew` elements into its allocation.
  Tensor NewTensor(DType dtype, const Shape& shape, int64_t skew = 0) {
    const int64_t width = SizeOf(dtype);
    blocks_.push_back(
        Ok(internal::cuda::AllocateOnGpu(gpu_, (skew + ElementCount(shape)) * width + 1)));
    return Ok(Tensor::Borrow(blocks_.back().get() + skew * width, dtype, shape));
  }

  void Write(const Tensor& values, const Tensor& to) {
    const Tensor pinned = PinnedLike(to);
    internal::CopyElements(values, pinned);
    Copy(pinned, to, cudaMemcpyHostToDevice);
  }

  // Returns a tensor that has the values after `Synchronise`.
  Tensor Read(const Tensor& from) {
    Tensor pinned = PinnedLike(from);
    Copy(from, pinned, cudaMemcpyDeviceToHost);
    return pinned;
  }

  void Synchronise() const {
    const internal::cuda::DeviceGuard guard(gpu_);
    internal::cuda::Poll([&] { return cudaStreamQuery(stream_) != cudaErrorNotReady; });
  }

 private:
  Tensor PinnedLike(const Tensor& tensor) {
    blocks_.push_back(Ok(internal::cuda::AllocatePinned(gpu_, tensor.layout().bytes())));
    return Ok(Tensor::Borrow(blocks_.back().get(), tensor.dtype(), tensor.shape()));
  }

  void Copy(const Tensor& from, const Tensor& to, cudaMemcpyKind kind) const {
    const internal::cuda::DeviceGuard guard(gpu_);
    REQUIRE(cudaMemcpyAsync(to.data(), from.data(), to.layout().bytes(), kind, stream_) ==
            cudaSuccess);
  }

  int gpu_;
  internal::cuda::Owned<cudaStream_t> own_;
  cudaStream_t stream_;
  std::vector<internal::Memory> blocks_;
};

TEST_CASE("runs on the caller's GPU memory keep their order with its stream, with no wait between",
          "[gpu]") {
  for (const auto& [positions, gpus, transport] : {std::tuple{1, 1, Transport::kCopy},
                                                   {3, 1, Transport::kCopy},
                                                   {3, 2, Transport::kCopy},
                                                   {3, 3, Transport::kNccl}}) {
    const int64_t skew = positions == 1 || gpus == 2 ? 1 : 0;
    INFO(positions << " positions on " << gpus << " GPUs");
    const Graph graph = TrainingStep(positions);
    const std::vector<std::string> devices = SomeGpus(gpus);
    const Session session = Ok(Compile(graph, {.devices = devices, .cuda = {transport}}));
    const PlanReport plan = Ok(session.Explain());
    Program program(devices.back());
    const auto memory_for = [&](const std::vector<PlanReport::Port>& ports) {
      TensorRefs refs;
      for (const PlanReport::Port& port : ports) {
        refs[port.name] = {program.NewTensor(port.dtype, port.shape, skew), devices.back()};
      }
      return refs;
    };
    const TensorRefs inputs = memory_for(plan.inputs);
    const TensorRefs outputs = memory_for(plan.outputs);
    BoundRun run = Ok(session.Bind(inputs, outputs));

    std::array<TensorMap, 3> got;
    for (unsigned seed = 0; seed < got.size(); ++seed) {
      for (const auto& [name, values] : RandomFeeds(graph, seed)) {
        program.Write(values, inputs.at(name).tensors()[0]);
      }
      Ok(run.Enqueue(std::array{program.stream()}));
      for (const auto& [name, ref] : outputs) got[seed][name] = program.Read(ref.tensors()[0]);
    }
    program.Synchronise();
    for (unsigned seed = 0; seed < got.size(); ++seed) {
      CheckLikeCpu(got[seed], graph, RandomFeeds(graph, seed));
    }
    Ok(run.Wait());
  }
}

TEST_CASE("Run and Start come after what the caller has queued on their inputs and outputs",
          "[gpu]") {
  cudaStream_t stream = GENERATE(cudaStream_t{}, cudaStreamLegacy, cudaStreamPerThread);
  const bool named = GENERATE(false, true);
  const std::vector<std::string> gpus = SomeGpus(2);
  Graph graph({{"dp", 2}});
  graph.Output("y", -graph.Input("x", DType::kF32, {2}, {{"dp", Shard{0}}}));
  for (const SessionOptions& options :
       std::vector<SessionOptions>{{.devices = {gpus.back()}},
                                   {.devices = gpus, .cuda = {Transport::kCopy}},
                                   {.devices = gpus, .cuda = {Transport::kNccl}},
                                   {.devices = {"cpu", gpus.back()}}}) {
    INFO("stream " << stream << (named ? ", named" : "") << ", from " << options.devices[0]);
    Program program(gpus.back(), stream);
    const Tensor x = program.NewTensor(DType::kF32, {2});
    const Tensor y = program.NewTensor(DType::kF32, {2});
    BoundRun run =
        Ok(Ok(Compile(graph, options)).Bind({{"x", {x, gpus.back()}}}, {{"y", {y, gpus.back()}}}));
    RunOptions how;
    if (named) how.streams = {program.stream()};

    for (int round = 1; round <= 4; ++round) {
      const double value = round;
      program.Dawdle();
      program.Write(Array{{2}, {value, value}}.ToTensor(), x);
      program.Write(Array{{2}, {0, 0}}.ToTensor(), y);
      Ok(round % 2 == 0 ? run.Run(how) : run.Start(how));
      Ok(run.Wait());
      const Tensor got = program.Read(y);
      program.Synchronise();
      CheckClose(got, {{2}, {-value, -value}});
    }
  }
}

TEST_CASE("an execution of the C API comes after the caller's stream, named or not", "[gpu]") {
  constexpr std::string_view kGraph = R"({"plait": 1, "outputs": ["y"],
    "inputs": [{"name": "x", "dtype": "f32", "shape": [1]}],
    "nodes": [{"op": "neg", "in": ["x"], "out": ["y"]}]})";
  const std::string device = SomeGpus()[0];
  Program program(device);
  const GpuStream stream = program.stream();
  const Tensor x = program.NewTensor(DType::kF32, {1});
  float y = 0;
  int64_t length = 1;
  const DLTensor on_gpu{x.data(), {kDLCUDA, stream.gpu}, 1, {kDLFloat, 32, 1}, &length};
  const DLTensor on_host{&y, {kDLCPU, 0}, 1, {kDLFloat, 32, 1}, &length};
  const plait_binding input{"x", &on_gpu};
  const plait_binding output{"y", &on_host};
  const plait_session_options where{.struct_size = sizeof(where), .devices = device.c_str()};
  plait_session* session = nullptr;
  plait_run* run = nullptr;
  REQUIRE(plait_session_open_text(kGraph.data(), kGraph.size(), &where, &session) == nullptr);
  REQUIRE(plait_run_bind(session, &input, 1, &output, 1, nullptr, &run) == nullptr);
  const auto code_with = [&](const plait_run_options& options) {
    plait_status* status = plait_run_execute(run, &options);
    const int code = plait_status_code(status);
    plait_status_free(status);
    return code;
  };

  const int absent = 99;
  const plait_run_options named{sizeof(named), 0, &stream.gpu, &stream.handle, 1};
  // The fields past a shorter struct's size are not read.
  const plait_run_options shorter{offsetof(plait_run_options, gpus), 0, &absent, nullptr, 1};
  float value = 0;
  for (const plait_run_options& options : {named, shorter}) {
    program.Dawdle();
    program.Write(Array{{1}, {++value}}.ToTensor(), x);
    CHECK(code_with(options) == PLAIT_OK);
    CHECK(y == -value);
  }
  CHECK(code_with({sizeof(named), 0, &absent, &stream.handle, 1}) == PLAIT_INVALID_ARGUMENT);
  CHECK(code_with({sizeof(named), 0, &stream.gpu, nullptr, 1}) == PLAIT_INVALID_ARGUMENT);
  plait_run_free(run);
  plait_session_free(session);
}

TEST_CASE("each GPU may hold its own piece, and a queued run's bad id comes out of Wait", "[gpu]") {
  Graph graph({{"dp", 2}});
  const Var table =
      graph.Param("table", DType::kF32, {3}, {.value = Array{{3}, {10, 20, 30}}.ToTensor()});
  graph.Output("y", gather(table, graph.Input("ids", DType::kI64, {"n"}, {{"dp", Shard{0}}})));
  const std::vector<std::string> devices = SomeGpus(2);
  std::array programs = {Program(devices.front()), Program(devices.back())};
  const std::vector ids = {programs[0].NewTensor(DType::kI64, {2}),
                           programs[1].NewTensor(DType::kI64, {1}, 3)};
  const std::vector y = {programs[0].NewTensor(DType::kF32, {2}),
                         programs[1].NewTensor(DType::kF32, {1}, 1)};
  BoundRun run =
      Ok(Ok(Compile(graph, {.devices = devices}))
             .Bind({{"ids", TensorRef::InPieces({3}, ids)}}, {{"y", TensorRef::InPieces({3}, y)}}));
  const auto enqueue = [&](double last) {
    programs[0].Write(Array{{2}, {2, 0}}.ToTensor(), ids[0]);
    programs[1].Write(Array{{1}, {last}}.ToTensor(), ids[1]);
    Ok(run.Enqueue(std::array{programs[0].stream(), programs[1].stream()}));
  };
  enqueue(7);
  programs[1].Synchronise();
  enqueue(1);
  CheckError(run.Wait(), {"id 7"});

  enqueue(1);
  const std::array got = {programs[0].Read(y[0]), programs[1].Read(y[1])};
  for (const Program& program : programs) program.Synchronise();
  CheckClose(got[0], {{2}, {30, 10}});
  CheckClose(got[1], {{1}, {20}});
  Ok(run.Wait());
  CheckError(run.Enqueue(std::array{GpuStream{99}}), {"cuda:99"});
}

}  // namespace
}  // namespace plait::test
