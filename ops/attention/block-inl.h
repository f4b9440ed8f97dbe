// Locates a block of queries in attention's operands, and reads its mask.
#if defined(PLAIT_OPS_ATTENTION_BLOCK_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef PLAIT_OPS_ATTENTION_BLOCK_INL_H_
#undef PLAIT_OPS_ATTENTION_BLOCK_INL_H_
#else
#define PLAIT_OPS_ATTENTION_BLOCK_INL_H_
#endif

#include <algorithm>

#include "plait/ops/attention/kernels.h"
#include "plait/ops/attention/tiles-inl.h"
#include "plait/runtime/cpu/convert.h"
#include "plait/runtime/kernel/kernel_context.h"
#include "plait/runtime/kernel/sum_order.h"

HWY_BEFORE_NAMESPACE();
namespace plait::internal::cpu::HWY_NAMESPACE {

// A tile of scores has a leaf of keys and a strip of queries. The strips of a block share each
// loaded tile of keys.
inline constexpr int64_t kTileKeys = kKeyLeaf;
inline constexpr int64_t kStripQueries = kQueryLeaf;

enum FoldRow : uint8_t { kLargest, kSum, kFoldRows };

// A stack is the queries of `heads` neighbouring heads of one item of the batch.
struct AttentionShapes : AttentionParameters, Signature {
  AttentionShapes(const AttentionParameters& parameters, const Signature& signature,
                  bool stacks_heads = true)
      : AttentionParameters(parameters),
        Signature(signature),
        heads_per_key(inputs[kQueries].shape[1] / inputs[kKeys].shape[1]),
        heads(stacks_heads ? heads_per_key : 1),
        stacks(inputs[kQueries].Leading(2).size() / heads),
        queries(inputs[kQueries].shape[2] * heads),
        keys(inputs[kKeys].shape[2]),
        key_width(inputs[kKeys].shape[3]),
        value_width(inputs[kValues].shape[3]),
        block(QueryBlockFor(std::max(key_width, value_width))) {}

  int64_t heads_per_key, heads, stacks;
  int64_t queries;  // It counts those of one stack.
  int64_t keys, key_width, value_width;
  int64_t block;  // A block has at most this many queries.
};

class QueryBlock {
 public:
  using Input = AttentionParameters::Input;

  QueryBlock(const AttentionShapes& shapes, TileArena& arena) : shapes_(shapes) {
    const Layout& mask = shapes.inputs[Input::kMask];
    if (mask.size() == 0) return;
    const bool same_for_heads = shapes.heads == 1 || mask.strides[1] == 0;
    per_key_ = same_for_heads && (mask.shape[2] == 1 || mask.strides[2] == 0);
    mask_rows_ = arena.New(per_key_ ? 1 : std::min(shapes.queries, kStripQueries),
                           std::min(shapes.keys, kTileKeys));
    widen_mask_ = Casting(mask.dtype, DType::kF32);
  }

  // Turns to the block of `count` queries from `begin` on.
  void SelectBlock(const KernelContext& context, int64_t stack, int64_t begin, int64_t count) {
    const int64_t all_heads = shapes_.inputs[Input::kQueries].shape[1];
    context_ = &context;
    item_ = stack * shapes_.heads / all_heads;
    head_ = stack * shapes_.heads % all_heads;
    begin_ = begin;
    count_ = count;
  }

  // These locate the block's rows in an operand that has a row for each query.
  InputRows BlockIn(int input) const {
    return Locate(shapes_.inputs[input], context_->input(input), head_, shapes_.heads, begin_,
                  count_);
  }
  OutputRows BlockOut(int output) const {
    return Locate(shapes_.outputs[output], context_->output(output), head_, shapes_.heads, begin_,
                  count_);
  }
  // This locates a tile's rows in an operand that has a row for each key.
  template <class Byte>
  RowRange<Byte> KeysOf(const Layout& layout, Byte* first, int64_t key) const {
    return Locate(layout, first, head_ / shapes_.heads_per_key, 1, key,
                  std::min(kTileKeys, shapes_.keys - key));
  }

  // Returns the end of the keys that the causal mask lets the block's first `count` queries see.
  int64_t EndOfKeys(int64_t count) const {
    if (!shapes_.diagonal) return shapes_.keys;
    const int64_t last = (begin_ + count - 1) / shapes_.heads;
    return std::clamp<int64_t>(last + *shapes_.diagonal + 1, 0, shapes_.keys);
  }

 protected:
  bool masked() const { return widen_mask_ != nullptr; }

  // Reads the mask as a bias, and returns how many of the keys are worth multiplying.
  int64_t ReadMask(int64_t key, int64_t count, int64_t strip, int64_t width, bool& biased) {
    const InputRows from = BlockIn(Input::kMask).Part(strip, per_key_ ? 1 : width);
    const Tile rows = mask_rows_.Rows(0, from.count).Columns(0, count);
    const int64_t step = shapes_.inputs[Input::kMask].strides[3] * SizeOf(from.dtype);
    for (int64_t i = 0; i < rows.rows; ++i) {
      const std::byte* row = from.At(i) + key * step;
      if (step == 1) {
        ForEachVector(0, count, [&](int64_t j, auto lanes) PLAIT_SIMD {
          const auto bytes = LoadBits(reinterpret_cast<const uint8_t*>(row) + j, lanes);
          rows.Set(i, j,
                   hn::ConvertTo(kFloats, hn::PromoteTo(hn::RebindToSigned<Floats>(), bytes)));
        });
      } else {
        widen_mask_(row, step, reinterpret_cast<std::byte*>(rows.Row(i)), sizeof(float), count);
      }
    }
    const bool hides = !IsFloat(from.dtype);
    int64_t end = 0;
    for (int64_t j = 0; j < count; j += kLanes) {
      Mask seen = hn::MaskFalse(kFloats);
      Mask changed = seen;
      for (int64_t i = 0; i < rows.rows; ++i) {
        Vec bias = rows.Get(i, j);
        const Mask nonzero = Differs(bias, 0);
        if (hides) rows.Set(i, j, bias = hn::IfThenElseZero(nonzero, Splat(-kInfinity)));
        seen = hn::Or(seen, Differs(bias, -kInfinity));
        changed = hn::Or(changed, nonzero);
      }
      const Mask exist = hn::FirstN(kFloats, count - j);
      const intptr_t last = hn::FindLastTrue(kFloats, hn::And(seen, exist));
      if (last >= 0) end = j + last + 1;
      biased = biased || !hn::AllFalse(kFloats, hn::And(changed, exist));
    }
    return end;
  }

  const AttentionShapes& shapes_;
  bool per_key_ = false;  // All the queries of a stack have the same mask, as with padding.
  Tile mask_rows_{};
  const KernelContext* context_ = nullptr;
  int64_t begin_ = 0, count_ = 0;

 private:
  template <class Byte>
  RowRange<Byte> Locate(const Layout& layout, Byte* first, int64_t head, int64_t heads,
                        int64_t begin, int64_t count) const {
    const auto step = [&](int axis) { return layout.strides[axis] * SizeOf(layout.dtype); };
    return {layout.dtype, first + item_ * step(0) + head * step(1), heads, step(1), step(2), begin,
            count};
  }

  Converter widen_mask_ = nullptr;
  int64_t item_ = 0, head_ = 0;
};

// Returns the scratch memory that a class of tiles takes.
template <class Tiles>
int64_t BytesOf(const AttentionShapes& shapes) {
  TileArena arena;
  const Tiles tiles(shapes, arena);
  return arena.bytes();
}

}  // namespace plait::internal::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
