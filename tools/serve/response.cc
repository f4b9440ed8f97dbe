#include "plait/tools/serve/response.h"

#include <algorithm>
#include <utility>

#include "plait/tools/serve/document.h"
#include "plait/tools/serve/elements.h"

namespace plait::serve {
namespace {

// A piece takes about a tenth of a millisecond to format, so other connections hardly wait.
constexpr int64_t kPieceBytes = 16 << 10;
constexpr int64_t kElementsAtOnce = 512;

std::string_view BytesOf(const Tensor& tensor) {
  return {tensor.data<char>(), static_cast<size_t>(tensor.size() * SizeOf(tensor.dtype()))};
}

// Leaves the object open for more members.
std::string DumpOpen(const Json& object) {
  std::string text = Dump(object);
  text.back() = ',';
  return text;
}

}  // namespace

AnswerBody::AnswerBody(const std::string& model, const Inference& inference,
                       const TensorMap& outputs) {
  Json heading = {{"model_name", model}, {"model_version", "1"}};
  if (inference.id) heading["id"] = *inference.id;
  std::string text = DumpOpen(heading) + R"("outputs":[)";
  std::vector<Part> binaries;
  for (const char* separator = ""; const auto& [name, binary] : inference.outputs) {
    const Tensor tensor = ValueOrRefuse(outputs.at(name).To(outputs.at(name).dtype()));
    text += std::exchange(separator, ",");
    text += DumpOpen(
        {{"name", name}, {"datatype", Datatype(tensor.dtype())}, {"shape", tensor.shape()}});
    if (binary) {
      absl::StrAppend(&text, R"("parameters":{"binary_data_size":)", BytesOf(tensor).size(), "}}");
      binaries.push_back({"", tensor, true});
    } else {
      parts_.push_back({std::exchange(text, "]}") + R"("data":[)", tensor});
    }
  }
  parts_.push_back({text + "]}"});
  parts_.insert(parts_.end(), binaries.begin(), binaries.end());
}

int64_t AnswerBody::text_elements() const {
  int64_t count = 0;
  for (const Part& part : parts_) count += part.binary ? 0 : part.tensor.size();
  return count;
}

ResponseHead AnswerBody::Measure(bool keep_text) {
  int64_t json = 0, binary = 0;
  for (Part& part : parts_) {
    if (part.binary) {
      binary += std::ssize(BytesOf(part.tensor));
      continue;
    }
    const int64_t size = part.tensor.size();
    if (keep_text) part.text.reserve(part.text.size() + size * kLongestElement);
    for (int64_t begin = 0; begin < size; begin += kElementsAtOnce) {
      AppendElements(keep_text ? part.text : piece_, part.tensor, begin,
                     std::min(begin + kElementsAtOnce, size));
      json += std::ssize(piece_);
      piece_.clear();
    }
    json += std::ssize(part.text);
    if (keep_text) part.tensor = {};
  }
  if (!parts_.back().binary) return {.length = json};
  return {.content_type = "application/octet-stream", .length = json + binary, .json_length = json};
}

std::string_view AnswerBody::Next() {
  piece_.clear();
  while (!parts_.empty() && std::ssize(piece_) < kPieceBytes) {
    Part& part = parts_.front();
    const std::string_view bytes = part.binary ? BytesOf(part.tensor) : "";
    // What is long goes out by itself, and is not copied.
    if (std::ssize(part.text) > kPieceBytes || std::ssize(bytes) > kPieceBytes) {
      if (!piece_.empty()) break;
      if (!part.binary) return piece_ = std::exchange(part.text, {});
      lent_ = std::move(part.tensor);
      parts_.pop_front();
      return bytes;
    }
    absl::StrAppend(&piece_, std::exchange(part.text, {}), bytes);
    if (!part.binary && sent_ < part.tensor.size()) {
      const int64_t end = std::min(sent_ + kElementsAtOnce, part.tensor.size());
      AppendElements(piece_, part.tensor, std::exchange(sent_, end), end);
    } else {
      parts_.pop_front();
      sent_ = 0;
    }
  }
  return piece_;
}

}  // namespace plait::serve
