#include "plait/graph/report/plan_svg.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/substitute.h>

#include "plait/runtime/base/device.h"
#include "plait/runtime/io/json.h"

namespace plait::internal {
namespace {

// Returns the first `most` characters of a name as XML text, with JSON's escapes for control codes.
std::string XmlText(std::string_view name, int most) {
  size_t end = 0;
  for (int characters = 0; end < name.size(); ++end) {
    if ((name[end] & 0xC0) == 0x80) continue;
    // Most characters from U+3000 on are wide.
    characters += static_cast<uint8_t>(name[end]) >= 0xE3 ? 2 : 1;
    if (characters > most) break;
  }
  const std::string quoted = JsonString(name.substr(0, end));
  return absl::StrReplaceAll(quoted.substr(1, quoted.size() - 2), {{"\\\"", "\""},
                                                                   {"\\\\", "\\"},
                                                                   {"&", "&amp;"},
                                                                   {"<", "&lt;"},
                                                                   {">", "&gt;"},
                                                                   {"\uFFFE", "\uFFFD"},
                                                                   {"\uFFFF", "\uFFFD"}}) +
         (end < name.size() ? "…" : "");
}

class Painter {
 public:
  explicit Painter(const Plan& plan) : plan_(plan), lane_of_(plan.topology.queues(), kNone) {
    const Topology& topology = plan.topology;
    for (; shown_ < topology.size() && Count(queues_) < kMostLanes; ++shown_) {
      queues_.push_back(shown_);
      if (topology.OnGpu(shown_) && topology.size() > 1) {
        queues_.push_back(topology.CopyQueueOf(shown_));
      }
    }
    for (int lane = 0; lane < Count(queues_); ++lane) lane_of_[queues_[lane]] = lane;
    most_columns_ = kColumns * (kMostRows / Count(queues_));
  }

  std::string Paint() && {
    const int columns = PaintInstructions();
    const int drawn = std::clamp(columns, 1, most_columns_);
    const int bands = static_cast<int>(CeilDiv(drawn, kColumns));
    const int width = kLeft + std::clamp(drawn, 5, kColumns) * kColumnWidth;
    std::string caption = absl::StrCat("The longest chain has ", columns, " steps.");
    if (columns > drawn) absl::StrAppend(&caption, " These are the first ", drawn, ".");
    if (shown_ < plan_.topology.size()) {
      absl::StrAppend(&caption, " Of ", plan_.topology.size(), " comp nodes, ", shown_,
                      " are shown.");
    }
    return absl::StrCat(absl::Substitute(kHead, width, Top(bands * kColumns, 0) - 8, caption),
                        Lanes(bands, width), waits_, steps_, "</svg>\n");
  }

 private:
  static constexpr int kMostLanes = 16;
  static constexpr int kMostRows = 96;
  static constexpr int kColumns = 8;
  static constexpr int kMostWaits = 2000;
  // These sizes are in pixels.
  static constexpr int kLeft = 128;
  static constexpr int kColumnWidth = 148;
  static constexpr int kBoxWidth = 122;
  static constexpr int kRowHeight = 48;

  static constexpr char kHead[] =
      R"svg(<svg xmlns="http://www.w3.org/2000/svg" width="$0" height="$1" viewBox="0 0 $0 $1" font-family="sans-serif" font-size="10" fill="#1f2328">
<style>.lane{fill:#f3f4f6}.kernel{fill:#cfe3fb;stroke:#4a7fc1}.fetch{fill:#ffdcae;stroke:#c9771a}.copy{fill:#fff;stroke:#8c959f}.name{font-size:11px;font-weight:bold}.wait{fill:none;stroke:#b4336b;stroke-width:1.2;marker-end:url(#tip)}.idle{stroke:#b4336b;stroke-dasharray:2 4}</style>
<defs><marker id="tip" viewBox="0 0 6 6" refX="6" refY="3" markerWidth="5" markerHeight="5" orient="auto"><path d="M0 0L6 3L0 6z" fill="#b4336b"/></marker></defs>
<rect width="$0" height="$1" fill="#fff"/>
<g font-size="12"><rect class="kernel" x="12" y="12" width="22" height="14" rx="3"/><text x="40" y="23">kernel</text>
<rect class="fetch" x="100" y="12" width="22" height="14" rx="3"/><text x="128" y="23">copy from another comp node</text>
<rect class="copy" x="330" y="12" width="22" height="14" rx="3"/><text x="358" y="23">copy within one</text>
<path class="wait" d="M476 19h24"/><text x="506" y="23">wait</text>
<path class="idle" d="M554 19h24"/><text x="584" y="23">idle</text>
<text x="12" y="45">Steps run from left to right, each as early as it can; widths are not times.</text><text x="12" y="61">$2</text></g>
)svg";

  static int Left(int column) { return kLeft + column % kColumns * kColumnWidth; }
  int Top(int column, int lane) const {
    return 74 + column / kColumns * (Count(queues_) * kRowHeight + 18) + lane * kRowHeight;
  }
  int Middle(int column, int lane) const { return Top(column, lane) + kRowHeight / 2 - 1; }
  bool Shows(int queue, int column) const {
    return lane_of_[queue] != kNone && column < most_columns_;
  }

  struct Step {
    const Instruction* first = nullptr;
    int column = 0;
    int64_t moved = 0;
    int copies = 1;
  };

  // On a large mesh, a box for each copy would leave no room for the kernels.
  bool SharesBox(const Step& step, const Instruction& next) const {
    return plan_.topology.size() > 4 && step.first != nullptr && next.exchange != kNone &&
           next.exchange == step.first->exchange;
  }

  // Returns how many columns the whole plan takes.
  int PaintInstructions() {
    struct Queue {
      int free = 0;    // It is the first column that the queue could use.
      int worked = 0;  // It is the column after the queue's last step.
      // Each wait since that step has a peer and its column.
      std::vector<std::pair<int, int>> waits;
      std::vector<int> records;  // It holds the value of `free` at each record.
      Step last;                 // It is painted once no copy can join it.
    };
    std::vector<Queue> queues(plan_.topology.queues());
    for (const Instruction& instruction : plan_.instructions) {
      Queue& queue = queues[instruction.queue];
      if (instruction.kind == Instruction::Kind::kRecord) {
        queue.records.push_back(queue.free);
      } else if (instruction.kind == Instruction::Kind::kWait) {
        const int reached = queues[instruction.peer].records[instruction.count - 1];
        queue.waits.emplace_back(instruction.peer, std::max(reached - 1, 0));
        queue.free = std::max(queue.free, reached);
      } else if (SharesBox(queue.last, instruction) && queue.free == queue.worked) {
        queue.last.moved += plan_.MovedBytes(instruction);
        ++queue.last.copies;
      } else {
        for (int idle = queue.worked; idle < queue.free && Shows(instruction.queue, idle); ++idle) {
          absl::SubstituteAndAppend(&waits_, "<path class=\"idle\" d=\"M$0 $1h$2\"/>\n", Left(idle),
                                    Middle(idle, lane_of_[instruction.queue]), kBoxWidth);
        }
        if (Shows(instruction.queue, queue.free)) {
          for (const auto& [peer, column] : queue.waits) {
            PaintWait(peer, column, instruction.queue, queue.free);
          }
        }
        PaintStep(
            std::exchange(queue.last, {&instruction, queue.free, plan_.MovedBytes(instruction)}));
        queue.waits.clear();
        queue.worked = ++queue.free;
      }
    }
    for (const Queue& queue : queues) PaintStep(queue.last);
    return std::ranges::max_element(queues, {}, &Queue::worked)->worked;
  }

  // An arrow from an earlier band enters at the left, and one from a hidden lane enters from below.
  void PaintWait(int peer, int from, int queue, int to) {
    if (++arrows_ > kMostWaits) return;
    const bool hidden = lane_of_[peer] == kNone;
    const int x = hidden                             ? Left(to) - (kColumnWidth - kBoxWidth)
                  : from / kColumns == to / kColumns ? Left(from) + kBoxWidth
                                                     : kLeft - (kColumnWidth - kBoxWidth);
    const int y = hidden ? Top(to, Count(queues_)) + 6 : Middle(to, lane_of_[peer]);
    const int gutter = Left(to) - (kColumnWidth - kBoxWidth);
    // To pass other steps, the arrow goes along the edge of the peer's lane.
    const int edge = x == gutter ? y : y + (lane_of_[peer] < lane_of_[queue] ? 1 : -1) * 24;
    const std::string along =
        x == gutter ? "" : absl::Substitute("Q$0 $1 $0 $2H$3", x + 6, y, edge, gutter);
    absl::SubstituteAndAppend(
        &waits_, "<path class=\"wait\" d=\"M$0 $1$2C$3 $4 $5 $6 $7 $6h6\"/>\n", x, y, along,
        gutter + 12, edge, gutter + 6, Middle(to, lane_of_[queue]), Left(to) - 6);
  }

  std::string NameOf(const Step& box) const {
    const Instruction& step = *box.first;
    if (box.moved == 0) return std::string(step.name());
    if (box.copies > 1) return absl::StrCat(FormatBytes(box.moved), " in ", box.copies);
    return absl::StrCat(
        FormatBytes(box.moved), " from ",
        step.is_message() ? step.peer : plan_.buffers[step.inputs[0].buffer].comp_node);
  }

  void PaintStep(const Step& box) {
    const auto& [first, column, moved, copies] = box;
    if (first == nullptr || !Shows(first->queue, column)) return;
    const Instruction& step = *first;
    const bool launch = step.kind == Instruction::Kind::kLaunch;
    const std::string name = NameOf(box);
    const std::string& label = plan_.labels[step.label];
    absl::SubstituteAndAppend(
        &steps_,
        R"svg(<g transform="translate($0 $1)"><title>$2: $3</title><rect class="$4" width="$5" height="36" rx="4"/><text class="name" x="5" y="15">$6</text><text x="5" y="29">$7</text></g>$8)svg",
        Left(column), Top(column, lane_of_[step.queue]) + 5, XmlText(name, 200),
        XmlText(label, 200), launch ? "kernel" : (moved > 0 ? "fetch" : "copy"), kBoxWidth,
        XmlText(name, 16), XmlText(absl::StrReplaceAll(label, {{"gradient of ", "∇ "}}), 17), "\n");
  }

  std::string Lanes(int bands, int width) const {
    const Topology& topology = plan_.topology;
    std::string text;
    for (int row = 0; row < bands * Count(queues_); ++row) {
      const int queue = queues_[row % Count(queues_)];
      const int top = Top(row / Count(queues_) * kColumns, row % Count(queues_));
      absl::SubstituteAndAppend(
          &text,
          R"(<rect class="lane" y="$0" width="$1" height="46"/><text class="name" x="8" y="$2">comp node $3</text><text x="8" y="$4">$5$6</text>$7)",
          top, width, top + 20, queue % topology.size(), top + 34,
          topology.DeviceOfQueue(queue).name(), queue < topology.size() ? "" : " copies", "\n");
    }
    return text;
  }

  const Plan& plan_;
  int shown_ = 0;             // This many comp nodes are drawn.
  std::vector<int> queues_;   // Indexed by lane.
  std::vector<int> lane_of_;  // Indexed by queue.
  int most_columns_;
  int arrows_ = 0;
  std::string waits_;
  std::string steps_;
};

}  // namespace

std::string RenderPlanSvg(const Plan& plan) { return Painter(plan).Paint(); }

}  // namespace plait::internal
