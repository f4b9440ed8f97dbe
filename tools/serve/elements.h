// A tensor's elements as the text of a JSON list.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "plait/plait.h"

namespace plait::serve {

// With its comma, the text of an element is at most this long.
inline constexpr int64_t kLongestElement = 21;

// Returns the protocol's name for a dtype, such as "FP32".
std::string_view Datatype(DType dtype);

// Returns how many elements a list has, if it is well formed.
int64_t CountElements(std::string_view list);

// Reads a list that is flat, or nested as the shape is.
Tensor ReadElements(std::string_view list, DType dtype, const Shape& shape);

// Appends some elements of a dense tensor, with a comma before each but the tensor's first.
void AppendElements(std::string& text, const Tensor& tensor, int64_t begin, int64_t end);

}  // namespace plait::serve
