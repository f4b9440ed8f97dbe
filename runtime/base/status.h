// Makes and annotates the statuses that every layer returns.
#pragma once

#include <exception>
#include <new>
#include <span>
#include <string>
#include <string_view>

#include <absl/status/status.h>
#include <absl/status/status_macros.h>
#include <absl/status/statusor.h>
#include <absl/strings/str_cat.h>

namespace plait::internal {

// Returns the error for an argument that cannot work.
template <class... Parts>
absl::Status BadInput(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// Returns the error for a request that passes one of Plait's limits, or the machine's.
template <class... Parts>
absl::Status PastLimit(const Parts&... parts) {
  return absl::ResourceExhaustedError(absl::StrCat(parts...));
}

// Returns `status` with "where: " before its message.
absl::Status Annotate(std::string_view where, const absl::Status& status);

template <class T>
absl::StatusOr<T> Annotate(std::string_view where, absl::StatusOr<T> result) {
  if (!result.ok()) return Annotate(where, result.status());
  return result;
}

// Returns an error that says that `name` is no known `kind`, with the nearest and the valid names.
absl::Status UnknownName(std::string_view kind, std::string_view name,
                         std::span<const std::string_view> known);

// Runs `body` and returns what it throws as a status, so that no exception leaves the library.
template <class Body>
auto CatchExceptions(const Body& body) -> decltype(body()) {
  try {
    return body();
  } catch (const std::bad_alloc&) {
    return PastLimit("out of memory");
  } catch (const std::exception& error) {
    return absl::InternalError(error.what());
  }
}

}  // namespace plait::internal
