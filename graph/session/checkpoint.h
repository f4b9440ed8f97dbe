// Fetches and saves the params of a session.
#pragma once

#include "plait/graph/session/engine.h"
#include "plait/graph/session/session.h"

namespace plait::internal {

// See Session::Params and Session::Save.
absl::StatusOr<TensorMap> FetchParams(Engine& engine);
absl::Status SaveParams(Engine& engine, const std::string& path, const SaveOptions& options);

}  // namespace plait::internal
