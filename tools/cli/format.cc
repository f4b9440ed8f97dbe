#include "plait/tools/cli/format.h"

#include <algorithm>
#include <clocale>
#include <cmath>
#include <cwchar>
#include <limits>
#include <span>

#include <absl/status/status_macros.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "plait/tools/cli/terminal.h"

namespace plait::cli {
namespace {

template <class T>
absl::StatusOr<std::string> SummaryAs(const Tensor& tensor) {
  constexpr size_t kMostShown = 6;
  ABSL_ASSIGN_OR_RETURN(const Tensor converted, tensor.To(DTypeOf<T>()));
  const std::span<const T> values(converted.data<T>(), converted.size());
  if (values.empty()) return "empty";
  if (values.size() <= kMostShown) return absl::StrJoin(values, " ");

  T least = std::numeric_limits<T>::max();
  T most = std::numeric_limits<T>::lowest();
  double total = 0;
  int64_t finite = 0;
  int64_t nans = 0;
  for (const T value : values) {
    nans += std::isnan(value) ? 1 : 0;
    if (!std::isfinite(value)) continue;
    least = std::min(least, value);
    most = std::max(most, value);
    total += static_cast<double>(value);
    ++finite;
  }
  std::vector<std::string> parts;
  if (finite > 0) {
    parts.push_back(absl::StrCat("min ", least, "  mean ", total / static_cast<double>(finite),
                                 "  max ", most));
  }
  if (nans > 0) parts.push_back(absl::StrCat(nans, " NaN"));
  if (const int64_t infinite = std::ssize(values) - finite - nans; infinite > 0) {
    parts.push_back(absl::StrCat(infinite, " infinite"));
  }
  return absl::StrJoin(parts, "  ");
}

// In a terminal's cells: a Chinese character takes two, and a combining accent none.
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

absl::StatusOr<std::string> Summary(const Tensor& tensor) {
  return IsFloat(tensor.dtype()) ? SummaryAs<float>(tensor) : SummaryAs<int64_t>(tensor);
}

}  // namespace plait::cli
