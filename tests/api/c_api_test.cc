#include "plait/c_api.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <memory>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/allocations.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/processes.h"
#include "plait/tools/api/c/handles.h"

namespace plait::test {
namespace {

constexpr std::string_view kNegation = R"({"plait": 1, "mesh": [{"name": "dp", "size": 1}],
  "inputs": [{"name": "x", "dtype": "f32", "shape": ["n", 2], "placement": {"dp": {"shard": 0}}}],
  "nodes": [{"op": "neg", "in": ["x"], "out": ["y"]}, {"op": "less", "in": ["x", "y"], "out": ["negative"]}],
  "outputs": ["y", "negative"]})";

absl::Status FromC(plait_status* status) {
  absl::Status converted(static_cast<absl::StatusCode>(plait_status_code(status)),
                         plait_status_message(status));
  plait_status_free(status);
  return converted;
}

absl::Status OpenWith(const void* options, plait_session** session) {
  return FromC(plait_session_open_text(kNegation.data(), kNegation.size(),
                                       static_cast<const plait_session_options*>(options),
                                       session));
}

using Floats = std::vector<float>;

template <class Handle>
using Owned = std::unique_ptr<Handle, void (*)(Handle*)>;

// Calls a function whose last argument is its result.
template <class Handle, class Function, class... Arguments>
Owned<Handle> Make(void (*release)(Handle*), Function function, Arguments... arguments) {
  Handle* made = nullptr;
  Ok(FromC(function(arguments..., &made)));
  return {made, release};
}

template <class Function, class... Arguments>
std::string TextOf(Function function, Arguments... arguments) {
  const Owned<char> text = Make(plait_string_free, function, arguments...);
  return text == nullptr ? "(null)" : text.get();
}

Owned<plait_graph> Build(const char* json) {
  Owned<plait_graph> graph = Make(plait_graph_free, plait_graph_new);
  Ok(FromC(plait_graph_add(graph.get(), json)));
  return graph;
}

Owned<plait_session> Open(const Owned<plait_graph>& graph, plait_session_options options = {}) {
  options.struct_size = sizeof(options);
  return Make(plait_session_free, plait_session_compile, graph.get(), &options);
}

struct HostFloats {
  DLTensor Describe() {
    return {values.data(),
            {kDLCPU, 0},
            static_cast<int>(shape.size()),
            {kDLFloat, 32, 1},
            shape.data()};
  }

  Floats values;
  std::vector<int64_t> shape = {std::ssize(values)};
};

Floats FloatsOf(const DLTensor& tensor) {
  int64_t count = 1;
  for (const int64_t size : std::span(tensor.shape, tensor.ndim)) count *= size;
  const auto* first = static_cast<const float*>(tensor.data);
  return {first, first + count};
}

// Feeds x, and returns y.
Floats Apply(const Owned<plait_session>& session, HostFloats x, plait_run_options options = {}) {
  options.struct_size = sizeof(options);
  const DLTensor tensor = x.Describe();
  const plait_binding input = {"x", &tensor};
  const plait_binding output = {"y"};
  const auto run =
      Make(plait_run_free, plait_run_bind, session.get(), &input, 1, &output, 1, nullptr);
  Ok(FromC(plait_run_execute(run.get(), &options)));
  const auto y = Make(
      +[](DLManagedTensorVersioned* own) { own->deleter(own); }, plait_run_output, run.get(), "y");
  return FloatsOf(y->dl_tensor);
}

std::map<std::string, Floats> FloatParams(const Owned<plait_session>& session) {
  const auto params = Make(plait_tensors_free, plait_session_params, session.get());
  std::map<std::string, Floats> floats;
  for (size_t i = 0; i < params->count; ++i) {
    if (params->tensors[i].dtype.code != kDLFloat) continue;
    floats[params->names[i]] = FloatsOf(params->tensors[i]);
  }
  return floats;
}

// Returns a text such as "x 32: n 2", with the bits of the type.
std::string Spell(const plait_input* var) {
  if (var == nullptr) return "none";
  std::string text = absl::StrCat(var->name, " ", var->dtype.bits, ":");
  for (const plait_dim& dim : std::span(var->shape, var->rank)) {
    absl::StrAppend(&text, " ", dim.name == nullptr ? absl::StrCat(dim.size) : dim.name);
  }
  return text;
}

struct CSession {
  CSession() {
    const plait_dim two = {"dp", 2};
    const plait_session_options options = {
        .struct_size = sizeof(options),
        .mesh = &two,
        .mesh_count = 1,
        .log = [](void* self, int /*level*/,
                  const char* line) { static_cast<CSession*>(self)->log += line; },
        .log_data = this};
    Ok(OpenWith(&options, &session));
  }
  ~CSession() {
    plait_session_free(session);
    plait_run_free(run);
  }

  absl::Status Bind(const plait_binding& input, const plait_binding& output,
                    const plait_bind_options* options = nullptr) {
    plait_run_free(run);
    return FromC(plait_run_bind(session, &input, 1, &output, 1, options, &run));
  }

  std::string log;
  plait_session* session = nullptr;
  plait_run* run = nullptr;
  std::array<float, 5> x = {99, 1, -2, 3, 4};
  std::array<float, 4> y = {};
  std::array<int64_t, 2> shape = {2, 2};
  DLTensor in = {x.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, sizeof(float)};
  DLTensor out = {y.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data()};
};

TEST_CASE_METHOD(CSession, "a C session lists its ports, explains a run and warms up") {
  const plait_input& input = *plait_session_input(session, 0);
  CHECK(std::string(input.name) + input.shape[0].name == "xn");
  CHECK(std::vector<int64_t>{input.dtype.bits, input.rank, input.shape[0].size,
                             input.shape[1].size} == std::vector<int64_t>{32, 2, -1, 2});
  CHECK(plait_session_input(session, 1) == nullptr);
  CHECK(std::string(plait_session_output(session, 1)) == "negative");
  CHECK(plait_session_output(session, 2) == nullptr);

  CHECK(Spell(plait_session_output_type(session, 1)) == "negative 8: n 2");
  CHECK(Spell(plait_session_output_type(session, 2)) == "none");
  CHECK(std::string(plait_session_dim(session, 0)) == "n");
  CHECK(plait_session_dim(session, 1) == nullptr);
  CHECK(plait_session_updates(session) == 0);

  const plait_dim three = {"n", 3};
  char* json = nullptr;
  Ok(FromC(plait_session_explain(session, &three, 1, &json)));
  CHECK(std::string(json).find("[[2, 2], [1, 2]]") != std::string::npos);
  plait_string_free(json);
  Ok(FromC(plait_session_warm_up(session, &three, 1)));
  CHECK(log.find("n=3") != std::string::npos);
  int64_t plans = 0;
  int64_t bytes = 0;
  Ok(FromC(plait_session_cache_stats(session, &plans, &bytes)));
  CHECK(plans == 1);
  CHECK(bytes > 0);

  const auto listing = [&](int kind) {
    return TextOf(plait_session_listing, session, &three, 1, kind);
  };
  CHECK(listing(PLAIT_LISTING_NODES).find("neg") != std::string::npos);
  CHECK(listing(PLAIT_LISTING_INSTRUCTIONS).find("@1 neg") != std::string::npos);
  CHECK(listing(PLAIT_LISTING_PICTURE).starts_with("<svg"));
  CheckError(FromC(plait_session_listing(session, &three, 1, 3, &json)), {"listing 3"});
}

TEST_CASE_METHOD(CSession, "a warm C run follows offsets and strides, and allocates nothing") {
  std::array<int64_t, 2> by_columns = {1, 2};
  out.strides = by_columns.data();
  Ok(Bind({"x", &in}, {"y", &out}));
  const int64_t before = AllocationCount();
  plait_status* status = plait_run_execute(run, nullptr);
  const int64_t after = AllocationCount();
  Ok(FromC(status));
  CHECK(after == before);
  CHECK(y == std::array<float, 4>{-1, -3, 2, -4});
}

TEST_CASE_METHOD(CSession, "a C run is bound with the dims of its options") {
  plait_dim rows = {"n", 2};
  const plait_bind_options options = {sizeof(options), &rows, 1};
  Ok(Bind({"x", &in}, {"y", &out}, &options));
  rows.size = 3;
  CheckError(Bind({"x", &in}, {"y", &out}, &options), {"n", "3", "2"});
}

TEST_CASE_METHOD(CSession, "a C run takes pieces, and an output of Plait's outlives it") {
  std::array<int64_t, 2> row = {1, 2};
  std::array pieces = {in, in};
  pieces[0].shape = pieces[1].shape = row.data();
  pieces[0].byte_offset = 3 * sizeof(float);
  Ok(Bind({"x", pieces.data(), 2, shape.data()}, {"negative"}));
  DLManagedTensorVersioned* result = nullptr;
  CheckError(FromC(plait_run_output(run, "negative", &result)), {"no outputs"},
             absl::StatusCode::kFailedPrecondition);
  Ok(FromC(plait_run_execute(run, nullptr)));
  CheckError(FromC(plait_run_output(run, "y", &result)), {"\"y\"", "negative"});
  Ok(FromC(plait_run_output(run, "negative", &result)));
  plait_run_free(std::exchange(run, nullptr));
  CHECK(result->dl_tensor.dtype.code == kDLBool);
  CHECK(result->dl_tensor.shape[1] == 2);
  CHECK(std::string(static_cast<char*>(result->dl_tensor.data), 4) == std::string("\0\0\0\1", 4));
  result->deleter(result);

  pieces[1].device = {kDLCUDA, 1};
  CheckError(Bind({"x", pieces.data(), 2, shape.data()}, {"y"}), {"piece 1", "cuda:1", "cpu"});
}

TEST_CASE_METHOD(CSession, "cancelling a C run ends one execution") {
  Ok(Bind({"x", &in}, {"y", &out}));
  std::atomic<int> told = -1;
  const auto tell = [](void* code, int result) { *static_cast<std::atomic<int>*>(code) = result; };
  plait_run_cancel(run);
  Ok(FromC(plait_run_start(run, nullptr, tell, &told)));
  CheckError(FromC(plait_run_wait(run, nullptr)), {"cancelled"}, absl::StatusCode::kCancelled);
  CHECK(told == PLAIT_CANCELLED);
  Ok(FromC(plait_run_start(run, nullptr, nullptr, nullptr)));
  Ok(FromC(plait_run_wait(run, nullptr)));

  plait_run_cancel(run);
  CHECK_FALSE(FromC(plait_run_execute(run, nullptr)).ok());
  plait_run_cancel(run);
  FromC(plait_run_wait(run, nullptr)).IgnoreError();
  CHECK_FALSE(FromC(plait_run_execute(run, nullptr)).ok());
  Ok(FromC(plait_run_execute(run, nullptr)));
  const plait_run_options hasty = {sizeof(hasty), 1e-12};
  CheckError(FromC(plait_run_execute(run, &hasty)), {"timeout"},
             absl::StatusCode::kDeadlineExceeded);
}

TEST_CASE_METHOD(CSession, "bad C arguments are refused, by name where they have one") {
  CheckError(FromC(plait_run_execute(nullptr, nullptr)), {"plait_run_execute", "null"});
  CheckError(Bind({nullptr, &in}, {"y"}), {"null"});
  CheckError(Bind({"x"}, {"y"}), {"x (input)", "not fed"});
  const auto refusal = [&](const std::function<void(DLTensor&)>& spoil) {
    DLTensor spoiled = in;
    spoil(spoiled);
    return Bind({"x", &spoiled}, {"y"});
  };
  CheckError(refusal([](DLTensor& t) { t.ndim = -1; }), {"x: ", "rank -1"});
  CheckError(refusal([](DLTensor& t) { t.data = nullptr; }), {"x: ", "null"});
  CheckError(refusal([](DLTensor& t) { t.byte_offset = 1; }), {"x: ", "aligned"});
  std::array<int64_t, 2> vast = {int64_t{1} << 62, 1};
  CheckError(refusal([&](DLTensor& t) { t.strides = vast.data(); }), {"x: ", "strides"});
  CheckError(refusal([](DLTensor& t) { t.dtype.lanes = 4; }), {"x: ", "4 lanes"});
  CheckError(refusal([](DLTensor& t) { t.dtype.code = kDLInt; }), {"x (input)", "i32"});
  CheckError(refusal([](DLTensor& t) { t.device.device_type = kDLMetal; }), {"x: ", "type 8"});
}

TEST_CASE("C options of an older or a newer version are taken, unless they ask for more") {
  struct {
    plait_session_options known;
    int64_t later;
  } options = {{.struct_size = offsetof(plait_session_options, weights),
                .weights = "not read",
                .threads = -1}};
  const auto open = [&] {
    plait_session* session = nullptr;
    absl::Status status = OpenWith(&options, &session);
    plait_session_free(session);
    return status;
  };
  Ok(open());
  options.known = {.struct_size = sizeof(options)};
  Ok(open());
  options.later = 1;
  CheckError(open(), {"does not know"});
  options.known.struct_size = 0;
  CheckError(open(), {"struct_size"});
}

TEST_CASE("the C list of devices starts with the CPU") {
  const plait_device* cpu = plait_available_device(0);
  CHECK(std::string(cpu->name) == "cpu");
  CHECK(cpu->memory_bytes > 0);
  CHECK(plait_available_device(AvailableDevices().size()) == nullptr);
  CHECK(plait_unusable_gpu(UnusableGpus().size()) == nullptr);
}

// The gradient of y is x. With x = {2, 4}, the momentum is {2, 4} and then {3, 6}.
constexpr const char* kDescent = R"({"inputs": [{"name": "x", "dtype": "f32", "shape": [2]}],
  "params": [{"name": "w", "dtype": "f32", "shape": [2], "value": [10, 20]}],
  "nodes": [{"op": "mul", "in": ["w", "x"], "out": ["terms"]}, {"op": "sum", "in": ["terms"], "out": ["y"]},
            {"op": "sgd", "in": ["y", "w"], "out": ["norm"], "lr": 1, "momentum": 0.5}],
  "outputs": ["y"]})";

TEST_CASE("a C session saves a checkpoint, resumes from it and exports its weights") {
  const ScratchFolder folder;
  const std::string checkpoint = folder / "checkpoint";
  const std::string exported = folder / "export";
  const auto graph = Build(kDescent);
  const auto first = Open(graph);
  const auto reader = Make(plait_session_free, plait_session_without_updates, first.get());
  CHECK(plait_session_updates(first.get()) == 1);
  CHECK(plait_session_updates(reader.get()) == 0);
  CHECK(Apply(first, {{2, 4}}) == Floats{100});
  CHECK(Apply(reader, {{1, 1}}) == Floats{24});
  plait_metadata step = {"step", "1"};
  plait_save_options saving = {sizeof(saving), 0, &step, 1};
  Ok(FromC(plait_session_save(first.get(), checkpoint.c_str(), &saving)));
  CHECK(TextOf(plait_read_metadata, checkpoint.c_str(), "step") == "1");
  CHECK(TextOf(plait_read_metadata, checkpoint.c_str(), "epoch") == "(null)");

  const auto second = Open(graph, {.checkpoint = checkpoint.c_str()});
  CHECK(Apply(second, {{2, 4}}) == Floats{80});
  CHECK(FloatParams(second).at("w") == Floats{5, 10});
  CHECK(FloatParams(second).at("optimiser.w.momentum") == Floats{3, 6});
  saving.weights_only = 1;
  Ok(FromC(plait_session_save(second.get(), exported.c_str(), &saving)));
  CHECK(Ok(TensorFile::Open(exported)).names() == std::vector<std::string>{"w"});
  CHECK(Apply(Open(graph, {.weights = exported.c_str()}), {{1, 1}}) == Floats{15});

  CheckError(FromC(plait_session_save(second.get(), checkpoint.c_str(), &saving)), {"resumed"});
  step.value = nullptr;
  CheckError(FromC(plait_session_save(second.get(), exported.c_str(), &saving)), {"step", "null"});
  CheckError(FromC(plait_session_save(second.get(), nullptr, nullptr)), {"null"});
}

TEST_CASE("saving never replaces a model, or a file whose name promises another format") {
  const ScratchFolder folder;
  const auto graph = Build(kDescent);
  const auto session = Open(graph);
  const auto save = [&](const std::string& path) {
    return FromC(plait_session_save(session.get(), path.c_str(), nullptr));
  };
  const auto save_graph = [&](const std::string& path) {
    return FromC(plait_graph_save(graph.get(), path.c_str(), nullptr));
  };
  for (const char* name :
       {"model.onnx", "M.ONNX", "m.onnx_data", "m.onnx.data", "x.npy", "x.npz"}) {
    const std::string path = folder.Write(name, "kept");
    CheckError(save(path), {name, "safetensors file"});
    CheckError(save_graph(path), {name, "json file"});
    CHECK(folder.Read(name) == "kept");
  }
  CheckError(save(folder / "graph.json"), {"not .json"});
  CheckError(save_graph(folder / "model.safetensors"), {"not .safetensors"});
  std::filesystem::create_symlink("model.onnx", folder / "latest");
  CheckError(save(folder / "latest"), {"link", "model.onnx"});

  const std::string weights = folder / "weights";
  Ok(save(weights));
  Ok(FromC(plait_graph_add(graph.get(), absl::StrCat(R"({"weights": ")", weights, "\"}").c_str())));
  CheckError(save_graph(weights), {"the graph's weights"});
}

TEST_CASE("a C graph grows by parts, keeps nothing of a bad one, and is saved and loaded") {
  const auto graph = Make(plait_graph_free, plait_graph_parse, kNegation.data(), kNegation.size());
  const auto add = [&](const char* json) { return FromC(plait_graph_add(graph.get(), json)); };
  const auto text = [&] { return TextOf(plait_graph_format, graph.get()); };
  const std::string before = text();
  CheckError(add(R"({"nodes": [{"op": "neg", "in": ["x"], "out": ["y"]}]})"), {"defined twice"});
  CheckError(add(R"({"nodes": [{"op": "neg", "in": ["z"], "out": ["u"]}]})"), {"\"z\""});
  CheckError(add(R"({"params": [{"name": "w", "dtype": "f32", "shape": [3]}], "outputs": ["z"],
    "nodes": [{"op": "mul", "in": ["y", "w"], "out": ["z"]}]})"),
             {"z (mul)", "3"});
  CheckError(add(R"({"node": []})"), {"nodes"});
  CheckError(add("[]"), {"object"});
  CHECK(text() == before);

  Ok(add(R"({"params": [{"name": "w", "dtype": "f32", "shape": [2]}], "nodes": [
    {"op": "mul", "in": ["y", "w"], "out": ["z"]}, {"op": "sum", "in": ["z"], "out": ["loss"]}]})"));
  Ok(add(R"({"nodes": [{"op": "grad", "of": ["loss"], "wrt": ["x"], "out": ["dx"]}],
    "outputs": ["dx"], "updates": {"w": "w"}})"));
  const plait_input* found = nullptr;
  Ok(FromC(plait_graph_find(graph.get(), "dx", &found)));
  CHECK(Spell(found) == "dx 32: n 2");
  CheckError(FromC(plait_graph_find(graph.get(), "dw", &found)), {"\"dw\""});

  const auto set = [&](const char* name, HostFloats value) {
    const DLTensor tensor = value.Describe();
    return FromC(plait_graph_set_value(graph.get(), name, &tensor));
  };
  Ok(set("w", {{3, 5}}));
  CheckError(set("w", {{1, 2, 3}}), {"w (param)", "[3]"});
  CheckError(set("x", {{1, 2}}), {"not a param"});
  CheckError(set("v", {{1, 2}}), {"\"v\""});

  const ScratchFolder folder;
  const std::string path = folder / "graph.json";
  Ok(FromC(plait_graph_save(graph.get(), path.c_str(), (folder / "w.safetensors").c_str())));
  CHECK(Ok(TensorFile::Open(folder / "w.safetensors")).Has("w"));
  const auto loaded = Open(Make(plait_graph_free, plait_graph_load, path.c_str()));
  CHECK(FloatParams(loaded).at("w") == Floats{3, 5});
  CHECK(plait_session_updates(loaded.get()) == 1);
  CHECK(Spell(plait_session_output_type(loaded.get(), 2)) == "dx 32: n 2");
}

TEST_CASE("a C graph takes new placements and feeds its optional inputs") {
  const auto graph = Build(R"({"mesh": [{"name": "tp", "size": 2}], "optional_inputs": ["x"],
    "params": [{"name": "x", "dtype": "f32", "shape": [3], "value": 1}],
    "nodes": [{"op": "neg", "in": ["x"], "out": ["y"]}], "outputs": ["y"]})");
  CHECK(std::string(plait_graph_optional_input(graph.get(), 0)) == "x");
  CHECK(plait_session_input(Open(graph).get(), 0) == nullptr);
  CheckError(FromC(plait_graph_require_input(graph.get(), "y")), {"no optional input"});
  Ok(FromC(plait_graph_require_input(graph.get(), "x")));
  CHECK(plait_graph_optional_input(graph.get(), 0) == nullptr);

  const auto place = [&](const char* json) {
    return FromC(plait_graph_set_placement(graph.get(), "x", json));
  };
  Ok(place(R"({"device": 1})"));
  Ok(place(R"({"placement": {"tp": {"shard": 0}}})"));
  CheckError(place(R"({"placement": {"dp": {"shard": 0}}})"), {"x (input)", "dp"});
  CheckError(place(R"({"tp": {"shard": 0}})"), {"x: ", "placement"});
  const auto session = Open(graph);
  CHECK(TextOf(plait_session_explain, session.get(), nullptr, 0).find("[[2], [1]]") !=
        std::string::npos);
  CHECK(Apply(session, {{1, 2, 3}}) == Floats{-1, -2, -3});
}

TEST_CASE("a C session takes a precision") {
  const auto graph = Build(R"({"inputs": [{"name": "x", "dtype": "f32", "shape": [2, 2]}],
    "nodes": [{"op": "matmul", "in": ["x", "x"], "out": ["y"]}], "outputs": ["y"]})");
  const auto plan = [&](const char* precision) {
    const auto session = Open(graph, {.precision = precision});
    return TextOf(plait_session_explain, session.get(), nullptr, 0);
  };
  CHECK(plan(nullptr).find("\"kernels\": 1") != std::string::npos);
  CHECK(plan("bf16").find("\"kernels\": 1") == std::string::npos);
}

TEST_CASE("C options fix dims, turn fusion off, limit memory and watch a run") {
  const auto graph = Build(R"({"inputs": [{"name": "x", "dtype": "f32", "shape": ["n"]}],
    "nodes": [{"op": "sqrt", "in": ["x"], "out": ["root"]}, {"op": "neg", "in": ["root"], "out": ["y"]}],
    "outputs": ["y"]})");
  const plait_dim enough_to_join = {"n", 1 << 16};
  const auto has_kernels = [&](int count, int no_fuse, int no_join_kernels) {
    const auto session = Open(graph, {.dims = &enough_to_join,
                                      .dim_count = 1,
                                      .no_fuse = no_fuse,
                                      .no_join_kernels = no_join_kernels});
    return TextOf(plait_session_explain, session.get(), nullptr, 0)
               .find(absl::StrCat("\"kernels\": ", count)) != std::string::npos;
  };
  CHECK(has_kernels(1, 0, 0));
  CHECK(has_kernels(2, 1, 0));
  CHECK(has_kernels(2, 0, 1));

  const auto session = Open(graph, {.max_memory = 1 << 20, .no_join_kernels = 1});
  const plait_dim many = {"n", 1 << 20};
  plait_status* past_limit = plait_session_warm_up(session.get(), &many, 1);
  CHECK(plait_status_is_out_of_memory(past_limit) == 0);
  CheckError(FromC(past_limit), {"limit"}, absl::StatusCode::kResourceExhausted);

  const ScratchFolder folder;
  const auto trace = Make(plait_trace_free, plait_trace_new);
  CHECK(Apply(session, {{4, 9}}, {.check_nan = 1, .trace = trace.get()}) == Floats{-2, -3});
  Ok(FromC(plait_trace_save(trace.get(), (folder / "trace.json").c_str())));
  CHECK(folder.Read("trace.json").find("root (sqrt)") != std::string::npos);

  HostFloats x{{4, -9}};
  const DLTensor tensor = x.Describe();
  const plait_binding input = {"x", &tensor};
  const plait_binding output = {"y"};
  const auto run =
      Make(plait_run_free, plait_run_bind, session.get(), &input, 1, &output, 1, nullptr);
  const plait_run_options checked = {.struct_size = sizeof(checked), .check_nan = 1};
  plait_status* status = plait_run_execute(run.get(), &checked);
  CHECK(plait_status_code(status) == PLAIT_ABORTED);
  CheckError(FromC(status), {"root (sqrt)", "NaN"}, absl::StatusCode::kAborted);
  Ok(FromC(plait_run_execute(run.get(), nullptr)));
}

TEST_CASE("a C session quantises its weights as it is told") {
  const auto graph = Build(R"({"inputs": [{"name": "x", "dtype": "f32", "shape": [1, 128]}],
    "params": [{"name": "w", "dtype": "f32", "shape": [128, 64]}],
    "nodes": [{"op": "matmul", "in": ["x", "w"], "out": ["y"]}], "outputs": ["y"]})");
  // The first weight of each channel is 127, so int8 has steps of 1 and rounds the rest to 2.
  HostFloats w{Floats(size_t{128} * 64, 2.25), {128, 64}};
  std::fill_n(w.values.begin(), 64, 127);
  const DLTensor tensor = w.Describe();
  Ok(FromC(plait_graph_set_value(graph.get(), "w", &tensor)));
  const HostFloats x{Floats(128, 127), {1, 128}};
  CHECK(Apply(Open(graph), x) == Floats(64, 127 * (127 + 127 * 2.25)));
  CHECK(Apply(Open(graph, {.quantize = PLAIT_QUANTIZE_INT8}), x) ==
        Floats(64, 127 * (127 + 127 * 2)));
  const auto int4 = Open(graph, {.quantize = PLAIT_QUANTIZE_INT4});
  CHECK(std::string(Make(plait_tensors_free, plait_session_params, int4.get())->names[0]) ==
        "w.int4");

  const plait_session_options unknown = {.struct_size = sizeof(unknown), .quantize = 3};
  plait_session* session = nullptr;
  CheckError(OpenWith(&unknown, &session), {"quantize 3"});
}

TEST_CASE("C runs share the state that they are bound to") {
  const auto session = Open(Build(R"({"inputs": [{"name": "x", "dtype": "f32", "shape": [1]},
      {"name": "length", "dtype": "i64", "shape": []}],
    "states": [{"name": "cache", "dtype": "f32", "shape": ["capacity"]}],
    "nodes": [{"op": "append", "in": ["cache", "x", "length"], "out": ["all"], "axis": 0},
      {"op": "neg", "in": ["all"], "out": ["y"]}], "outputs": ["y"]})"));
  CHECK(Spell(plait_session_state(session.get(), 0)) == "cache 32: capacity");
  const plait_dim three = {"capacity", 3};
  const auto state = Make(plait_state_free, plait_state_new, session.get(), &three, 1);
  const auto append = [&](float value, int64_t length, const plait_state* to) {
    HostFloats x{{value}};
    HostFloats y{Floats(3)};
    const std::array tensors = {x.Describe(), DLTensor{&length, {kDLCPU, 0}, 0, {kDLInt, 64, 1}},
                                y.Describe()};
    const std::array<plait_binding, 2> inputs = {{{"x", tensors.data()}, {"length", &tensors[1]}}};
    const plait_binding output = {"y", &tensors[2]};
    const plait_bind_options options = {sizeof(options), &three, 1, to};
    const auto run =
        Make(plait_run_free, plait_run_bind, session.get(), inputs.data(), 2, &output, 1, &options);
    Ok(FromC(plait_run_execute(run.get(), nullptr)));
    return y.values;
  };
  CHECK(append(5, 0, state.get()) == Floats{-5, 0, 0});
  CHECK(append(7, 1, state.get()) == Floats{-5, -7, 0});
  CHECK(append(7, 1, nullptr) == Floats{0, -7, 0});
}

TEST_CASE("a C batcher answers each request by itself, within its pool's budget") {
  const auto pool = Make(plait_pool_free, plait_pool_new, 2, 1 << 20);
  const auto session = Open(Build(std::string(kNegation).c_str()), {.pool = pool.get()});
  const plait_batcher_options limits = {sizeof(limits), pool.get()};
  const auto batcher = Make(plait_batcher_free, plait_batcher_new, session.get(), &limits);
  std::atomic<int> succeeded = 0;
  const auto submit = [&](HostFloats& x, const char* output = "y") {
    const char* name = "x";
    const DLTensor tensor = x.Describe();
    const plait_tensors inputs = {1, &name, &tensor};
    const plait_request_options options = {.struct_size = sizeof(options),
                                           .outputs = &output,
                                           .output_count = 1,
                                           .on_done =
                                               [](void* count, int code) {
                                                 *static_cast<std::atomic<int>*>(count) +=
                                                     code == PLAIT_OK ? 1 : 0;
                                               },
                                           .data = &succeeded};
    return Make(plait_request_free, plait_batcher_submit, batcher.get(), &inputs, &options);
  };
  HostFloats one{{1, 2}, {1, 2}};
  HostFloats two{{3, 4, 5, 6}, {2, 2}};
  HostFloats huge{Floats(1 << 19), {1 << 18, 2}};
  const std::array requests = {submit(one), submit(one, "z"), submit(huge), submit(two)};
  const auto y_of = [&](int i) {
    return FloatsOf(Make(plait_tensors_free, plait_request_wait, requests[i].get())->tensors[0]);
  };
  CHECK(y_of(0) == Floats{-1, -2});
  CHECK(y_of(3) == Floats{-3, -4, -5, -6});
  const plait_tensors* none = nullptr;
  CheckError(FromC(plait_request_wait(requests[1].get(), &none)), {"\"z\""});
  CHECK(absl::IsResourceExhausted(FromC(plait_request_wait(requests[2].get(), &none))));
  CHECK(succeeded == 2);
}

TEST_CASE("a C generator gives its tokens and its logits") {
  // The logits are the last token's row of the table, so token t leads to t + 1.
  const auto session =
      Open(Build(R"({"inputs": [{"name": "input_ids", "dtype": "i64", "shape": [1, "n"]},
      {"name": "past_length", "dtype": "i64", "shape": []}],
    "states": [{"name": "cache", "dtype": "i64", "shape": [1, "capacity"]}],
    "params": [{"name": "table", "dtype": "f32", "shape": [3, 3], "value": [[0, 4, 1], [2, 0, 5], [6, 3, 0]]}],
    "nodes": [{"op": "append", "in": ["cache", "input_ids", "past_length"], "out": ["all"], "axis": 1},
      {"op": "max", "in": ["input_ids"], "out": ["last"], "axes": [1]},
      {"op": "gather", "in": ["table", "last"], "out": ["logits"]}], "outputs": ["logits"]})"));
  const auto generator = Make(plait_generator_free, plait_generator_new, session.get(), nullptr);
  const auto trace = Make(plait_trace_free, plait_trace_new);
  const plait_next_options next = {.struct_size = sizeof(next), .trace = trace.get()};
  int64_t token = 0;
  Ok(FromC(plait_generator_append(generator.get(), &token, 1)));
  for (int i = 0; i < 2; ++i) Ok(FromC(plait_generator_next(generator.get(), &next, &token)));
  size_t count = 0;
  const int64_t* tokens = plait_generator_tokens(generator.get(), &count);
  CHECK(std::vector(tokens, tokens + count) == std::vector<int64_t>{0, 1, 2});
  const float* logits = plait_generator_logits(generator.get(), &count);
  CHECK(Floats(logits, logits + count) == Floats{2, 0, 5});
  const ScratchFolder folder;
  Ok(FromC(plait_trace_save(trace.get(), (folder / "trace.json").c_str())));
  CHECK(folder.Read("trace.json").find("logits (gather)") != std::string::npos);

  const auto batcher = Make(plait_batcher_free, plait_batcher_new, session.get(), nullptr);
  const plait_generator_options shared = {.struct_size = sizeof(shared), .batcher = batcher.get()};
  const auto second = Make(plait_generator_free, plait_generator_new, session.get(), &shared);
  Ok(FromC(plait_generator_append(second.get(), &token, 1)));
  Ok(FromC(plait_generator_next(second.get(), nullptr, &token)));
  CHECK(token == 0);
}

// Two processes feed {1} and {2, 3}. Returns this one's elements, each with the sum of all added.
Floats AddTotalToOwnPiece(const plait_processes* processes) {
  const plait_dim dp = {"dp", plait_processes_size(processes)};
  const auto session = Open(Build(R"({"mesh": [{"name": "dp", "size": 1}],
    "inputs": [{"name": "x", "dtype": "f32", "shape": ["n"], "placement": {"dp": {"shard": 0}}}],
    "nodes": [{"op": "sum", "in": ["x"], "out": ["total"]}, {"op": "add", "in": ["x", "total"], "out": ["y"]}],
    "outputs": ["y"]})"),
                            {.mesh = &dp, .mesh_count = 1, .threads = 1, .processes = processes});
  HostFloats x{plait_processes_rank(processes) == 0 ? Floats{1} : Floats{2, 3}};
  const DLTensor piece = x.Describe();
  const plait_binding input = {"x", &piece, 1};
  const plait_binding output = {"y"};
  const auto run =
      Make(plait_run_free, plait_run_bind, session.get(), &input, 1, &output, 1, nullptr);
  Ok(FromC(plait_run_execute(run.get(), nullptr)));
  return FloatsOf(Make(plait_tensors_free, plait_run_own_pieces, run.get(), "y")->tensors[0]);
}

TEST_CASE("C sessions of two processes take their own pieces, and share a failure") {
  std::array<Floats, 2> results;
  const auto body = [&](const Processes& processes) {
    const plait_processes handle = {processes};
    results[processes.rank()] = AddTotalToOwnPiece(&handle);
    return FromC(plait_processes_agree(&handle, processes.rank() == 1 ? "no data" : nullptr));
  };
  for (const absl::Status& status : InProcesses(2, body)) {
    CheckError(status, {"no data"}, absl::StatusCode::kAborted);
  }
  CHECK(results == std::array{Floats{7}, Floats{8, 9}});

  plait_processes* joined = nullptr;
  CheckError(FromC(plait_processes_join(&results, 3, nullptr, &joined)), {"MPI_Comm", "3 bytes"});
  const plait_process_options hasty = {sizeof(hasty), -1};
  CheckError(FromC(plait_processes_join(nullptr, 0, &hasty, &joined)), {"patience_seconds"});
}

// The tests of MPI start this in two processes.
TEST_CASE("a C program joins the processes that mpirun started", "[.][mpirun]") {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): nothing sets the environment.
  if (std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr) SKIP("it needs mpirun");
  plait_processes* processes = nullptr;
  Ok(FromC(plait_processes_join(nullptr, 0, nullptr, &processes)));
  CHECK(AddTotalToOwnPiece(processes) ==
        (plait_processes_rank(processes) == 0 ? Floats{7} : Floats{8, 9}));
  Ok(FromC(plait_processes_leave(processes, nullptr)));
}

}  // namespace
}  // namespace plait::test
