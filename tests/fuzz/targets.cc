#include "plait/tests/fuzz/targets.h"

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <stdexcept>

#include "plait/plait.h"
#include "plait/tests/support/file_bytes.h"

namespace plait::test {
namespace {

using namespace std::string_literals;

void Promise(bool kept, std::string_view what) {
  if (!kept) throw std::logic_error(std::string(what));
}

bool Taken(const absl::Status& status) {
  Promise(status.ok() || ((absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status)) &&
                          !status.message().empty()),
          status.ToString());
  return status.ok();
}

std::string SeedShard() {
  return Safetensors(
      R"({"__metadata__":{"format":"pt"},"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},)"
      R"("b":{"dtype":"BF16","shape":[2,2],"data_offsets":[1,9]},)"
      R"("é":{"dtype":"I64","shape":[2,0],"data_offsets":[9,9]}})",
      "123456789");
}

// The folder holds a shard for indexes to name.
struct FuzzFolder {
  FuzzFolder() {
    Promise(mkdtemp(path.data()) != nullptr, "there is no scratch folder");
    std::ofstream(path + "/shard", std::ios::binary) << SeedShard();
  }
  ~FuzzFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  std::string path = std::filesystem::temp_directory_path() / "plait fuzz XXXXXX";
};

bool ReadTensors(std::string_view bytes) {
  static const FuzzFolder kFolder;
  const std::string path = kFolder.path + "/file.json";
  std::filesystem::remove(path);  // Some file systems flush a file that is overwritten.
  std::ofstream(path, std::ios::binary) << bytes;
  const absl::StatusOr<TensorFile> file = TensorFile::Open(path);
  if (!Taken(file.status())) return false;
  bool all = true;
  for (const std::string& name : file->names()) {
    const absl::StatusOr<Tensor> tensor = file->Read(name);
    all &= Taken(tensor.status());
    if (!tensor.ok()) continue;
    Promise(file->ShapeOf(name).value() == tensor->shape(), "a tensor has two shapes");
    Taken(tensor->To(DType::kF64).status());  // This touches every element.
  }
  return all;
}

bool ReadGraph(std::string_view bytes) {
  const absl::StatusOr<Graph> graph = ParseGraph(bytes);
  if (!Taken(graph.status())) return false;
  const absl::StatusOr<std::string> text = FormatGraph(*graph);
  if (!Taken(text.status())) return false;
  const absl::StatusOr<Graph> again = ParseGraph(*text);
  Promise(again.ok(), "a saved graph does not load: " + again.status().ToString());
  Promise(FormatGraph(*again) == text, "a graph changes when it is saved twice: " + *text);
  return true;
}

constexpr std::string_view kSeedGraph = R"(// A seed.
{"plait": 1, "doc": "é", "mesh": [{"name": "dp", "size": 2}], "dims": {"n": {"max": 9}}, "weights": "w",
"inputs": [{"name": "x", "dtype": "f16", "shape": ["n", 4], "placement": {"dp": {"shard": 0, "unit": 2}}},
  {"name": "\u0069", "dtype": "i64", "shape": [], "device": 1}], /* Params. */
"params": [{"name": "g", "dtype": "f32", "shape": [2, 2], "key": "k", "value": [["-inf", 1e-3], [true, 7]]}],
"nodes": [{"op": "softmax", "in": ["x"], "out": ["p"], "causal": "top_left", "scale": 0.5},
  {"op": "redistribute", "in": ["p"], "out": ["r"], "placement": {"dp": {"shard": 1, "sizes": [4, 0]}}},
  {"op": "reshape", "in": ["r"], "out": ["s"], "shape": ["n", -1]},
  {"op": "constant", "out": ["c"], "value": [[], []], "dtype": "u8"},
  {"op": "sum", "in": ["s"], "out": ["t"], "axes": [0], "dtype": null, "keepdims": true},
  {"op": "grad", "of": ["t"], "wrt": ["x"], "seed": ["t"], "out": ["d"]}],
"outputs": ["t", {"name": "y", "var": "d"}]})";

std::vector<FuzzTarget> MakeFuzzTargets() {
  const std::string npy =
      Npy(1, "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n", "0123456789ab");
  const std::string scalar = Npy(3, "{'descr':'|b1','fortran_order':False,'shape':()}", "\1");
  const std::vector<std::string> json = {"[",
                                         "]",
                                         "{",
                                         "}",
                                         ",",
                                         "\"",
                                         "\\",
                                         "//",
                                         "/*",
                                         "\r",
                                         "null",
                                         "[]",
                                         "{}",
                                         "-1",
                                         "0",
                                         "1e999",
                                         "2.5",
                                         "9223372036854775807",
                                         "18446744073709551615",
                                         "\\u0000",
                                         "\\ud800",
                                         "\"doc\"",
                                         "\"partial\""};
  const std::vector<std::string> binary = {
      "\xFF\xFF\xFF\xFF", "\0\0\0\0"s,      "\xFF\xFF\xFF\x7F", "(", ")", ",", "'", "0", "-1", "f8",
      "4294967296",       "281474976710656"};
  return {
      {"npy", ReadTensors, {npy, scalar}, binary},
      {"npz",
       ReadTensors,
       {Zip({{"a.npy", npy}, {"b.npy", scalar}}), Zip({{"a.npy", npy}}, {.deflate = true}),
        Zip({{"é.npy", npy}, {"notes", ""}}, {.deflate = true, .zip64 = true})},
       binary},
      {"safetensors", ReadTensors, {SeedShard()}, json},
      {"index",
       ReadTensors,
       {R"({"metadata": {"total_size": 9}, "weight_map": {"a": "shard", "é": "./shard"}})"},
       json},
      {"graph",
       ReadGraph,
       {std::string(kSeedGraph),
        Utf16(
            uR"({"plait": 1, "nodes": [{"op": "arange", "out": ["𝑥"], "stop": 3}], "outputs": ["𝑥"]})")},
       json},
  };
}

}  // namespace

std::span<const FuzzTarget> FuzzTargets() {
  static const std::vector<FuzzTarget> kTargets = MakeFuzzTargets();
  return kTargets;
}

}  // namespace plait::test
