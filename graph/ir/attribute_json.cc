#include "plait/graph/ir/attribute_json.h"

#include <cmath>
#include <new>

#include <nlohmann/json.hpp>

namespace plait::internal {
namespace {

OrderedJson ValueJson(bool value) { return value; }
OrderedJson ValueJson(int64_t value) { return value; }
OrderedJson ValueJson(const std::string& name) { return name; }
OrderedJson ValueJson(DType dtype) { return Name(dtype); }
OrderedJson ValueJson(const Placement& placement) { return ToJson(placement); }
OrderedJson ValueJson(const Tensor& literal) { return ToJson(literal); }

OrderedJson ValueJson(const Dim& dim) {
  return dim.named() ? OrderedJson(dim.name) : OrderedJson(dim.size);
}

// JSON has no numbers for infinity and NaN, so they are strings.
OrderedJson ValueJson(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "nan" : value > 0 ? "inf" : "-inf";
}

template <class Item>
OrderedJson ListJson(int64_t count, const Item& item) {
  OrderedJson::array_t list;
  list.reserve(count);
  for (int64_t i = 0; i < count; ++i) list.push_back(item(i));
  return list;
}

template <class T>
OrderedJson ValueJson(const std::vector<T>& values) {
  return ListJson(std::ssize(values), [&](int64_t i) { return ValueJson(values[i]); });
}

template <class T>
OrderedJson ValueJson(const std::optional<T>& value) {
  return value ? ValueJson(*value) : OrderedJson();
}

template <class T>
OrderedJson ValueJson(const std::map<std::string, T>& values) {
  OrderedJson::object_t object;
  for (const auto& [name, value] : values) object[name] = ValueJson(value);
  return object;
}

// Consumes `values`, and nests them in lists as `shape` says.
template <class T>
OrderedJson NestedJson(std::span<const int64_t> shape, const T*& values) {
  if (shape.empty()) return ValueJson(*values++);
  return ListJson(shape[0], [&](int64_t /*i*/) { return NestedJson(shape.subspan(1), values); });
}

template <class T>
OrderedJson LiteralJson(const Tensor& literal) {
  const absl::StatusOr<Tensor> converted = Cast(literal, DTypeOf<T>());
  if (!converted.ok()) throw std::bad_alloc();
  const T* values = converted->data<T>();
  return NestedJson(literal.shape(), values);
}

struct FieldJson {
  template <class T>
  OrderedJson operator()(const T* field) const {
    return ValueJson(*field);
  }
  OrderedJson operator()(const Choice& choice) const {
    const std::string_view name = choice.names[*choice.value];
    return name == "true" || name == "false" ? OrderedJson(name == "true") : OrderedJson(name);
  }
};

}  // namespace

OrderedJson ToJson(const Attribute& attribute) { return std::visit(FieldJson{}, attribute.field); }

OrderedJson ToJson(const std::vector<Dim>& shape) { return ValueJson(shape); }

OrderedJson ToJson(const Placement& placement) {
  if (placement.device) return *placement.device;
  OrderedJson::object_t axes;
  axes.reserve(placement.axes.size());
  for (const auto& [name, how] : placement.axes) {
    const auto* shard = std::get_if<Shard>(&how);
    OrderedJson& axis = axes[name] =
        shard != nullptr ? OrderedJson::object() : OrderedJson("partial");
    if (shard == nullptr) continue;
    axis["shard"] = shard->axis;
    if (shard->unit != 1) axis["unit"] = shard->unit;
    if (!shard->sizes.empty()) axis["sizes"] = shard->sizes;
  }
  return axes;
}

OrderedJson ToJson(const Tensor& literal) {
  return IsFloat(literal.dtype()) ? LiteralJson<double>(literal) : LiteralJson<int64_t>(literal);
}

std::string Format(const Attribute& attribute) { return FormatJson(ToJson(attribute)); }
std::string Format(const std::vector<Dim>& shape) { return FormatJson(ToJson(shape)); }

}  // namespace plait::internal
