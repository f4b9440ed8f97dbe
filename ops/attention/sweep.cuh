// Defines the loop that all of attention's kernels share, after FlashAttention-2 (Dao, 2023). A
// block owns some queries, and sweeps over the keys a tile at a time, or else owns some keys and
// sweeps over the queries. It alone sums its own rows' results, so the order of each sum is fixed.
#pragma once

#include "plait/ops/attention/kernels.h"
#include "plait/ops/attention/tiles.cuh"
#include "plait/runtime/cuda/indexer.cuh"

namespace plait::internal::cuda::attention {

enum class Pass : uint8_t { kForward, kQueryGrad, kKeyGrad };

// Each side of the scores has two operands: q and dy for the queries, and k and v for the keys.
enum Role : uint8_t { kScoring, kCarrying };

// Holds what the gradients need to know of a query. One that takes no part has an `inverse` of 0.
struct QueryTerms {
  float largest;
  float inverse;  // This is 1 / the sum of exp(score - largest).
  float mean;     // This is y · dy, the weighted mean of the gradients of the query's weights.
};

// Weights are at most 1. In f16 they are multiplied by this, so that small ones keep their bits.
template <class T>
inline constexpr float kWeightLift = std::is_same_v<T, __half> ? 0x1p15F : 1;

// Describes the inputs of a launch.
struct Problem {
  using enum AttentionParameters::Input;

  Problem(const AttentionParameters& parameters, const Signature& signature)
      : of_queries{Operand(signature.inputs[kQueries])},
        of_keys{Operand(signature.inputs[kKeys]), Operand(signature.inputs[kValues])},
        mask(signature.inputs[kMask]),
        mask_bytes(static_cast<int>(SizeOf(mask.dtype))),
        batches(signature.inputs[kQueries].shape[0]),
        heads(signature.inputs[kQueries].shape[1]),
        queries(signature.inputs[kQueries].shape[2]),
        keys(signature.inputs[kKeys].shape[2]),
        group(heads / signature.inputs[kKeys].shape[1]),
        by_group(group),
        width(std::max({of_keys[kScoring].columns, of_keys[kCarrying].columns, int64_t{1}})),
        diagonal(std::clamp(parameters.diagonal.value_or(keys), -queries, keys)),
        scale(parameters.scale) {}

  void Bind(const Stream& stream) {
    of_queries[kScoring].Bind(stream.input(kQueries));
    of_keys[kScoring].Bind(stream.input(kKeys));
    of_keys[kCarrying].Bind(stream.input(kValues));
    mask.Bind(stream.input(kMask));
  }

  std::array<Operand, 2> of_queries, of_keys;  // A Role indexes these.
  Operand mask;
  int mask_bytes;  // This is the size of an element.
  Operand terms;   // These are the QueryTerms, padded to f32 [B, H, Lq, 4].
  int64_t batches, heads, queries, keys;
  int64_t group;  // This many heads share a key head.
  Divisor by_group;
  int64_t width;  // This is the larger head size.
  int64_t diagonal;
  float scale;
};

// Returns what an element of a mask adds to its score. It selects, since branches would be longer.
__device__ inline float BiasOf(uint32_t bits, DType dtype, int bytes) {
  const float from_f16 = __half(__half_raw{static_cast<uint16_t>(bits)});
  const float from_top = __uint_as_float(bits << (32 - 8 * bytes));
  const float from_bool = bits == 0 ? 0 : -kInfinity;
  return bytes == 1 ? from_bool : dtype == DType::kF16 ? from_f16 : from_top;
}

// Numbers the blocks of rows of all heads.
struct Tasks {
  Tasks() = default;
  Tasks(int64_t batches, int64_t head_count, int64_t block_count)
      : count(batches * head_count * block_count),
        heads(head_count),
        blocks(block_count),
        by_heads(heads),
        by_blocks(blocks) {}

  // Returns a task's batch and head, with the number of its block as the row.
  __device__ Corner operator[](int64_t task) const {
    const int64_t matrix = task / by_blocks;
    const int64_t batch = matrix / by_heads;
    return {batch, matrix - batch * heads, task - matrix * blocks, 0};
  }

  int64_t count = 0, heads = 0, blocks = 0;
  Divisor by_heads, by_blocks;
};

// A tile's rows have 128 or 256 bytes, and narrower heads are padded with zeros. A wider head is
// cut into slices: each slice of the results takes a sweep of its own, which computes the scores
// again.
template <class T>
inline constexpr int kWidest = 256 / sizeof(T);

// Calls `visit.operator()<T, kWidth>()` with the tiles that suit the problem.
template <class Visit>
auto WithTiles(const Problem& problem, const Visit& visit) {
  return WithFloatType(problem.of_queries[kScoring].dtype, [&]<class T>(T) {
    if (problem.width <= kWidest<T> / 2) return visit.template operator()<T, kWidest<T> / 2>();
    return visit.template operator()<T, kWidest<T>>();
  });
}

template <class T, int kWidth, Pass kPass>
class Sweep {
 public:
  static constexpr bool kOwnsKeys = kPass == Pass::kKeyGrad;
  static constexpr bool kMaySlice = kWidth == kWidest<T>;
  // The block owns `kOwn` rows, and visits `kStep` of the other side's at a time. More would take
  // too many registers, or more than the 99 KiB of shared memory that some GPUs allow.
  static constexpr int kOwn = kPass == Pass::kForward && kIsHalf<T> ? 128 : 64;
  static constexpr int kStep = kMaySlice ? 32 : 64;

  using Scores = Fragment<kOwn, kStep>;
  using Sums = Fragment<kOwn, kWidth>;

  static Tasks TasksOf(const Problem& p) {
    return kOwnsKeys ? Tasks(p.batches, p.heads / p.group, CeilDiv(p.keys, kOwn))
                     : Tasks(p.batches, p.heads, CeilDiv(p.queries, kOwn));
  }

  static Grid GridOf(const Problem& p, const Tasks& tasks) {
    static_assert(sizeof(Buffers) <= 99 << 10);
    const size_t unused = p.mask.strides[2] == 0 ? sizeof(Bias) / kQueries * (kQueries - 1) : 0;
    const size_t bytes = std::max(sizeof(Buffers) - unused, sizeof(Results<kOwn, kWidth>));
    return {tasks.count, kThreads, 1, static_cast<int64_t>(bytes)};
  }

  // Calls `visit(corner)` for each tile of results that this block computes. Under a causal mask
  // the last queries and the first keys have the most work, so they start first.
  template <class Visit>
  __device__ static void ForEachCorner(const Problem& p, const Tasks& tasks, const Visit& visit) {
    ForEachBlockTask(tasks.count, [&](int64_t task) {
      Corner corner = tasks[task];
      corner.row = (kOwnsKeys ? corner.row : tasks.blocks - 1 - corner.row) * kOwn;
      do {
        visit(corner);
        corner.column += kWidth;
      } while (kMaySlice && corner.column < p.width);
    });
  }

  // `own` has the head of the queries, even if the block owns keys. A careful sweep keeps the
  // NaNs and infinities of hidden entries out of the sums, and is slower.
  __device__ Sweep(const Problem& problem, const Corner& own, bool careful)
      : p_(problem), own_(own), key_head_(own.head / problem.by_group), careful_(careful) {}

  // Calls `visit()` for each tile of the other side that is not wholly hidden. The next tile
  // arrives meanwhile. `begin` is a multiple of `kStep`.
  template <class Visit>
  __device__ void Run(int64_t begin, int64_t end, const Visit& visit) {
    if constexpr (kOwnsKeys) {
      begin = std::max(begin, (own_.row - p_.diagonal) & -int64_t{kStep});
    } else {
      end = std::min(end, std::min(own_.row + kOwn, p_.queries) + p_.diagonal);
    }
    if (begin >= end) return;
    __syncthreads();
    PLAIT_ROLLED
    for (int role = 0; role < kOwnRoles && !sliced(); ++role) FetchOwn(role, 0);
    if constexpr (kPass == Pass::kQueryGrad) FetchTerms(own_.row, 0);
    const T* next[2];
    Unrolled<2>([&](int role) {
      next[role] = OtherOperand(role).template At<T>(CornerOf(!kOwnsKeys, begin, own_.column));
    });
    // The first round only fetches.
    PLAIT_ROLLED
    for (other_ = begin - kStep; other_ < end; other_ += kStep) {
      if (other_ >= begin) AwaitTiles();
      if (other_ + kStep < end) FetchOthers(other_ + kStep, next);
      if (other_ < begin) continue;
      if (p_.mask.rows > 0 && !(one_mask_row() ? ReadMask<1>() : ReadMask<8>())) continue;
      // Slices and care take barriers, which all warps must reach.
      if (sliced() || careful_ || __any_sync(kAllLanes, WarpSeesAny())) visit();
    }
  }

  // The functions below are for `visit`.

  // Returns the dot products of the two sides' rows: q · k or dy · v.
  __device__ Scores Dots(Role role) const {
    Scores dots;
    int64_t column = 0;
    do {
      if (sliced()) {
        __syncthreads();
        FetchOwn(role, column);
        buffers().others[kSpare].Fetch(OtherOperand(role), CornerOf(!kOwnsKeys, other_, column));
        AwaitTiles();
      }
      AddDots(buffers().own[role], sliced() ? buffers().others[kSpare] : OtherTile(role), dots);
      column += kWidth;
    } while (sliced() && column < p_.of_keys[role].columns);
    return dots;
  }

  // Returns the scores, with -inf for those that are hidden or out of range.
  __device__ Scores MaskedScores() const {
    Scores scores = Dots(kScoring);
    if (biased_) {
      const int per_query = one_mask_row() ? 0 : 1;
      const auto own = buffers().bias.From(FirstQuery() * per_query, FirstKey());
      scores.ForEach([&](int i, int j, float& score) {
        const float bias = own[Query(i, j) * per_query][Key(i, j)];
        score = fmaf(bias == -kInfinity ? 0 : score, p_.scale, bias);
      });
    } else {
      scores.ForEach([&](int, int, float& score) { score *= p_.scale; });
    }
    const Extent tile = extent();
    if (tile.queries < kQueries || tile.keys < kKeys || tile.diagonal < kKeys - 1) {
      // Counting from the lane's first column leaves a constant on one side of each comparison.
      const int first = Scores::Column(0);
      scores.ForEach([&](int i, int j, float& score) {
        const int row = Scores::Row(i), column = Scores::Column(j, 0);
        const int begin = kOwnsKeys ? row - tile.diagonal - first : 0;
        const int end = kOwnsKeys ? (row < tile.keys ? tile.queries : 0) : tile.KeysSeenBy(row);
        if (column < begin || column >= end - first) score = -kInfinity;
      });
    }
    return scores;
  }

  // Returns the terms of the query of a score.
  __device__ QueryTerms Terms(int i, int j) const {
    const auto own = buffers().terms[kOwnsKeys ? Stage(other_) : 0].From(FirstQuery(), 0);
    const Pack<float, 4> terms = *PacksAt<float, 4>(own[Query(i, j)]);
    return {terms[0], terms[1], terms[2]};
  }

  // Adds the other side's rows, times the weights, to the sums. It must follow the tile's `Dots`.
  __device__ void AddWeighted(const Scores& weights, Role role, Sums& sums) const {
    if (careful_) ExtractNonFinite(weights, OtherTile(role), sums);
    AddProduct(weights, OtherTile(role), sums);
  }

 private:
  static constexpr int kQueries = kOwnsKeys ? kStep : kOwn;
  static constexpr int kKeys = kOwnsKeys ? kOwn : kStep;
  static constexpr int kOwnRoles = kPass == Pass::kForward ? 1 : 2;
  static constexpr int kSpare = kMaySlice ? 4 : 0;

  using Bias = Tile<float, kQueries, kKeys, kOwnsKeys ? 4 : 8>;

  struct Buffers {
    Tile<T, kOwn, kWidth> own[kOwnRoles];
    // There are two stages of both roles, and then a spare tile for slices.
    Tile<T, kStep, kWidth> others[kMaySlice ? 5 : 4];
    Tile<float, kPass == Pass::kForward ? 1 : kQueries, 4, 0> terms[2];
    Bias bias;  // Only its first row exists if all queries have the same mask.
  };

  // Describes the current tile of scores, counting from its corner.
  struct Extent {
    __device__ int KeysSeenBy(int query) const {
      return query < queries ? std::min(keys, query + diagonal + 1) : 0;
    }

    int queries, keys, diagonal;
  };

  __device__ static Buffers& buffers() { return *Shared<Buffers>(); }
  __device__ static int Stage(int64_t row) { return (row & kStep) == 0 ? 0 : 1; }

  // These place a thread's first score in the tile, and its others relative to that.
  __device__ static int FirstQuery() { return kOwnsKeys ? Scores::Column(0) : Scores::Row(0); }
  __device__ static int FirstKey() { return kOwnsKeys ? Scores::Row(0) : Scores::Column(0); }
  __device__ static int Query(int i, int j) { return kOwnsKeys ? Scores::Column(j, 0) : 8 * i; }
  __device__ static int Key(int i, int j) { return kOwnsKeys ? 8 * i : Scores::Column(j, 0); }

  __device__ bool sliced() const { return kMaySlice && p_.width > kWidth; }
  __device__ bool one_mask_row() const { return p_.mask.strides[2] == 0; }
  __device__ int64_t top_query() const { return kOwnsKeys ? other_ : own_.row; }
  __device__ int64_t left_key() const { return kOwnsKeys ? own_.row : other_; }

  __device__ Extent extent() const {
    return {Clamp(p_.queries - top_query(), 0, kQueries), Clamp(p_.keys - left_key(), 0, kKeys),
            Clamp(p_.diagonal + top_query() - left_key(), -kQueries, kKeys)};
  }

  __device__ bool WarpSeesAny() const {
    const Extent tile = extent();
    const int top = Warp() * Scores::kBand;
    if (kOwnsKeys) return top < tile.KeysSeenBy(tile.queries - 1);
    return top < tile.queries && top + Scores::kBand + tile.diagonal > 0;
  }

  __device__ Corner CornerOf(bool of_keys, int64_t row, int64_t column) const {
    return {own_.batch, of_keys ? key_head_ : own_.head, row, column};
  }
  __device__ const Operand& OtherOperand(int role) const {
    return (kOwnsKeys ? p_.of_queries : p_.of_keys)[role];
  }
  __device__ auto& OtherTile(Role role) const { return buffers().others[2 * Stage(other_) + role]; }

  __device__ void FetchOwn(int role, int64_t column) const {
    buffers().own[role].Fetch((kOwnsKeys ? p_.of_keys : p_.of_queries)[role],
                              CornerOf(kOwnsKeys, own_.row, column));
  }

  __device__ void FetchTerms(int64_t row, int stage) const {
    buffers().terms[stage].Fetch(p_.terms, CornerOf(false, row, 0));
  }

  // Fetches the other side's tiles from `row` on, and moves their addresses on to the next tiles.
  __device__ void FetchOthers(int64_t row, const T** from) const {
    const int rows = Clamp((kOwnsKeys ? p_.queries : p_.keys) - row, 0, kStep);
    Unrolled<2>([&](int role) {
      const Operand& operand = OtherOperand(role);
      buffers().others[2 * Stage(row) + role].Fetch(
          operand, from[role], rows, Clamp(operand.columns - own_.column, 0, kWidth));
      from[role] += kStep * operand.strides[2];
    });
    if constexpr (kOwnsKeys) FetchTerms(row, Stage(row));
  }

  // Turns the tile's mask into a bias, and returns whether it leaves any entry visible. The tiles
  // of a padding mask are nearly all either skipped or found to need no bias. A thread makes
  // `kInFlight` loads before it waits for the first.
  template <int kInFlight>
  __device__ bool ReadMask() {
    constexpr int kDown = kThreads / kKeys;
    const Operand& mask = p_.mask;
    const Extent tile = extent();
    const auto key = static_cast<int>(Thread() % kKeys);
    const int queries = key >= tile.keys ? 0 : kInFlight == 1 ? 1 : tile.queries;
    auto top = static_cast<int>(Thread() / kKeys);
    const int64_t step = kDown * mask.strides[2];
    int64_t offset = mask.Offset(CornerOf(false, top_query() + top, left_key() + key));
    bool visible = false, biased = false;
    PLAIT_ROLLED
    for (; top < queries; top += kInFlight * kDown, offset += kInFlight * step) {
      uint32_t bits[kInFlight] = {};
      const auto load = [&]<class Bits>(Bits) {
        const Bits* from = reinterpret_cast<const Bits*>(mask.first) + offset;
        Unrolled<kInFlight>([&](int n) {
          if (top + n * kDown < queries) bits[n] = *from;
          from += step;
        });
      };
      if (p_.mask_bytes == 1) {
        load(uint8_t{0});
      } else if (p_.mask_bytes == 2) {
        load(uint16_t{0});
      } else {
        load(uint32_t{0});
      }
      Unrolled<kInFlight>([&](int n) {
        const float bias = BiasOf(bits[n], mask.dtype, p_.mask_bytes);
        const bool real = top + n * kDown < queries;
        if (real) buffers().bias.at[top + n * kDown][key] = bias;
        visible |= real && bias != -kInfinity;
        biased |= bias != 0;
      });
    }
    biased_ = AnyInBlock(biased);
    return !biased_ || AnyInBlock(visible);
  }

  const Problem& p_;
  Corner own_;
  int64_t key_head_;
  bool careful_;
  int64_t other_ = 0;    // This is the first row of the current tile of the other side.
  bool biased_ = false;  // The mask changes some score of the current tile.
};

// Calls `attempt(careful)`, which returns whether the thread's sums are finite. If any are not, a
// weight of 0 may have met a NaN or an infinity, so the block makes a second, careful attempt.
template <class Attempt>
__device__ void WithCareIfNeeded(const Attempt& attempt) {
  PLAIT_ROLLED
  for (int careful = 0; careful < 2; ++careful) {
    if (!AnyInBlock(!attempt(careful != 0))) break;
  }
}

}  // namespace plait::internal::cuda::attention
