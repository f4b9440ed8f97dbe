#include "plait/ops/onnx/export.h"

#include <algorithm>
#include <filesystem>
#include <utility>

#include "plait/ops/onnx/refusal.h"
#include "plait/ops/onnx/tensors.h"
#include "plait/runtime/base/library.h"
#include "plait/runtime/io/file.h"
#include "plait/runtime/io/read_files.h"

namespace plait::internal::onnx {
namespace {

void Replace(StoredValue& stored, const Tensor& weight) {
  if (weight.size() != ElementCount(stored.shape)) {
    Refuse(stored.name, " is ", ToString(weight.shape()), ", but the model stores it as ",
           ToString(stored.shape));
  }
  const Tensor converted = Must(Annotate(stored.name, weight.To(DTypeOfCode(stored.type))));
  stored.bytes->assign(converted.data<char>(), converted.layout().bytes());
  stored.external.clear();
}

// Returns the bytes of all the tensors, which are in memory afterwards.
int64_t Fill(std::vector<StoredValue>& values, const TensorMap& weights,
             const std::string& origin) {
  std::map<std::string_view, int> places;
  int64_t bytes = 0;
  for (StoredValue& stored : values) {
    ++places[stored.name];
    if (const auto weight = weights.find(stored.name); weight != weights.end()) {
      Replace(stored, weight->second);
    } else if (!stored.external.empty()) {
      const Tensor raw = BytesOf(stored, origin);
      stored.bytes->assign(raw.data<char>(), raw.layout().bytes());
      stored.external.clear();
    }
    bytes += std::ssize(*stored.bytes);
  }
  for (const auto& [name, weight] : weights) {
    if (places[name] == 1) continue;
    Refuse(name, " is tuned, but ", origin, " has ", places[name] == 0 ? "no" : "more than one",
           " tensor of that name; leave it out of the optimiser's params");
  }
  return bytes;
}

// Small tensors stay in the model, since ONNX's shape inference must be able to read them.
void MoveOut(std::vector<StoredValue>& values, const std::string& location, OutputFile& file) {
  constexpr int64_t kSmall = 1024;
  constexpr int64_t kPage = 4096;  // Readers map the tensors that start on a page.
  int64_t offset = 0;
  for (StoredValue& stored : values) {
    const int64_t length = std::ssize(*stored.bytes);
    if (length <= kSmall) continue;
    Must(file.WriteAt(offset, std::exchange(*stored.bytes, {})));
    stored.external = {
        {"location", location}, {"offset", absl::StrCat(offset)}, {"length", absl::StrCat(length)}};
    offset += CeilDiv(length, kPage) * kPage;
  }
}

void Write(const std::string& original, const TensorMap& weights, const std::string& path) {
  Library part("libplait-onnx.so", "PlaitEditOnnx1");
  const auto edit_model = part.Find<decltype(PlaitEditOnnx1)>("PlaitEditOnnx1");
  Must(Annotate("ONNX models need Plait's optional ONNX part", part.status()));
  const ReadFiles read;
  const auto source = Must(Annotate(original, InputFile::Open(original)));
  std::vector<std::unique_ptr<OutputFile>> files;
  const auto create = [&](const std::string& name) -> OutputFile& {
    const auto is_same = [&](const std::string& other) {
      std::error_code error;
      return std::filesystem::equivalent(name, other, error);
    };
    if (std::ranges::any_of(read.paths(), is_same)) {
      Refuse("it would replace ", name, ", which holds the original model; choose another name");
    }
    return *files.emplace_back(Must(OutputFile::Create(name, OnLink::kReplace)));
  };

  // A refusal is carried past the other library as a status.
  absl::Status status;
  const auto edit = [&](std::vector<StoredValue>& values) {
    constexpr int64_t kMostBytes = (int64_t{1} << 31) - (64 << 20);  // The rest is for the nodes.
    try {
      if (Fill(values, weights, original) > kMostBytes) {
        const std::string data = path + ".data";
        MoveOut(values, std::filesystem::path(data).filename(), create(data));
      }
      create(path);
    } catch (const Refusal& refusal) {
      status = refusal.status;
    }
    return status.ok();
  };
  const auto write = [&](const void* bytes, int count) {
    status = files.back()->Append({static_cast<const char*>(bytes), static_cast<size_t>(count)});
    return status.ok();
  };
  const bool done = edit_model(BytesFrom(source), edit, write);
  Must(status);
  if (!done) Refuse(original, " is no longer an ONNX model");
  Must(OutputFile::CommitAll(files));
}

}  // namespace

absl::Status WriteModel(const std::string& original, const TensorMap& weights,
                        const std::string& path) {
  try {
    Write(original, weights, path);
    return absl::OkStatus();
  } catch (const Refusal& refusal) {
    return refusal.status;
  }
}

}  // namespace plait::internal::onnx
