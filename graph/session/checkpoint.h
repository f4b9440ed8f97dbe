// Fetches and saves the params of a session.
#pragma once

#include "plait/graph/session/engine.h"
#include "plait/graph/session/session.h"

namespace plait::internal {

// See Session::Params, Session::Save and Session::WriteParams. If `loss_scale` is given, it
// gets the scale that belongs to those params, before `write` is called.
absl::StatusOr<TensorMap> FetchParams(Engine& engine, LossScale* loss_scale = nullptr);
absl::Status SaveParams(Engine& engine, const std::string& path, const SaveOptions& options);
absl::Status WriteParams(Engine& engine, const std::string& path, const Session::ParamWriter& write,
                         LossScale* loss_scale = nullptr);

}  // namespace plait::internal
