#include "plait/graph/ir/attribute.h"

#include <array>
#include <charconv>
#include <cmath>

#include "plait/runtime/base/status.h"
#include "plait/runtime/io/json.h"

namespace plait::internal {
namespace {

std::string Text(bool value) { return value ? "true" : "false"; }
std::string Text(int64_t value) { return absl::StrCat(value); }
std::string Text(DType dtype) { return JsonString(Name(dtype)); }
std::string Text(const Dim& dim) { return dim.named() ? JsonString(dim.name) : Text(dim.size); }
std::string Text(const Placement& placement) { return Format(placement); }
std::string Text(const Tensor& literal) { return Format(literal); }

std::string Text(double value) {
  if (std::isnan(value)) return R"("nan")";
  if (std::isinf(value)) return value > 0 ? R"("inf")" : R"("-inf")";
  std::array<char, 32> digits{};
  const std::string text(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

template <class T>
std::string Text(const std::vector<T>& values) {
  std::string text = "[";
  for (const T& value : values) absl::StrAppend(&text, text.size() > 1 ? ", " : "", Text(value));
  return text + "]";
}

template <class T>
std::string Text(const std::optional<T>& value) {
  return value ? Text(*value) : "null";
}

// Consumes `values`, as lists nested by `shape`.
template <class T>
void AppendNested(std::string& text, std::span<const int64_t> shape, const T*& values) {
  if (shape.empty()) {
    text += Text(*values++);
    return;
  }
  text += '[';
  for (int64_t i = 0; i < shape[0]; ++i) {
    if (i > 0) text += ", ";
    AppendNested(text, shape.subspan(1), values);
  }
  text += ']';
}

template <class T>
std::string Nested(const Tensor& literal) {
  const absl::StatusOr<Tensor> converted = Cast(literal, DTypeOf<T>());
  if (!converted.ok()) throw std::bad_alloc();  // As the text itself would.
  std::string text;
  const T* values = converted->data<T>();
  AppendNested(text, literal.shape(), values);
  return text;
}

struct FieldText {
  template <class T>
  std::string operator()(const T* field) const {
    return Text(*field);
  }
  std::string operator()(const Choice& choice) const {
    const std::string_view name = choice.names[*choice.value];
    return name == "true" || name == "false" ? std::string(name) : JsonString(name);
  }
};

}  // namespace

std::string Format(const Attribute& attribute) { return std::visit(FieldText{}, attribute.field); }

std::string Format(const std::vector<Dim>& shape) { return Text(shape); }

std::string Format(const Placement& placement) {
  if (placement.device) return Text(*placement.device);
  std::string text = "{";
  for (const auto& [name, how] : placement.axes) {
    absl::StrAppend(&text, text.size() > 1 ? ", " : "", JsonString(name), ": ");
    if (const auto* shard = std::get_if<Shard>(&how)) {
      absl::StrAppend(&text, R"({"shard": )", shard->axis);
      if (shard->unit != 1) absl::StrAppend(&text, R"(, "unit": )", shard->unit);
      if (!shard->sizes.empty()) absl::StrAppend(&text, R"(, "sizes": )", Text(shard->sizes));
      text += '}';
    } else {
      text += R"("partial")";
    }
  }
  return text + "}";
}

std::string Format(const Tensor& literal) {
  return IsFloat(literal.dtype()) ? Nested<double>(literal) : Nested<int64_t>(literal);
}

std::vector<Dim*> DimsOf(const Attributes& attributes) {
  std::vector<Dim*> dims;
  for (const Attribute& attribute : attributes) {
    if (Dim* const* one = std::get_if<Dim*>(&attribute.field)) dims.push_back(*one);
    if (auto* const* maybe = std::get_if<std::optional<Dim>*>(&attribute.field)) {
      if (std::optional<Dim>& dim = **maybe) dims.push_back(&*dim);
    }
    if (auto* const* many = std::get_if<std::vector<Dim>*>(&attribute.field)) {
      for (Dim& dim : **many) dims.push_back(&dim);
    }
  }
  return dims;
}

absl::StatusOr<Tensor> LiteralAs(DType dtype, const Tensor& literal) {
  return IsFloat(dtype) && dtype != literal.dtype() ? Cast(literal, dtype) : literal.To(dtype);
}

}  // namespace plait::internal
