#include "plait/runtime/observe/trace.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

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
  using Microseconds = std::chrono::duration<double, std::micro>;
  // The events are formatted one at a time, since a tree of them would be many times their size.
  std::string text = "{\"traceEvents\": [\n";
  text += internal::FormatJson(
      {{"ph", "M"}, {"pid", 1}, {"name", "process_name"}, {"args", {{"name", "plait"}}}});
  for (size_t id = 0; id < tracks_.size(); ++id) {
    const auto append = [&](internal::OrderedJson event) {
      event["pid"] = 1;
      event["tid"] = id + 1;
      absl::StrAppend(&text, ",\n", internal::FormatJson(std::move(event)));
    };
    const std::string track = absl::StrCat("comp node ", id);
    append({{"ph", "M"}, {"name", "thread_name"}, {"args", {{"name", track}}}});
    for (const Span& span : tracks_[id]) {
      append({{"ph", "X"},
              {"name", span.node},
              {"cat", span.kernel},
              {"ts", Microseconds(span.begin - start).count()},
              {"dur", Microseconds(span.end - span.begin).count()}});
    }
  }
  return internal::WriteFile(path, text += "\n]}\n");
}

}  // namespace plait
