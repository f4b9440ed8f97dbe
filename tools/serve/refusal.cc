#include "plait/tools/serve/refusal.h"

#include "plait/plait.h"
#include "plait/tools/serve/document.h"
#include "plait/tools/serve/flag_names.h"

namespace plait::serve {
namespace {

int CodeOf(const absl::Status& status) {
  if (IsOutOfMemory(status)) return 503;
  if (absl::IsInvalidArgument(status) || absl::IsResourceExhausted(status)) return 400;
  if (absl::IsCancelled(status)) return kAbandoned;
  return absl::IsDeadlineExceeded(status) ? 504 : 500;
}

}  // namespace

Refusal::Refusal(const absl::Status& status)
    : Refusal(CodeOf(status), WithFlagNames(status.message())) {}

std::string Refusal::ToJson() const { return Dump({{"error", what()}}); }

}  // namespace plait::serve
