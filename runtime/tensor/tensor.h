// Tensors in host memory: what goes into a run and what comes out.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include "plait/runtime/base/layout.h"

namespace plait {

// A tensor is a strided view of elements, which its copies share. By default it has shape [0].
class Tensor {
 public:
  Tensor() = default;

  // The result is dense and uninitialised.
  static absl::StatusOr<Tensor> Allocate(DType dtype, Shape shape);

  // Returns a view of the caller's memory, which must outlive it. `strides` count elements. Without
  // them, the elements are dense and row-major.
  static absl::StatusOr<Tensor> Borrow(void* data, DType dtype, Shape shape, Shape strides = {});

  // Takes `values`, in row-major order.
  template <class T>
  static absl::StatusOr<Tensor> Of(Shape shape, std::vector<T> values) {
    const auto owner = std::make_shared<std::vector<T>>(std::move(values));
    return Adopt({owner, owner->data()}, std::ssize(*owner), DTypeOf<T>(), std::move(shape));
  }

  DType dtype() const { return layout_.dtype; }
  const Shape& shape() const { return layout_.shape; }
  const Shape& strides() const { return layout_.strides; }
  int64_t size() const { return layout_.size(); }
  bool dense() const { return layout_.IsDense(); }

  // Returns the address of the first element.
  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(base_.get()) +
                                layout_.offset * SizeOf(dtype()));
  }

  // Returns a view of the indices from `begin` up to `end` along `axis`.
  absl::StatusOr<Tensor> Slice(int axis, int64_t begin, int64_t end) const;

  // Returns a dense tensor of `dtype`, which is this one if it already is that. A float is
  // rounded to another float type. Any other change of a value is an error.
  absl::StatusOr<Tensor> To(DType dtype) const;

  // Returns the elements in row-major order, converted as by `To`.
  template <class T>
  absl::StatusOr<std::vector<T>> Values() const {
    const absl::StatusOr<Tensor> all = To(DTypeOf<T>());
    if (!all.ok()) return all.status();
    return std::vector<T>(all->data<T>(), all->data<T>() + size());
  }

  // These three are internal.
  const internal::Layout& layout() const { return layout_; }
  static Tensor Share(std::shared_ptr<void> memory, internal::Layout layout) {
    return {std::move(memory), std::move(layout)};
  }
  Tensor View(internal::Layout layout) const { return {base_, std::move(layout)}; }

 private:
  Tensor(std::shared_ptr<void> base, internal::Layout layout)
      : base_(std::move(base)), layout_(std::move(layout)) {}

  static absl::StatusOr<Tensor> Adopt(std::shared_ptr<void> base, int64_t count, DType dtype,
                                      Shape shape);

  std::shared_ptr<void> base_;
  internal::Layout layout_{DType::kF32, {0}, {1}};
};

using TensorMap = std::map<std::string, Tensor, std::less<>>;

namespace internal {

// Writes `from` into `to`, which has its shape, converting as the `cast` operator does.
void CopyElements(const Tensor& from, const Tensor& to);

// Returns a dense copy, converted as the `cast` operator does.
absl::StatusOr<Tensor> Cast(const Tensor& tensor, DType dtype);

}  // namespace internal
}  // namespace plait
