// Copies between any two layouts of one shape.
#pragma once

#include "plait/runtime/cpu/convert.h"
#include "plait/runtime/cpu/walk.h"

namespace plait::internal::cpu {

// Converts as the `cast` operator does. The pointers point to the first elements.
class StridedCopy {
 public:
  StridedCopy(const Layout& from, const Layout& to);

  int64_t size() const { return walk_.size(); }

  void operator()(const std::byte* from, std::byte* to) const { (*this)(from, to, 0, size()); }
  // Copies the elements from `begin` up to `end`, in row-major order.
  void operator()(const std::byte* from, std::byte* to, int64_t begin, int64_t end) const;

 private:
  Walk walk_;
  Converter convert_;
  bool stream_;
};

}  // namespace plait::internal::cpu
