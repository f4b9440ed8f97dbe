// The library's errors name a setting as C++ spells it. They do so in the message, because only
// that reaches other processes and callers in C. The command line and the server translate it.
#pragma once

#include <string>
#include <string_view>

#include <absl/strings/str_replace.h>

namespace plait::serve {

// Returns `message` with each setting of the library replaced by the flag that sets it.
inline std::string WithFlagNames(std::string_view message) {
  return absl::StrReplaceAll(message, {{"(SessionOptions::dims)", "(--dim NAME=N)"},
                                       {"(SessionOptions::max_memory)", "(--max-memory)"},
                                       {"(BatcherOptions::budget)", "(--max-memory)"},
                                       {"(CudaOptions::*_sm_margin)", "(--sm-margin)"},
                                       {"(Graph::SetMeshAxis)", "(--mesh dp=2,tp=2)"},
                                       {"(Graph::SetWeights)", "(--weights)"}});
}

}  // namespace plait::serve
