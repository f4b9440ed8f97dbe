// How a request fails. Abseil's macros cannot return from a coroutine, so the server throws.
#pragma once

#include <stdexcept>
#include <string>
#include <utility>

#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

namespace plait::serve {

inline constexpr int kAbandoned = 499;  // This is the code that nginx uses.

// The connection catches a refusal, and sends it with the HTTP status `code`.
class Refusal : public std::runtime_error {
 public:
  template <class... Parts>
  explicit Refusal(int code, const Parts&... parts)
      : std::runtime_error(absl::StrCat(parts...)), code_(code) {}
  explicit Refusal(const absl::Status& status);

  int code() const { return code_; }
  std::string ToJson() const;

 private:
  int code_;
};

template <class... Parts>
Refusal BadRequest(const Parts&... parts) {
  return Refusal(400, parts...);
}

template <class T>
T ValueOrRefuse(absl::StatusOr<T> result) {
  if (!result.ok()) throw Refusal(result.status());
  return *std::move(result);
}

}  // namespace plait::serve
