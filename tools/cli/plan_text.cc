#include "plait/tools/cli/plan_text.h"

#include <algorithm>

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "plait/tools/cli/format.h"
#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

std::string PrintableLines(const std::string& text) {
  const auto append = [](std::string* out, std::string_view line) { *out += Printable(line); };
  return absl::StrJoin(absl::StrSplit(text, '\n'), "\n", append);
}

Table OutputTable(const PlanReport& report) {
  Table table;
  for (const PlanReport::Port& output : report.outputs) {
    table.push_back(
        {output.name, TypeName(output.dtype, output.shape), ToString(output.placement)});
  }
  return table;
}

Table ShardTable(const Graph& graph) {
  Table table;
  for (const auto* declarations : {&graph.inputs(), &graph.params()}) {
    for (const Declaration& declared : *declarations) {
      if (!declared.placement.axes.empty()) {
        table.push_back({declared.name, ToString(declared.placement)});
      }
    }
  }
  if (!table.empty()) table.insert(table.begin(), {"input or param", "placement"});
  return table;
}

Table MoveTable(const PlanReport& report) {
  if (report.moves.empty()) return {};
  Table table = {{"moved", "for", "what"}};
  for (const PlanReport::Move& move : report.moves) {
    table.push_back({FormatBytes(move.bytes), move.node,
                     move.var.empty() ? "the operator's own copies"
                                      : absl::StrCat(move.var, ", from {", ToString(move.from),
                                                     "} to {", ToString(move.to), "}")});
  }
  return table;
}

// Adjacent positions with the same sizes share a row.
Table PositionTable(const PlanReport& report) {
  Table table = {{"position", "device", "workspace", "params", "inputs", "outputs", "total"}};
  const bool trains = std::ranges::any_of(report.positions, &PlanReport::Position::gradient_bytes);
  if (trains) table[0].emplace_back("gradients in workspace");
  for (size_t first = 0, last = 0; first < report.positions.size(); first = ++last) {
    const PlanReport::Position& held = report.positions[first];
    while (last + 1 < report.positions.size() && report.positions[last + 1] == held) ++last;
    table.push_back(
        {last == first ? absl::StrCat(first) : absl::StrCat(first, "-", last), held.device});
    double total = 0;  // A graph may ask for more than an integer can count.
    for (const int64_t bytes :
         {held.workspace_bytes, held.param_bytes, held.input_bytes, held.output_bytes}) {
      table.back().push_back(FormatBytes(bytes));
      total += static_cast<double>(bytes);
    }
    table.back().push_back(FormatBytes(static_cast<int64_t>(std::min(total, 0x1p62))));
    if (trains) table.back().push_back(FormatBytes(held.gradient_bytes));
  }
  return table;
}

Table TotalTable(const PlanReport& report, const Job& job) {
  Table table = {
      {"mesh", job.DescribeMesh()},
      {"devices", job.DescribeDevices()},
      {"instructions", absl::StrCat(report.kernels, " kernels, ", report.copies, " copies, ",
                                    report.waits, " waits")},
      {"moved", FormatBytes(report.moved_bytes)},
      {"workspace", FormatBytes(report.workspace_bytes)},
  };
  for (const auto& [device, bytes] : report.device_bytes) {
    if (report.device_bytes.size() > 1) {
      table.push_back({"memory on " + device, FormatBytes(bytes)});
    }
  }
  table.push_back({"memory in all", FormatBytes(report.memory_bytes)});
  return table;
}

}  // namespace

std::string PlanText(const PlanReport& report, const Job& job) {
  std::vector<std::string> parts = {
      PrintableLines(report.nodes),    PrintableLines(report.instructions),
      Aligned(OutputTable(report)),    Aligned(ShardTable(job.graph())),
      Aligned(MoveTable(report)),      Aligned(PositionTable(report)),
      Aligned(TotalTable(report, job))};
  std::erase(parts, "");
  return absl::StrJoin(parts, "\n");
}

}  // namespace plait::cli
