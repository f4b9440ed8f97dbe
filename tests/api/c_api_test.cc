#include "plait/c_api.h"

#include <array>
#include <atomic>
#include <memory>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/allocations.h"
#include "plait/tests/support/checks.h"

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

  const plait_dim three = {"n", 3};
  char* json = nullptr;
  Ok(FromC(plait_session_explain(session, &three, 1, &json)));
  CHECK(std::string(json).find("[[2, 2], [1, 2]]") != std::string::npos);
  plait_string_free(json);
  Ok(FromC(plait_session_warm_up(session, &three, 1)));
  CHECK(log.find("n=3") != std::string::npos);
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

}  // namespace
}  // namespace plait::test
