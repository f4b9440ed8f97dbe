#include "plait/ops/onnx/einsum.h"

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "plait/ops/onnx/operations.h"

namespace plait::internal::onnx {
namespace {

// A tensor with a letter for each axis. The axes of an ellipsis have digits, which end in 9.
struct Term {
  const DimExpr& size(char letter) const {
    return value.size(static_cast<int64_t>(letters.find(letter)));
  }

  Value value;
  std::string letters;
};

bool Has(std::string_view letters, char letter) {
  return letters.find(letter) != std::string::npos;
}

// Returns the letters that are among `others`, or else those that are not.
std::string Among(std::string letters, std::string_view others, bool wanted = true) {
  std::erase_if(letters, [&](char letter) { return Has(others, letter) != wanted; });
  return letters;
}

std::string WithEllipsis(std::string_view text, int axes) {
  constexpr std::string_view kDigits = "0123456789";
  const std::string letters = absl::StrReplaceAll(text, {{"...", ""}});
  if (text.size() > letters.size() + 3 || !std::ranges::all_of(letters, absl::ascii_isalpha)) {
    Refuse("its equation has the term \"", text, "\"");
  }
  return absl::StrReplaceAll(text, {{"...", kDigits.substr(kDigits.size() - std::max(axes, 0))}});
}

Value InOrder(const Term& term, std::string_view order) {
  std::vector<int64_t> perm;
  for (const char letter : order) perm.push_back(static_cast<int64_t>(term.letters.find(letter)));
  return Transposed(term.value, perm);
}

DimExprs SizesOf(const Term& term, std::string_view letters) {
  DimExprs sizes;
  for (const char letter : letters) sizes.push_back(term.size(letter));
  return sizes;
}

// A letter that is repeated takes a diagonal, which becomes the last axis.
Term WithoutRepeats(const Term& term) {
  for (int64_t second = 1; second < Count(term.letters); ++second) {
    const char letter = term.letters[second];
    const auto first = static_cast<int64_t>(term.letters.find(letter));
    if (first == second) continue;
    std::vector<int64_t> perm;
    std::string letters;
    DimExprs shape;
    for (int64_t axis = 0; axis < Count(term.letters); ++axis) {
      if (axis == first || axis == second) continue;
      perm.push_back(axis);
      letters += term.letters[axis];
      shape.push_back(term.value.size(axis));
    }
    const DimExpr& size = term.size(letter);
    perm.insert(perm.end(), {first, second});
    shape.insert(shape.end(), 2, size);
    const Value square = Required("a diagonal's tensor", Transposed(term.value, perm), shape);
    const Value ids = Value::Arange(square.graph(), size) * Integer(square.graph(), size + 1);
    return WithoutRepeats({Gathered(Rows(square, Count(letters)), ids, -1), letters + letter});
  }
  return term;
}

Term SummedTo(const Term& term, std::string_view kept) {
  std::vector<int64_t> axes;
  for (int axis = 0; axis < Count(term.letters); ++axis) {
    if (!Has(kept, term.letters[axis])) axes.push_back(axis);
  }
  if (axes.empty()) return term;
  return {Reduced(Reduction::kSum, term.value, axes, false), Among(term.letters, kept)};
}

// `later` has the letters that the result must keep.
Term Contracted(Term a, Term b, const std::string& later) {
  // A sum along an axis that one side broadcasts is a sum of the other side alone.
  std::string kept = later;
  for (const char letter : Among(a.letters, b.letters)) {
    if ((a.size(letter) == 1) == (b.size(letter) == 1)) kept += letter;
  }
  a = SummedTo(a, kept);
  b = SummedTo(b, kept);
  const std::string batch = Among(Among(a.letters, b.letters), later);
  const std::string depth = Among(Among(a.letters, b.letters), later, false);
  const std::string rows = Among(a.letters, b.letters, false);
  const std::string columns = Among(b.letters, a.letters, false);
  const auto matrices = [&](const Term& term, const std::string& first, const std::string& second) {
    DimExprs shape = SizesOf(term, batch);
    shape.insert(shape.end(),
                 {ElementCount(SizesOf(term, first)), ElementCount(SizesOf(term, second))});
    return Reshaped(InOrder(term, batch + first + second), shape);
  };
  DimExprs expected = b.value.shape();
  for (const char letter : depth) expected[b.letters.find(letter)] = a.size(letter);
  b.value = Required("an operand", b.value, expected);
  const Value product = Multiplied(matrices(a, rows, depth), matrices(b, depth, columns));
  DimExprs shape(product.shape().begin(), product.shape().end() - 2);
  std::ranges::copy(SizesOf(a, rows), std::back_inserter(shape));
  std::ranges::copy(SizesOf(b, columns), std::back_inserter(shape));
  return {Reshaped(product, shape), batch + rows + columns};
}

// Without an arrow, the result has the ellipsis and then the letters that appear once, sorted.
std::string ResultLetters(const std::vector<std::string>& sides, std::string all) {
  std::ranges::sort(all);
  std::string distinct = all;
  distinct.erase(std::ranges::unique(distinct).begin(), distinct.end());
  if (sides.size() == 1) {
    std::erase_if(distinct,
                  [&](char c) { return absl::ascii_isalpha(c) && std::ranges::count(all, c) > 1; });
    return distinct;
  }
  const auto ellipsis = static_cast<int>(std::ranges::count_if(distinct, absl::ascii_isdigit));
  std::string letters = WithEllipsis(sides[1], ellipsis);
  if (Among(distinct, letters).size() != letters.size()) {
    Refuse("the result of its equation repeats a letter, or has one that no input has");
  }
  return letters;
}

}  // namespace

Value Einsum(std::string_view equation, const Values& inputs) {
  const std::vector<std::string> sides =
      absl::StrSplit(absl::StrReplaceAll(equation, {{" ", ""}}), absl::MaxSplits("->", 1));
  const std::vector<std::string> texts = absl::StrSplit(sides[0], ',');
  if (texts.size() != inputs.size()) Refuse("its equation needs ", texts.size(), " inputs");
  std::vector<Term> terms;
  std::string all;
  for (int i = 0; const Value& input : inputs) {
    const std::string& text = texts[i++];
    const std::string letters =
        WithEllipsis(text, std::min<int>(input.rank() + 3 - Count(text), kMaxRank));
    if (Count(letters) != input.rank()) {
      Refuse("the term \"", text, "\" does not suit shape ", ToString(input.shape()));
    }
    all += letters;
    terms.push_back(WithoutRepeats({input, letters}));
  }
  const std::string result = ResultLetters(sides, all);
  Term product = terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    std::string later = result;
    for (const Term& term : std::span(terms).subspan(i + 1)) later += term.letters;
    product = Contracted(product, terms[i], later);
  }
  return InOrder(SummedTo(product, result), result);
}

}  // namespace plait::internal::onnx
