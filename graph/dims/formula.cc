#include "plait/graph/dims/formula.h"

#include <algorithm>
#include <limits>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include "plait/runtime/base/status.h"

namespace plait::internal {
namespace {

bool InWord(char c) { return absl::ascii_isalnum(c) || c == '_' || !absl::ascii_isascii(c); }

// It keeps the first error, and goes on with zeros.
class FormulaReader {
 public:
  using Sizes = absl::FunctionRef<absl::StatusOr<int64_t>(const std::string&)>;

  FormulaReader(std::string_view text, Sizes size_of) : left_(text), size_of_(size_of) {}

  absl::StatusOr<int64_t> Read() && {
    const int64_t value = Sum();
    if (!left_.empty()) Expected("+, -, * or /");
    ABSL_RETURN_IF_ERROR(status_);
    return value;
  }

 private:
  bool Take(std::string_view token) {
    left_ = absl::StripLeadingAsciiWhitespace(left_);
    return absl::ConsumePrefix(&left_, token);
  }

  void Expected(std::string_view what) {
    status_.Update(BadInput("expected ", what, left_.empty() ? " at its end" : " at \"", left_,
                            left_.empty() ? "" : "\""));
    left_ = {};
  }

  void Need(std::string_view token) {
    if (!Take(token)) Expected(token);
  }

  void Check(bool overflowed) {
    if (overflowed) status_.Update(BadInput("it overflows"));
  }

  int64_t Sum() {
    int64_t total = Product();
    while (true) {
      if (Take("+")) {
        Check(__builtin_add_overflow(total, Product(), &total));
      } else if (Take("-")) {
        Check(__builtin_sub_overflow(total, Product(), &total));
      } else {
        return total;
      }
    }
  }

  int64_t Product() {
    int64_t total = Factor();
    while (true) {
      if (Take("*")) {
        Check(__builtin_mul_overflow(total, Factor(), &total));
      } else if (!Take("/")) {
        return total;
      } else if (const int64_t divisor = Factor(); divisor > 0) {
        total /= divisor;
      } else {
        status_.Update(BadInput("it divides by ", divisor));
      }
    }
  }

  int64_t Factor() {
    constexpr int kDeepest = 64;
    if (++depth_ > kDeepest) Expected("less nesting");
    int64_t value = 0;
    if (Take("-")) {
      Check(__builtin_sub_overflow(0, Factor(), &value));
    } else if (Take("(")) {
      value = Sum();
      Need(")");
    } else if (const bool largest = Take("max("); largest || Take("min(")) {
      const int64_t first = Sum();
      Need(",");
      value = largest ? std::max(first, Sum()) : std::min(first, Sum());
      Need(")");
    } else {
      value = Atom();
    }
    --depth_;
    return value;
  }

  int64_t Atom() {
    std::string name;
    if (Take("'")) {
      while (!left_.empty() && (!absl::ConsumePrefix(&left_, "'") || left_.starts_with('\''))) {
        name += left_.front();
        left_.remove_prefix(1);
      }
    } else {
      name.assign(left_.begin(), std::ranges::find_if_not(left_, InWord));
      left_.remove_prefix(name.size());
      if (int64_t number = 0; absl::SimpleAtoi(name, &number)) return number;
    }
    if (name.empty()) {
      Expected("a number or a dim's name");
      return 0;
    }
    const absl::StatusOr<int64_t> size = size_of_(name);
    status_.Update(size.status());
    return size.value_or(0);
  }

  std::string_view left_;
  Sizes size_of_;
  int depth_ = 0;
  absl::Status status_;
};

}  // namespace

std::string InFormula(const std::string& name) {
  if (std::ranges::all_of(name, InWord) && !absl::ascii_isdigit(name[0])) return name;
  return absl::StrCat("'", absl::StrReplaceAll(name, {{"'", "\'\'"}}), "'");
}

absl::StatusOr<int64_t> EvaluateFormula(std::string_view formula, FormulaReader::Sizes size_of) {
  absl::StatusOr<int64_t> value = FormulaReader(formula.substr(1), size_of).Read();
  return value.ok() ? value : Annotate(absl::StrCat("formula \"", formula, "\""), value.status());
}

}  // namespace plait::internal
