#include <numeric>
#include <string>

#include <catch2/catch_test_macros.hpp>

#include "plait/runtime/io/file.h"
#include "plait/tests/support/checks.h"
#include "plait/tests/support/file_bytes.h"

namespace plait::test {
namespace {

using namespace std::string_literals;

absl::StatusOr<Tensor> ReadBack(const std::string& contents, const std::string& name = "") {
  const ScratchFolder folder;
  const absl::StatusOr<TensorFile> file = TensorFile::Open(folder.Write("stored", contents));
  return file.ok() ? file->Read(name) : file.status();
}

TEST_CASE(".npy files are read by their flags") {
  for (const char version : {'\1', '\2', '\3'}) {
    const std::string header = "{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n";
    CheckClose(Ok(ReadBack(Npy(version, header, "\0\1\0\2\0\3\0\4\0\5\1\0"s))),
               {{2, 3}, {1, 3, 5, 2, 4, 256}}, 0);
  }
  CheckClose(Ok(ReadBack(Npy(1, "{'descr':'|u1','fortran_order':False,'shape':()}", "\7"))),
             {{}, {7}}, 0);
  CheckClose(Ok(ReadBack(Npy(1, "{'descr':'|b1','fortran_order':False,'shape':(1L,)}", "\1"))),
             {{1}, {1}}, 0);
  CheckClose(Ok(ReadBack(Npy(1, "{'descr':'<f8','fortran_order':False,'shape':(0, 3)}", ""))),
             {{0, 3}, {}}, 0);
}

TEST_CASE(".npz files are read stored or compressed, with or without ZIP64") {
  std::string counting;
  Array expected{{100000}};
  for (int i = 0; i < expected.shape[0]; ++i) {
    counting += static_cast<char>(i * 7 % 251);
    expected.values.push_back(i * 7 % 251);
  }
  const std::vector<std::pair<std::string, std::string>> entries = {
      {"层/w 1.npy", Npy(1, "{'descr':'|u1','fortran_order':False,'shape':(100000,)}", counting)},
      {"none.npy", Npy(2, "{'descr':'<f8','fortran_order':False,'shape':(0, 3)}", "")},
      {"words.npy", Npy(1, "{'descr':'|O','fortran_order':False,'shape':()}", "\x80\2")}};
  for (const bool deflate : {false, true}) {
    for (const bool zip64 : {false, true}) {
      std::string archive = Zip(entries, {deflate, zip64});
      CheckClose(Ok(ReadBack(archive, "层/w 1")), expected, 0);
      CheckClose(Ok(ReadBack(archive, "none")), {{0, 3}, {}}, 0);
      CheckError(ReadBack(archive, "words").status(), {"stored", "words", "pickled"});
      CheckError(ReadBack(archive.substr(0, archive.size() / 2)).status(), {"truncated"});
      archive[300] ^= 1;
      CheckError(ReadBack(archive, "层/w 1").status(), {"stored", "层/w 1", "damaged"});
    }
  }
}

TEST_CASE("a safetensors file may start as a pickle does, or be a link among links") {
  std::string header = R"({"x":{"dtype":"U8","shape":[],"data_offsets":[0,1]}})";
  header.resize(0x0280, ' ');
  const ScratchFolder folder;
  for (const char* name : {"blobs", "snap shot"}) std::filesystem::create_directory(folder / name);
  folder.Write("blobs/1", Safetensors(header, "\7"));
  folder.Write("blobs/2", R"({"weight_map": {"x": "part 1.safetensors"}})");
  std::filesystem::create_symlink("../blobs/1", folder / "snap shot/part 1.safetensors");
  std::filesystem::create_symlink("../blobs/2", folder / "snap shot/m.index.json");
  CheckClose(Ok(Ok(TensorFile::Open(folder / "snap shot/m.index.json")).Read("x")), {{}, {7}}, 0);
}

TEST_CASE("safetensors need be neither aligned nor full") {
  const std::string contents = Safetensors(
      R"({"__metadata__":{},"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},)"
      R"("b":{"dtype":"F32","shape":[1],"data_offsets":[1,5]},"c":{"dtype":"F32","shape":[0],"data_offsets":[5,5]},)"
      R"("d":{"dtype":"I64","shape":[2,0],"data_offsets":[5,5]},"e":{"dtype":"F8_E4M3","shape":[],"data_offsets":[5,6]}})",
      "\7\0\0\xC0\x3F\1"s);
  CheckClose(Ok(ReadBack(contents, "b")), {{1}, {1.5}}, 0);
  CheckClose(Ok(ReadBack(contents, "d")), {{2, 0}, {}}, 0);
  CheckError(ReadBack(contents, "e").status(), {"stored", "F8_E4M3"});
}

TEST_CASE("a sharded checkpoint follows its index") {
  const ScratchFolder folder;
  Ok(SaveSafetensors(folder / "a.safetensors", {{"w", Array{{}, {1}}.ToTensor()}}));
  Ok(SaveSafetensors(folder / "b.safetensors",
                     {{"w", Array{{}, {2}}.ToTensor()}, {"v", Array{{}, {3}}.ToTensor()}}));
  const TensorFile index = Ok(TensorFile::Open(folder.Write(
      "m.index.json", R"({"weight_map": {"w": "a.safetensors", "v": "b.safetensors"}})")));
  CheckClose(Ok(index.Read("w")), {{}, {1}});
  CheckClose(Ok(index.Read("v")), {{}, {3}});
  CheckError(
      TensorFile::Open(folder.Write("n.index.json", R"({"weight_map": {"w": "gone.safetensors"}})"))
          .status(),
      {"gone.safetensors"});
  CheckError(TensorFile::Open(folder / "a.safetensors\0.old"s).status(), {"zero byte"});
  folder.Write("b.safetensors", "version https://git-lfs.github.com/spec/v1\n");
  CheckError(TensorFile::Open(folder / "m.index.json").status(), {"b.safetensors", "Git LFS"});
}

TEST_CASE("a file that holds no tensors is called what it is") {
  const std::string one_float = R"({"x":{"dtype":"F32","shape":[1],"data_offsets":[0,4]}})";
  CheckError(ReadBack("").status(), {"stored", "empty"});
  CheckError(ReadBack("version https://git-lfs.github.com/spec/v1\n").status(), {"Git LFS"});
  CheckError(ReadBack("\x80\x02pickled").status(), {"pickle"});
  CheckError(ReadBack("<html>Not found</html>").status(), {"web page"});
  CheckError(ReadBack("some other kind of file").status(), {"neither"});
  CheckError(ReadBack(std::string(4096, '\0')).status(), {"zeros", "download"});
  CheckError(ReadBack("\x1F\x8B\x08 and so on").status(), {"gzip"});
  CheckError(ReadBack(Zip({{"model/data.pkl", "\x80\2"}})).status(), {"PyTorch", "pickle"});
  CheckError(ReadBack(Zip({{"notes.txt", ""}})).status(), {"no .npy files"});
  CheckError(ReadBack(Safetensors(one_float, "").substr(0, 20)).status(), {"truncated"});
  CheckError(ReadBack(Safetensors(one_float, "ab"), "x").status(), {"truncated"});
  CheckError(
      ReadBack(Safetensors(R"({"x":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}})", "abcd"),
               "x")
          .status(),
      {"8 bytes, not 4"});
  CheckError(
      ReadBack(Npy(1, "{'descr':'<f4','fortran_order':False,'shape':(9,)}", "abcd")).status(),
      {"truncated"});
  CheckError(ReadBack(Npy(1, "{'descr':'|O','fortran_order':False,'shape':()}", "")).status(),
             {"pickled"});
}

TEST_CASE("safetensors whose tensors share bytes are refused") {
  const auto read_beside = [](int begin, int end) {
    const std::string header = R"({"x":{"dtype":"U8","shape":[4],"data_offsets":[2,6]},)"
                               R"("y":{"dtype":"U8","shape":[)" +
                               std::to_string(end - begin) + R"(],"data_offsets":[)" +
                               std::to_string(begin) + "," + std::to_string(end) + "]}}";
    return ReadBack(Safetensors(header, "abcdefgh"), "x").status();
  };
  for (const auto& [begin, end] : {std::pair{2, 6}, {0, 3}, {5, 8}, {3, 4}, {0, 8}}) {
    CheckError(read_beside(begin, end), {"stored", "\"x\"", "\"y\"", "overlap"});
  }
  for (const auto& [begin, end] : {std::pair{0, 2}, {6, 8}, {2, 2}}) Ok(read_beside(begin, end));
}

TEST_CASE("saved tensors read back bit for bit, whatever their names") {
  const ScratchFolder folder;
  TensorMap tensors;
  for (const DType dtype :
       {DType::kF32, DType::kF16, DType::kI64, DType::kI32, DType::kU8, DType::kBool}) {
    tensors["../\"名\" " + std::string(Name(dtype))] =
        Ok(Random({3, 5}, 1, 0, 2).ToTensor(dtype).Slice(1, 1, 4));
  }
  Ok(SaveSafetensors(folder / "all.safetensors", tensors));
  Ok(SaveNpyFolder(folder / "each", tensors));
  for (const auto& [name, tensor] : tensors) {
    CHECK(SameBits(Ok(Ok(TensorFile::Open(folder / "all.safetensors")).Read(name)), tensor));
    CHECK(SameBits(
        Ok(Ok(TensorFile::Open(folder / ("each/..%2f" + name.substr(3) + ".npy"))).Read("")),
        tensor));
  }
  CHECK(folder.entries() == 2);
}

TEST_CASE("only the parts of a tensor that are needed are read, and they outlast the file") {
  constexpr int64_t kWidth = 10000;
  const ScratchFolder folder;
  const auto value = [](int64_t row, int64_t column) {
    return static_cast<double>(1 + row * kWidth + column);
  };
  std::vector<float> values(4 * kWidth);
  std::iota(values.begin(), values.end(), 1.0F);
  Ok(SaveSafetensors(folder / "x", {{"x", Ok(Tensor::Of({4, kWidth}, values))}}));
  const TensorFile file = Ok(TensorFile::Open(folder / "x"));
  using internal::Box;
  const std::set<Box> parts = {Box{{0, 5}, {2, 3}}, Box{{2, 0}, {1, kWidth}},
                               Box{{1, 0}, {0, kWidth}}};
  const Tensor rows = Ok(file.ReadRows("x", 1, 4, parts));
  std::filesystem::resize_file(folder / "x", 100);
  CheckClose(rows,
             Array::Tabulate({3, kWidth},
                             [&](const Index& i) {
                               const bool needed = i[0] == 2 || (i[1] >= 5 && i[1] < 8);
                               return needed ? value(i[0] + 1, i[1]) : 0.0;
                             }),
             0);
  CheckError(file.Read("x", parts).status(), {"cut short"}, absl::StatusCode::kDataLoss);
}

TEST_CASE("a writer refuses a slice that does not fit, and a tensor that is not complete") {
  const ScratchFolder folder;
  TensorWriter writer =
      Ok(TensorWriter::Safetensors(folder / "out", {{"x", {DType::kF32, {2, 2}}}}));
  const Tensor column = Ok(Tensor::Of<float>({2, 1}, {1, 2}));
  CheckError(writer.Append("x", column, 0), {"[2, 1] is not the next slice of [2, 2]"});
  Ok(writer.Append("x", column, 1));
  CheckError(std::move(writer).Commit(), {"x: it is not complete"});
  CHECK(folder.entries() == 0);
}

TEST_CASE("a failed save leaves the old file and nothing else") {
  const ScratchFolder folder;
  CheckError(SaveSafetensors(folder.Write("out.safetensors", "old"), {{"__metadata__", Tensor()}}),
             {"out.safetensors"});
  CheckError(SaveNpyFolder(folder / "new", {{"a", Tensor()}, {std::string(300, 'b'), Tensor()}}),
             {"too long"});
  CHECK(folder.Read("out.safetensors") == "old");
  CHECK(folder.entries() == 1);
}

TEST_CASE("files that are committed together give way if one of them cannot") {
  const ScratchFolder folder;
  folder.Write("old", "before");
  std::vector<std::unique_ptr<internal::OutputFile>> files;
  for (const char* name : {"old", "new", "blocked"}) {
    files.push_back(Ok(internal::OutputFile::Create(folder / name)));
    Ok(files.back()->Append("after"));
  }
  std::filesystem::create_directory(folder / "blocked");
  CheckError(internal::OutputFile::CommitAll(files), {"cannot write"});
  files.clear();
  CHECK(folder.Read("old") == "before");
  CHECK(folder.entries() == 2);
}

}  // namespace
}  // namespace plait::test
