// Reads the formulas of graph files. docs/graph-file.md has the grammar.
#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/strip.h>

#include "plait/graph/dims/dim_expr.h"

namespace plait::internal {
namespace {

bool InWord(char c) { return absl::ascii_isalnum(c) || c == '_' || !absl::ascii_isascii(c); }

// A recursive-descent parser. After a syntax error it skips the rest of the text.
class FormulaParser {
 public:
  FormulaParser(std::string_view text, DimExpr::Lookup lookup) : left_(text), lookup_(lookup) {}

  DimExpr Parse() && {
    const DimExpr value = Sum();
    if (!left_.empty()) Expected("+, -, * or /");
    return syntax_.ok() ? value : DimExpr::Invalid(syntax_);
  }

 private:
  bool Take(std::string_view token) {
    left_ = absl::StripLeadingAsciiWhitespace(left_);
    return absl::ConsumePrefix(&left_, token);
  }

  void Expected(std::string_view what) {
    syntax_.Update(BadInput("expected ", what, left_.empty() ? " at its end" : " at \"", left_,
                            left_.empty() ? "" : "\""));
    left_ = {};
  }

  void Need(std::string_view token) {
    if (!Take(token)) Expected(token);
  }

  DimExpr Sum() {
    DimExpr total = Product();
    for (bool adds = false; (adds = Take("+")) || Take("-");) {
      total = adds ? total + Product() : total - Product();
    }
    return total;
  }

  DimExpr Product() {
    DimExpr total = Factor();
    for (bool multiplies = false; (multiplies = Take("*")) || Take("/");) {
      total = multiplies ? total * Factor() : total / Factor();
    }
    return total;
  }

  DimExpr Factor() {
    constexpr int kDeepest = 700;  // The longest atom that `DimExpr` holds nests less deeply.
    if (++depth_ > kDeepest) Expected("less nesting");
    DimExpr value;
    if (Take("-")) {
      value = 0 - Factor();
    } else if (Take("(")) {
      value = Sum();
      Need(")");
    } else if (const bool largest = Take("max("); largest || Take("min(")) {
      value = Sum();
      Need(",");
      value = largest ? Larger(value, Sum()) : Smaller(value, Sum());
      Need(")");
    } else if (Take("broadcast(")) {
      value = Sum();
      while (Take(",")) value = Broadcast(value, Sum());
      Need(")");
    } else {
      value = Leaf();
    }
    --depth_;
    return value;
  }

  DimExpr Leaf() {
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
    if (name.empty()) Expected("a number or a dim's name");
    return name.empty() ? 0 : lookup_(name);
  }

  std::string_view left_;
  DimExpr::Lookup lookup_;
  int depth_ = 0;
  absl::Status syntax_;
};

}  // namespace

std::string InFormula(const std::string& name) {
  if (std::ranges::all_of(name, InWord) && !absl::ascii_isdigit(name[0])) return name;
  return absl::StrCat("'", absl::StrReplaceAll(name, {{"'", "\'\'"}}), "'");
}

std::set<std::string> NamesIn(const Dim& dim) {
  std::set<std::string> names;
  DimExpr::Of(dim, [&](const std::string& name) {
    names.insert(name);
    return DimExpr(1);
  });
  return names;
}

DimExpr DimExpr::Of(const Dim& dim, Lookup lookup) {
  if (!IsFormula(dim)) return dim.named() ? lookup(dim.name) : dim.size;
  if (dim.name == "=?") return Invalid(PastLimit("a size is too intricate to follow"));
  DimExpr value = FormulaParser(std::string_view(dim.name).substr(1), lookup).Parse();
  if (value.status().ok()) return value;
  return Invalid(Annotate(absl::StrCat("formula \"", dim.name, "\""), value.status()));
}

}  // namespace plait::internal
