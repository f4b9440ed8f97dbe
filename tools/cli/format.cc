#include "plait/tools/cli/format.h"

#include <algorithm>
#include <clocale>
#include <cwchar>

#include <absl/strings/str_cat.h>

#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

// The width is in a terminal's cells. A Chinese character takes two, and a combining accent none.
size_t WidthOf(const std::string& text) {
  static const locale_t kUtf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", nullptr);
  const locale_t outer = uselocale(kUtf8);
  std::wstring wide(text.size(), L'\0');
  std::mbstate_t state{};
  const char* bytes = text.c_str();
  // NOLINTNEXTLINE(concurrency-mt-unsafe): it has a state of its own.
  const bool decoded = std::mbsrtowcs(wide.data(), &bytes, wide.size(), &state) <= wide.size();
  const int width = decoded ? wcswidth(wide.data(), wide.size()) : -1;
  uselocale(outer);
  return width < 0 ? text.size() : width;
}

}  // namespace

std::string Aligned(Table rows) {
  std::vector<size_t> widths;
  for (std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      row[i] = Printable(row[i]);
      widths[i] = std::max(widths[i], WidthOf(row[i]));
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) {
      text +=
          row[i] + (i + 1 == row.size() ? "\n" : std::string(widths[i] - WidthOf(row[i]) + 2, ' '));
    }
  }
  return text;
}

std::string TypeName(DType dtype, const Shape& shape) {
  return absl::StrCat(dtype, ToString(shape));
}

}  // namespace plait::cli
