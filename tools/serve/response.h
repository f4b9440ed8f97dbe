// Writes the body of an answer to an inference request.
#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>

#include "plait/tools/serve/exchange.h"
#include "plait/tools/serve/request.h"

namespace plait::serve {

// The body is made a piece at a time, as the client takes it, so an answer that waits to be read
// holds little besides its tensors.
class AnswerBody {
 public:
  AnswerBody(const std::string& model, const Inference& inference, const TensorMap& outputs);

  // Returns how many elements go as JSON.
  int64_t text_elements() const;

  // Formats those elements to find the body's length. Unless their text is kept, they are formatted
  // again as they are sent.
  ResponseHead Measure(bool keep_text);

  bool done() const { return parts_.empty(); }
  // The piece is valid until the next call.
  std::string_view Next();

 private:
  // A part is some text, and then any elements of a tensor.
  struct Part {
    std::string text;
    Tensor tensor;
    bool binary = false;
  };

  std::deque<Part> parts_;
  int64_t sent_ = 0;  // It counts the first part's elements.
  std::string piece_;
  Tensor lent_;
};

}  // namespace plait::serve
