// What the CPU's convolutions share: their tiles, and the epilogue that finishes each.
#if defined(PLAIT_OPS_CONV_TILES_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_OPS_CONV_TILES_INL_H_
#undef PLAIT_OPS_CONV_TILES_INL_H_
#else
#define PLAIT_OPS_CONV_TILES_INL_H_
#endif

#include <algorithm>
#include <vector>

#include "plait/ops/conv/kernels.h"
#include "plait/runtime/cpu/panels.h"
#include "plait/runtime/cpu/simd-inl.h"
#include "plait/runtime/kernel/kernel_context.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {

using sliding::Epilogue;

// Some rows and columns of a matrix.
struct Block {
  int64_t row, rows;
  int64_t column, columns;
};

// Applies an epilogue to blocks of a kernel's output.
class Finisher {
 public:
  Finisher(const Epilogue& epilogue, const Signature& signature)
      : width_(signature.outputs[0].shape[1]), terms_(epilogue.steps.size()) {
    int input = Count(signature.inputs);
    for (int i = Count(terms_) - 1; i >= 0; --i) {
      terms_[i].step = epilogue.steps[i];
      if (terms_[i].step == Epilogue::Step::kRelu) continue;
      const Shape& strides = signature.inputs[--input].strides;
      terms_[i] = {epilogue.steps[i], input, strides[0], strides[1]};
    }
  }

  // Gives a product the first additions, which it does in registers, and returns their number.
  int Delegate(const KernelContext& context, const Block& block, PanelProduct& product) const {
    int count = 0;
    for (; count < std::min(Count(terms_), PanelProduct::kMaxAddends); ++count) {
      const Term& term = terms_[count];
      if (term.step != Epilogue::Step::kAdd || term.column_step != 1) break;
      product.addends[count] = {term.At(context, block), term.row_step};
    }
    return count;
  }

  void Apply(const KernelContext& context, const Block& block, int first_step = 0) const {
    using enum Epilogue::Step;
    for (const Term& term : std::span(terms_).subspan(first_step)) {
      const auto apply = [&](const auto& function)
                             PLAIT_SIMD { Combine(context, block, term, function); };
      if (term.step == kAdd) {
        apply([](Vec a, Vec b) PLAIT_SIMD { return hn::Add(a, b); });
      } else if (term.step == kMultiply) {
        apply([](Vec a, Vec b) PLAIT_SIMD { return hn::Mul(a, b); });
      } else if (term.step == kAtMost) {
        apply([](Vec a, Vec b)
                  PLAIT_SIMD { return hn::IfThenElse(hn::Or(hn::Lt(a, b), hn::IsNaN(a)), a, b); });
      } else {
        apply([](Vec a, Vec b) PLAIT_SIMD { return MaxOrNaN(a, b); });
      }
    }
  }

 private:
  struct Term {
    const float* At(const KernelContext& context, const Block& block) const {
      static constexpr float kZero = 0;
      if (step == Epilogue::Step::kRelu) return &kZero;
      return context.input<float>(input) + block.row * row_step + block.column * column_step;
    }

    Epilogue::Step step = Epilogue::Step::kRelu;
    int input = 0;
    int64_t row_step = 0;
    int64_t column_step = 0;
  };

  template <class Function>
  HWY_INLINE void Combine(const KernelContext& context, const Block block, const Term term,
                          const Function& function) const {
    const int64_t width = width_;
    float* y = context.output<float>(0) + block.row * width + block.column;
    const float* other = term.At(context, block);
    for (int64_t i = 0; i < block.rows; ++i, y += width, other += term.row_step) {
      const Vec repeated = Splat(*other);
      ForEachVector(0, block.columns, [&](int64_t j, auto lanes) PLAIT_SIMD {
        const Vec b = term.column_step == 0 ? repeated : Read(other + j, lanes);
        Write(function(Read(y + j, lanes), b), y + j, lanes);
      });
    }
  }

  int64_t width_;
  std::vector<Term> terms_;
};

// Cuts each group's product into blocks for the threads. Each block gathers its own patches and
// reads its own weights, so a cut between columns repeats the first, and a cut between rows the
// second.
struct BlockGrid {
  BlockGrid(int64_t groups, int64_t all_rows, int64_t all_columns, int64_t most_rows, int64_t team)
      : all_rows(all_rows), all_columns(all_columns) {
    constexpr int64_t kMostColumns = 512;
    constexpr int64_t kBlocksEach = 4;
    int64_t row_cuts = CeilDiv(all_rows, most_rows);
    int64_t column_cuts = CeilDiv(all_columns, kMostColumns);
    while (true) {
      rows = std::min(RoundUp(CeilDiv(all_rows, row_cuts), kStripRows), all_rows);
      columns = std::min(RoundUp(CeilDiv(all_columns, column_cuts), kStripColumns), all_columns);
      down = CeilDiv(all_rows, rows);
      across = CeilDiv(all_columns, columns);
      count = groups * down * across;
      const bool even = count % team == 0;
      if (team == 1 || count >= (even ? 1 : 4) * kBlocksEach * team) return;
      const bool by_columns = columns > std::max(kStripColumns, rows);
      if (!by_columns && (rows <= 4 * kStripRows || (rows <= kStripColumns && even))) return;
      ++(by_columns ? column_cuts : row_cuts);
    }
  }

  int64_t GroupOf(int64_t index) const { return index / (down * across); }
  Block At(int64_t index) const {
    const int64_t row = index % down * rows;
    const int64_t column = index / down % across * columns;
    return {row, std::min(rows, all_rows - row), column, std::min(columns, all_columns - column)};
  }

  int64_t all_rows, all_columns;
  int64_t rows = 0, columns = 0;  // All blocks but the last have these sizes.
  int64_t down = 0, across = 0, count = 0;
};

}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
