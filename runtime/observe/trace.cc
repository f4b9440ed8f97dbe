#include "plait/runtime/observe/trace.h"

#include <algorithm>

#include <absl/strings/str_cat.h>

#include "plait/runtime/io/json.h"

namespace plait {

void Trace::Before(const Step& step) {
  const std::scoped_lock lock(mutex_);
  tracks_.resize(std::max<size_t>(tracks_.size(), step.comp_node + 1));
  Span& span =
      tracks_[step.comp_node].emplace_back(std::string(step.kernel), std::string(step.node));
  span.begin = span.end = Clock::now();
}

void Trace::After(const Step& step) {
  const Clock::time_point now = Clock::now();
  const std::scoped_lock lock(mutex_);
  tracks_[step.comp_node].back().end = now;
}

absl::Status Trace::Save(const std::string& path) const {
  const std::scoped_lock lock(mutex_);
  Clock::time_point start = Clock::time_point::max();
  for (const std::vector<Span>& track : tracks_) {
    if (!track.empty()) start = std::min(start, track[0].begin);
  }
  const auto microseconds = [](std::chrono::nanoseconds time) {
    return absl::StrCat(time.count() / 1000, ".", absl::Dec(time.count() % 1000, absl::kZeroPad3));
  };
  std::string text = R"({"traceEvents": [
{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": "plait"}})";
  for (size_t id = 0; id < tracks_.size(); ++id) {
    const std::string track = absl::StrCat(",\n", R"({"pid": 1, "tid": )", id + 1);
    absl::StrAppend(&text, track,
                    R"(, "ph": "M", "name": "thread_name", "args": {"name": "comp node )", id,
                    "\"}}");
    for (const Span& span : tracks_[id]) {
      absl::StrAppend(&text, track, R"(, "ph": "X", "name": )", internal::JsonString(span.node),
                      R"(, "cat": )", internal::JsonString(span.kernel), R"(, "ts": )",
                      microseconds(span.begin - start), R"(, "dur": )",
                      microseconds(span.end - span.begin), "}");
    }
  }
  return internal::WriteFile(path, text + "\n]}\n");
}

}  // namespace plait
