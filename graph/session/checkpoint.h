// Fetches and saves the params of a session.
#pragma once

#include "plait/graph/session/engine.h"
#include "plait/graph/session/session.h"

namespace plait::internal {

// See Session::Params, Session::Save and Session::WriteParams.
absl::StatusOr<TensorMap> FetchParams(Engine& engine);
absl::Status SaveParams(Engine& engine, const std::string& path, const SaveOptions& options);
absl::Status WriteParams(Engine& engine, const std::string& path,
                         const Session::ParamWriter& write);

}  // namespace plait::internal
