#include <absl/strings/str_cat.h>
#include <catch2/catch_test_macros.hpp>

#include "plait/tests/support/checks.h"
#include "plait/tests/support/file_bytes.h"

namespace plait::test {
namespace {

constexpr std::string_view kEverything = R"({
  "plait": 1,
  "mesh": [
    {"name": "dp", "size": 2},
    {"name": "tp", "size": 3}
  ],
  "dims": {
    "batch": {"max": 512}
  },
  "weights": "models/w.safetensors",
  "inputs": [
    {"name": "图像", "dtype": "f16", "shape": ["batch", 6], "placement": {"dp": {"shard": 0}, "tp": {"shard": -1, "unit": 2}}},
    {"name": "a \"b\"", "dtype": "i64", "shape": [], "device": 4}
  ],
  "params": [
    {"name": "gamma", "dtype": "f32", "shape": [6], "placement": {"tp": {"shard": 0, "sizes": [4, 0, 2]}}, "key": "norm.weight"},
    {"name": "edges", "dtype": "f32", "shape": [2, 2], "value": [["-inf", -0.0], [0.1, 1e-300]]},
    {"name": "big", "dtype": "i64", "shape": [3], "value": 9007199254740993}
  ],
  "nodes": [
    {"op": "rms_norm", "in": ["图像", "gamma"], "out": ["n"], "eps": 1e-06, "zero_centered": true},
    {"op": "softmax", "in": ["n"], "out": ["p"], "causal": "top_left"},
    {"op": "slice", "in": ["p"], "out": ["s"], "axis": 0, "stop": "batch"},
    {"op": "sum", "in": ["s"], "out": ["t"], "axes": [], "dtype": "f32"},
    {"op": "grad", "of": ["s"], "wrt": ["gamma"], "seed": ["n"], "out": ["d"]}
  ],
  "outputs": [
    "t",
    {"name": "gradient", "var": "d"}
  ]
}
)";

TEST_CASE("a graph file reads and writes back to the same text") {
  CHECK(Ok(FormatGraph(Ok(ParseGraph(kEverything)))) == kEverything);
}

TEST_CASE("a saved graph still finds its weights") {
  const ScratchFolder folder;
  std::filesystem::create_directory(folder / "elsewhere");
  Ok(SaveGraph(Ok(LoadGraph(folder.Write("graph.json", std::string(kEverything)))),
               folder / "elsewhere/graph.json"));
  CHECK(folder.Read("elsewhere/graph.json").find(R"("../models/w.safetensors")") !=
        std::string::npos);
}

TEST_CASE("comments, remarks, byte-order marks and line endings change nothing") {
  const std::u16string plain =
      uR"({"plait": 1, "inputs": [{"name": "é𝑥", "dtype": "f32", "shape": [2]}], "outputs": ["é𝑥"]})";
  const std::string utf16 = Utf16(plain);
  std::string big_endian = utf16;
  for (size_t at = 0; at < utf16.size(); at += 2) std::swap(big_endian[at], big_endian[at + 1]);
  const std::string remarked =
      "\xEF\xBB\xBF// A graph.\r\n"
      R"({"$schema": "s", "plait": 1.0, /* Yes. */ "dims": {"doc": "none"},)"
      "\r"
      R"("inputs": [{"doc": 1, "name": "é𝑥", "dtype": "f32", "shape": [2.0], "placement": {"doc": "whole"}}], "outputs": ["é𝑥"]})";
  for (const std::string& text : {utf16, big_endian, utf16.substr(2), big_endian.substr(2)}) {
    CHECK(Ok(FormatGraph(Ok(ParseGraph(text)))) == Ok(FormatGraph(Ok(ParseGraph(remarked)))));
  }
}

TEST_CASE("a long integer stays exact beside a float") {
  const Graph graph = Ok(ParseGraph(R"({"plait": 1, "outputs": ["y"], "nodes": [
      {"op": "constant", "out": ["y"], "value": [9007199254740993, 1.0, true], "dtype": "i64"}]})"));
  CHECK(Ok(RunOnce(graph).at("y").Values<int64_t>()) == Shape{9007199254740993, 1, 1});
}

absl::Status Fate(const std::string& text) {
  const absl::StatusOr<Graph> graph = ParseGraph(text);
  return graph.ok() ? Compile(*graph).status() : graph.status();
}

TEST_CASE("a syntax error names its line and its cause") {
  for (const std::string ending : {"\n", "\r\n"}) {
    CheckError(Fate(absl::StrCat("{", ending, ending, R"("a": ?})")), {"line 3, column 6"});
  }
  CheckError(Fate(Utf16(u"{\r\n\"𝑥\" 1}")), {"line 2", "expected ':'"});
  CheckError(Fate(Utf16(std::u16string{u'[', 0xDC00, u']'})), {"not UTF-8 or UTF-16"});
  CheckError(Fate("{\"a\": [1,\n]}"), {"line 2, column 1", "unexpected ']'"});
  CheckError(Fate("[-Infinity]"), {"column 3", "invalid number"});
  CheckError(Fate("[1e999]"), {"overflow", "1e999"});
  CheckError(Fate("```json\n{}"), {"line 1, column 1", "`"});
  CheckError(Fate("{\"caf\xE9\": 1}"), {"line 1", "ill-formed UTF-8"});
  CheckError(Fate("{\n\"a\": [1"), {"line 2", "end of input"});
  CheckError(Fate(std::string("{}  \0{", 6)), {"zero byte"});
  CHECK(Fate("\"" + std::string(100000, 'x')).message().size() < 300);
}

TEST_CASE("a key may come again only in another object") {
  CheckError(Fate("{\"a\": {\"b\": [{}]},\n \"a\": 2}"), {"line 2", "\"a\" is repeated"});
  CheckError(Fate(R"({"doc": [[{"a": 1, "\u0061": 2}]]})"), {"\"a\" is repeated"});
  Ok(Fate(R"({"plait": 1, "doc": [{"a": {"a": 1, "b": 1}, "b": 1}, {"a": 1}], "outputs": ["y"],
      "nodes": [{"op": "arange", "out": ["y"], "stop": 1, "doc": 1}]})"));
}

TEST_CASE("brackets and commas in strings and comments count towards no limit") {
  const std::string many(100, '[');
  const std::string text = R"({"plait": 1, "doc": ["\\", "\")" + many + R"("], /* " )" + many +
                           " */ // \"" + many + "\r" + R"("outputs": ["y"], "nodes": [
      {"op": "arange", "out": ["y"], "stop": 1, "doc": )";
  const auto nested = [&](int depth) {
    return Fate(text + std::string(depth - 3, '[') + std::string(depth - 3, ']') + "}]}");
  };
  Ok(nested(64));
  CheckError(nested(65), {"nests", "64"}, absl::StatusCode::kResourceExhausted);
}

TEST_CASE("a malformed graph file is refused with the cause") {
  const auto with_input = [](const std::string& fields) {
    return Fate(
        R"({"plait": 1, "mesh": [{"name": "dp", "size": 2}], "outputs": ["x"], "inputs": [{"name": "x", )" +
        fields + "}]}");
  };
  const auto placed = [&](const std::string& how) {
    return with_input(R"("dtype": "f32", "shape": [6], "placement": )" + how);
  };
  CheckError(Fate("{\n\"plait\": 1,,"), {"line 2, column 12"});
  CheckError(Fate("[]"), {"not a Plait graph"});
  CheckError(Fate(R"({"plait": 2})"), {"version 2"});
  CheckError(Fate(R"({"plait": 1, "plait": 1})"), {"\"plait\" is repeated"});
  CheckError(Fate(R"({"plait": 1, "ouputs": []})"), {"ouputs", "nearest is \"outputs\""});
  CheckError(Fate(R"({"plait": 1, "outputs": []})"), {"no outputs"});
  CheckError(with_input(R"("dtype": "float32", "shape": [])"),
             {"x (input)", "float32", "f32, f16"});
  CheckError(with_input(R"("dtype": "f32")"), {"x (input)", "\"shape\" is missing"});
  CheckError(with_input(R"("dtype": "f32", "shape": [2.5])"), {"x (input)", "2.5"});
  CheckError(with_input(R"("dtype": "f32", "shape": [-1])"), {"x (input)", "negative"});
  CheckError(with_input(R"("dtype": "f32", "shape": [], "device": 2)"),
             {"x (input)", "device 2", "0 to 1"});
  CheckError(placed(R"({"db": {"shard": 0}})"), {"x (input)", "db", "dp"});
  CheckError(placed(R"({"dp": "partial"})"), {"x (input)", "partial"});
  CheckError(placed(R"({"dp": {"shard": 1}})"), {"x (input)", "axis 1"});
  CheckError(placed(R"({"dp": {"shard": 0, "unit": 4}})"), {"x (input)", "unit 4", "6"});
  CheckError(placed(R"({"dp": {"shard": 0, "sizes": [6]}})"), {"x (input)", "2 positions"});
  CheckError(placed(R"({"dp": {"shard": 0}}, "device": 0)"), {"x (input)", "not both"});

  constexpr auto kLimit = absl::StatusCode::kResourceExhausted;
  CheckError(with_input(R"("dtype": "f32", "shape": [1, 1, 1, 1, 1, 1, 1, 1, 1])"), {"rank 9", "8"},
             kLimit);
  CheckError(with_input(R"("dtype": "f32", "shape": [4294967296, 4294967296])"), {"elements"},
             kLimit);
  CheckError(Fate(R"({"plait": 1, "mesh": [{"name": "a", "size": 1025}], "outputs": []})"),
             {"1024"}, kLimit);
  CheckError(Fate(std::string(100000, '[')), {"64"}, kLimit);
}

TEST_CASE("a bad node is refused with its name and the cause") {
  const auto check = [](const std::string& node, std::vector<std::string> words) {
    INFO(node);
    words.emplace_back("y (");
    CheckError(
        Fate(R"({"plait": 1, "mesh": [{"name": "dp", "size": 2}], "outputs": ["y"], "inputs": [
        {"name": "x", "dtype": "f32", "shape": [4, 3], "placement": {"dp": {"shard": 0}}},
        {"name": "v", "dtype": "f32", "shape": [4]}, {"name": "p", "dtype": "f32", "shape": [3], "device": 1},
        {"name": "i", "dtype": "i32", "shape": [3]}, {"name": "b", "dtype": "bool", "shape": [2, 4, 3]},
        {"name": "none", "dtype": "f32", "shape": [0]}],
      "nodes": [{"op": "softmax", "in": ["v"], "out": ["s"]},
        {"op": "grad", "of": ["s"], "seed": ["v"], "wrt": ["v"], "out": ["dv"]}, {"out": ["y"], )" +
             node + "}]}"),
        words);
  };
  check(R"("op": "exq", "in": ["x"])", {"exq", "\"exp\""});
  check(R"("op": "exp", "in": ["xx"])", {"xx", "\"x\""});
  check(R"("op": "exp", "in": ["x", "x"])", {"given 2"});
  check(R"("op": "exp", "in": ["i"])", {"i32", "cast"});
  check(R"("op": "neg", "in": ["b"])", {"bool"});
  check(R"("op": "add", "in": ["x", "v"])", {"[4, 3]", "[4]"});
  check(R"("op": "add", "in": ["x", "i"])", {"f32", "i32"});
  check(R"("op": "add", "in": ["x", "p"])", {"device 1", "copy", "redistribute"});
  check(R"("op": "where", "in": ["x", "x", "x"])", {"condition"});
  check(R"("op": "cast", "in": ["x"])", {"\"dtype\" is missing"});
  check(R"("op": "sum", "in": ["x"], "axis": 0)", {"axis", "\"axes\""});
  check(R"("op": "sum", "in": ["x"], "axes": 0)", {"axes", "a list"});
  check(R"("op": "sum", "in": ["x"], "axes": [0, -2])", {"twice"});
  check(R"("op": "mean", "in": ["i"])", {"i32"});
  check(R"("op": "max", "in": ["none"])", {"no elements"});
  check(R"("op": "matmul", "in": ["x", "x"])", {"3 and 4"});
  check(R"("op": "matmul", "in": ["v", "x"], "transpose_a": true)", {"vector"});
  check(R"("op": "softmax", "in": ["x", "b"])", {"mask", "[2, 4, 3]"});
  check(R"("op": "softmax", "in": ["x"], "causal": "left")", {"left", "top_left, bottom_right"});
  check(R"("op": "rms_norm", "in": ["x", "v"])", {"gamma", "[4]", "3"});
  check(R"("op": "layer_norm", "in": ["x", "p", "i"])", {"beta", "i32"});
  check(R"("op": "clip_loss", "in": ["x", "x", "v"])", {"scale", "[4]"});
  check(R"("op": "cross_entropy", "in": ["x", "i"])", {"[4, 3]", "[3]"});
  check(R"("op": "reshape", "in": ["x"], "shape": [5, -1])", {"12 elements"});
  check(R"("op": "reshape", "in": ["x"], "shape": [-1, -1])", {"more than one"});
  check(R"("op": "transpose", "in": ["x"], "perm": [0, 0])", {"[0, 0]"});
  check(R"("op": "slice", "in": ["x"], "axis": 2)", {"axis 2", "-2 to 1"});
  check(R"("op": "concat", "in": ["x", "v"], "axis": 0)", {"[4, 3]", "[4]"});
  check(R"("op": "gather", "in": ["x", "v"])", {"ids", "f32"});
  check(R"("op": "all_gather", "in": ["x"])", {"not pinned"});
  check(R"("op": "all_gather", "in": ["p", "p"])", {"2 outputs"});
  check(R"("op": "copy", "in": ["x"], "device": 7)", {"device 7"});
  check(R"("op": "constant", "value": [[1, 2], [3]])", {"a list of 2"});
  check(R"("op": "constant", "value": 9223372036854775808, "dtype": "i64")", {"does not fit"});
  check(R"("op": "constant", "value": 300, "dtype": "u8")", {"300", "u8"});
  check(R"("op": "grad", "of": ["s"], "seed": ["x"], "wrt": ["v"])", {"seed", "[4, 3]"});
  check(R"("op": "grad", "of": ["dv"], "seed": ["v"], "wrt": ["v"])",
        {"s (softmax)", "no gradient"});
}

}  // namespace
}  // namespace plait::test
