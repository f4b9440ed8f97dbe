// Refers to the caller's own memory, as an input or an output of a run.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "plait/runtime/tensor/tensor.h"

namespace plait {

// The tensors must have the var's own type, and may have any strides. A tensor on a GPU comes from
// `Tensor::Borrow`, and serves only to describe the memory.
class TensorRef {
 public:
  // Stands for an output that Plait is to allocate.
  TensorRef() = default;

  // Refers to the whole tensor, on the host or on one of the session's GPUs.
  TensorRef(Tensor whole, std::string device = "cpu")  // NOLINT(google-explicit-constructor)
      : device_(std::move(device)) {
    tensors_.push_back(std::move(whole));
  }

  // Takes a piece for each mesh position, on that position's device, as `Session::Explain` gives
  // their shapes. A position that has none, or is in another process, takes `Tensor()`. The pieces
  // of a partial half var are f32.
  static TensorRef InPieces(Shape whole, std::vector<Tensor> pieces) {
    TensorRef ref;
    ref.shape_ = std::move(whole);
    ref.tensors_ = std::move(pieces);
    return ref;
  }

  // Takes a piece for each of this process's positions, without the shape of the whole. An input's
  // pieces are cut along the axes that its placement names, in any sizes. Along the mesh axes in
  // `partial`, they are terms that add up to the input.
  static TensorRef OwnPieces(std::vector<Tensor> pieces, std::vector<std::string> partial = {}) {
    TensorRef ref = InPieces({}, std::move(pieces));
    ref.partial_ = std::move(partial);
    return ref;
  }

  const Shape& shape() const { return device_.empty() ? shape_ : tensors_[0].shape(); }
  const std::string& device() const { return device_; }  // It is empty for pieces.
  const std::vector<Tensor>& tensors() const { return tensors_; }
  // It is set only for `OwnPieces`.
  const std::optional<std::vector<std::string>>& partial() const { return partial_; }

 private:
  Shape shape_;  // It is set only for pieces.
  std::string device_;
  std::vector<Tensor> tensors_;
  std::optional<std::vector<std::string>> partial_;
};

using TensorRefs = std::map<std::string, TensorRef, std::less<>>;

}  // namespace plait
