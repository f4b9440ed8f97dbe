#include "plait/tools/serve/elements.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <cstring>
#include <type_traits>

#include <absl/strings/numbers.h>

#include "plait/tools/serve/document.h"
#include "plait/tools/serve/refusal.h"

namespace plait::serve {
namespace {

// Returns a view of some of a dense tensor's elements.
Tensor Stretch(const Tensor& tensor, int64_t begin, int64_t end) {
  return ValueOrRefuse(Tensor::Borrow(tensor.data() + begin * SizeOf(tensor.dtype()),
                                      tensor.dtype(), {end - begin}));
}

bool IsSpace(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

template <class Number>
bool ParseWhole(std::string_view word, Number& value) {
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  return error == std::errc() && end == word.data() + word.size();
}

// Reads numbers as `Wide`, and converts a batch of them at a time to the tensor's dtype.
template <class Wide>
class ListReader {
 public:
  ListReader(std::string_view list, Tensor tensor) : rest_(list), tensor_(std::move(tensor)) {}

  Tensor Read() && {
    Take('[');
    ReadList(0);
    Flush();
    if (nesting_.size() > 1 && nesting_ != tensor_.shape()) {
      throw BadRequest("\"data\" nests as ", ToString(nesting_), " but the shape is ",
                       ToString(tensor_.shape()));
    }
    if (stored_ != tensor_.size()) throw Malformed();
    return std::move(tensor_);
  }

 private:
  static constexpr size_t kDeepest = 16, kBatch = 4096;

  static Refusal Malformed() { return BadRequest("the list is not JSON"); }
  static Refusal Uneven() {
    return BadRequest("the lists in \"data\" are uneven, or nest too deep");
  }

  bool Take(char wanted) {
    while (!rest_.empty() && IsSpace(rest_.front())) rest_.remove_prefix(1);
    if (!rest_.starts_with(wanted)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  // The opening bracket has been read.
  void ReadList(size_t depth) {
    if (depth == nesting_.size()) {
      if (has_elements_ || depth == kDeepest) throw Uneven();
      nesting_.push_back(-1);
    }
    int64_t length = 0;
    for (; !Take(']'); ++length) {
      if (length > 0 && !Take(',')) throw Malformed();
      if (Take('[')) {
        ReadList(depth + 1);
      } else {
        if (depth + 1 != nesting_.size()) throw Uneven();
        ReadElement();
      }
    }
    if (nesting_[depth] >= 0 && nesting_[depth] != length) throw Uneven();
    nesting_[depth] = length;
  }

  void ReadElement() {
    size_t end = 0;
    while (end < rest_.size() && rest_[end] != ',' && rest_[end] != ']' && !IsSpace(rest_[end])) {
      ++end;
    }
    const std::string_view word = rest_.substr(0, end);
    rest_.remove_prefix(end);
    Wide value = 0;
    if (!ParseWhole(word, value)) value = Unusual(word);
    has_elements_ = true;
    batch_.push_back(value);
    if (batch_.size() == kBatch) Flush();
  }

  Wide Unusual(std::string_view word) const {
    const bool is_bool = word == "true" || word == "false";
    if (is_bool && tensor_.dtype() == DType::kBool) return word == "true" ? 1 : 0;
    if (word == R"("NaN")" || word == R"("Infinity")" || word == R"("-Infinity")") {
      word = word.substr(1, word.size() - 2);
    }
    // This rounds a number that is past the range of a double.
    double value = 0;
    const bool is_number = absl::SimpleAtod(word, &value);
    if (is_number && std::is_floating_point_v<Wide>) return static_cast<Wide>(value);
    if (word.empty()) throw Malformed();
    const std::string_view shown = word.substr(0, 40);
    if (!is_number && !is_bool) throw BadRequest("the list must hold numbers, not ", shown);
    throw BadRequest("the value ", shown, " is not ", Datatype(tensor_.dtype()));
  }

  void Flush() {
    const int64_t count = std::ssize(batch_);
    if (count == 0) return;
    if (count > tensor_.size() - stored_) throw Malformed();
    const Tensor wide = ValueOrRefuse(Tensor::Borrow(batch_.data(), DTypeOf<Wide>(), {count}));
    const int64_t size = SizeOf(tensor_.dtype());
    std::memcpy(tensor_.data() + stored_ * size, ValueOrRefuse(wide.To(tensor_.dtype())).data(),
                count * size);
    stored_ += count;
    batch_.clear();
  }

  std::string_view rest_;
  Tensor tensor_;
  std::vector<Wide> batch_;
  int64_t stored_ = 0;
  Shape nesting_;  // This is the length of the lists at each depth.
  bool has_elements_ = false;
};

template <class Number>
void AppendDigits(std::string& text, Number value) {
  std::array<char, kLongestElement> digits;
  text.append(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
}

void AppendNumber(std::string& text, int64_t value) { AppendDigits(text, value); }
void AppendNumber(std::string& text, uint8_t value) { text += value != 0 ? "true" : "false"; }

// JSON has no number that is not finite, so those are spelled as Protocol Buffers spells them.
void AppendNumber(std::string& text, float value) {
  if (std::isnan(value)) {
    text += R"("NaN")";
  } else if (std::isinf(value)) {
    text += value > 0 ? R"("Infinity")" : R"("-Infinity")";
  } else if (value == 0 && std::signbit(value)) {
    text += "-0.0";
  } else {
    AppendDigits(text, value);
  }
}

template <class T>
void AppendAs(std::string& text, const Tensor& elements, bool first) {
  const Tensor values = ValueOrRefuse(elements.To(DTypeOf<T>()));
  for (const T value : std::span(values.data<T>(), values.size())) {
    if (!std::exchange(first, false)) text += ',';
    AppendNumber(text, value);
  }
}

}  // namespace

std::string_view Datatype(DType dtype) {
  // These are in the order of the enum.
  constexpr std::array kNames = {"FP32", "FP16", "BF16", "INT64", "INT32", "UINT8", "BOOL"};
  return kNames.at(static_cast<size_t>(dtype));
}

int64_t CountElements(std::string_view list) {
  if (list.find_first_not_of("[], \n\r\t") == std::string_view::npos) return 0;
  return std::ranges::count(list, ',') + 1;
}

Tensor ReadElements(std::string_view list, DType dtype, const Shape& shape) {
  Tensor tensor = ValueOrRefuse(Tensor::Allocate(dtype, shape));
  if (IsFloat(dtype)) return ListReader<double>(list, std::move(tensor)).Read();
  return ListReader<int64_t>(list, std::move(tensor)).Read();
}

void AppendElements(std::string& text, const Tensor& tensor, int64_t begin, int64_t end) {
  const auto append = IsFloat(tensor.dtype())          ? AppendAs<float>
                      : tensor.dtype() == DType::kBool ? AppendAs<uint8_t>
                                                       : AppendAs<int64_t>;
  append(text, Stretch(tensor, begin, end), begin == 0);
}

}  // namespace plait::serve
