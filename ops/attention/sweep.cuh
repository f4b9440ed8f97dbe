// Defines the loop that all of attention's kernels share, after FlashAttention-2 (Dao, 2023). A
// block owns some queries, and sweeps over the keys a tile at a time, or else owns some keys and
// sweeps over the queries. It alone sums its own rows' results, so the order of each sum is fixed.
#pragma once

#include "plait/ops/attention/kernels.h"
#include "plait/ops/attention/mask.cuh"

namespace plait::internal::cuda::tiled::attention {

enum class Pass : uint8_t { kForward, kQueryGrad, kKeyGrad };

// Each side of the scores has two operands: q and dy for the queries, and k and v for the keys.
enum Role : uint8_t { kScoring, kCarrying };

// Weights are at most 1. In f16 they are multiplied by a power of two, so that small ones keep
// their bits.
template <class T>
inline constexpr int kLiftBits = std::is_same_v<T, __half> ? 15 : 0;
template <class T>
inline constexpr float kWeightLift = 1 << kLiftBits<T>;

// A weight is exp(score - largest). In half types, one multiply-add takes a dot product to that
// exponent. Its rounding error grows with the row's largest score, so beyond this magnitude, and in
// f32, the difference is taken first.
template <class T>
inline constexpr float kModerate = kIsHalf<T> ? 1024 : -1;

// Holds what the gradients need to know of a query. One that takes no part has an `inverse` of 0.
struct QueryTerms {
  float
      offset;  // A lifted weight is 2^(score log2(e) + offset). It is NaN if that is not moderate.
  float mean;  // This is y · dy, the weighted mean of the gradients of the query's weights.
  float largest;
  float inverse;  // This is 1 / the sum of exp(score - largest).
};

// Describes the inputs of a launch.
struct Problem {
  using enum AttentionParameters::Input;

  // The scratch before `scratch_offset` is the caller's.
  Problem(const AttentionParameters& parameters, const Signature& signature, Setup& setup,
          int64_t scratch_offset = 0)
      : of_queries{Factor(signature.inputs[kQueries])},
        of_keys{Factor(signature.inputs[kKeys]), Factor(signature.inputs[kValues])},
        mask(signature.inputs[kMask], setup, scratch_offset),
        batches(static_cast<int>(signature.inputs[kQueries].shape[0])),
        heads(static_cast<int>(signature.inputs[kQueries].shape[1])),
        queries(static_cast<int>(signature.inputs[kQueries].shape[2])),
        keys(static_cast<int>(signature.inputs[kKeys].shape[2])),
        group(static_cast<int>(heads / signature.inputs[kKeys].shape[1])),
        by_group(group),
        width(std::max({of_keys[kScoring].columns, of_keys[kCarrying].columns, 1})),
        diagonal(static_cast<int>(
            std::clamp<int64_t>(parameters.diagonal.value_or(keys), -queries, keys))),
        scale(parameters.scale) {
    setup.LimitAxes(signature, kLongestAxis);
    const bool adds = mask.elements.rows > 0 && IsFloat(mask.elements.dtype);
    const bool defers = !adds && scale > 0 && scale <= 1;
    early_scale = defers ? 1 : scale;
    late_scale = defers ? scale : 1;
  }

  void Start(const Stream& stream) {
    of_queries[kScoring].Bind(stream, stream.input(kQueries));
    of_keys[kScoring].Bind(stream, stream.input(kKeys));
    of_keys[kCarrying].Bind(stream, stream.input(kValues));
    mask.Start(stream, stream.input(kMask));
  }

  std::array<Factor, 2> of_queries, of_keys;  // A Role indexes these.
  Mask mask;
  Operand terms;  // These are the QueryTerms, as f32 [B, H, Lq, 4].
  int batches, heads, queries, keys;
  int group;  // This many heads share a key head.
  Divisor by_group;
  int width;  // This is the larger head size.
  int diagonal;
  // A score is (dot product × early_scale + bias) × late_scale. One of the two is 1. Where it can,
  // the scale comes late, as part of the exponent's multiply-add.
  float scale, early_scale, late_scale;
};

// Numbers the blocks of rows of all heads. It takes `turns` heads at a time, with the first block
// of each, then the second of each, and so on.
struct Tasks {
  Tasks() = default;
  Tasks(int64_t batch_count, int64_t head_count, int64_t block_count, int64_t most_turns = 1)
      : batches(batch_count),
        heads(head_count),
        blocks(block_count),
        turns(CeilDiv(batches * heads, CeilDiv(batches * heads, most_turns))),
        count(RoundUp(batches * heads, turns) * blocks),
        by_heads(heads),
        by_blocks(blocks),
        by_turns(turns) {}

  // Calls `visit(corner)` with each of this block's tasks: a batch and a head, with the number of a
  // block as the row.
  template <class Visit>
  __device__ void ForEach(const Visit& visit) const {
    ForEachBlockTask(count, [&](int64_t task) {
      const int64_t round = task / by_turns, group = round / by_blocks;
      const int64_t matrix = task + (group - round) * turns, batch = matrix / by_heads;
      if (batch >= batches) return;
      visit(Corner{static_cast<int>(batch), static_cast<int>(matrix - batch * heads),
                   static_cast<int>(round - group * blocks), 0});
    });
  }

  int64_t batches = 0, heads = 0, blocks = 0, turns = 1, count = 0;
  Divisor by_heads, by_blocks, by_turns;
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

template <class T, int kWidth, Pass kPass, bool kWgmma = kHasWgmma && kIsHalf<T>>
class Sweep {
 public:
  static constexpr bool kOwnsKeys = kPass == Pass::kKeyGrad;
  static constexpr bool kMaySlice = kWidth == kWidest<T>;
  // The block owns `kOwn` rows, and visits `kStep` of the other side's at a time. More would take
  // too many registers or, without wgmma, more than the 99 KiB of shared memory that some GPUs
  // allow.
  static constexpr int kOwn = kPass == Pass::kForward && kIsHalf<T> ? 128 : 64;
  static constexpr int kStep = kMaySlice && !kWgmma ? 32 : 64;
  // The registers of a multiprocessor should hold this many blocks.
  static constexpr int kResidentBlocks = kWgmma && !kMaySlice && !kOwnsKeys ? 3 : 2;

  using Scores = Fragment<kOwn, kStep>;
  using Sums = Fragment<kOwn, kWidth>;

  // Under a causal mask, the blocks with the most work must start first, among as many heads as
  // fill the GPU twice. More heads would push each other's rows out of the L2 cache.
  static Tasks TasksOf(const Problem& p, const Gpu& gpu) {
    const int64_t blocks = CeilDiv(kOwnsKeys ? p.keys : p.queries, kOwn);
    const int64_t turns =
        p.diagonal < p.keys ? CeilDiv(int64_t{4} * gpu.multiprocessors, blocks) : 1;
    return {p.batches, kOwnsKeys ? p.heads / p.group : p.heads, blocks, turns};
  }

  static int64_t SharedBytes(const Problem& p) {
    static_assert(kWgmma || kBarrierBytes + sizeof(Buffers) <= 99 << 10);
    const size_t used = p.width > kWidth ? sizeof(Buffers) : offsetof(Buffers, spare);
    return kBarrierBytes + static_cast<int64_t>(std::max(used, sizeof(Results<kOwn, kWidth>)));
  }

  // Only sm_90 may run the code with wgmma, which needs at least as much shared memory.
  static Grid GridOf(const Problem& p, const Tasks& tasks, const Gpu& gpu) {
    const int64_t bytes = gpu.generation == 9 ? Sweep<T, kWidth, kPass, kIsHalf<T>>::SharedBytes(p)
                                              : Sweep<T, kWidth, kPass, false>::SharedBytes(p);
    return {tasks.count, kThreads, 1, bytes};
  }

  // Calls `visit(corner)` for each tile of results that this block computes. The last queries and
  // the first keys come first.
  template <class Visit>
  __device__ static void ForEachCorner(const Problem& p, const Tasks& tasks, const Visit& visit) {
    InitTiles<kWgmma>();
    tasks.ForEach([&](Corner corner) {
      corner.row =
          (kOwnsKeys ? corner.row : static_cast<int>(tasks.blocks) - 1 - corner.row) * kOwn;
      do {
        visit(corner);
        corner.column += kWidth;
      } while (kMaySlice && corner.column < p.width);
    });
  }

  // `own` has the head of the queries, even if the block owns keys. A careful sweep keeps the
  // NaNs and infinities of hidden entries out of the sums, and is slower.
  __device__ Sweep(const Problem& problem, const Corner& own, bool careful)
      : p_(problem),
        own_(own),
        key_head_(static_cast<int>(own.head / problem.by_group)),
        careful_(careful) {}

  // Calls `visit(dots)` with q · k for each tile of the other side that is not wholly hidden. The
  // next tile arrives meanwhile. `begin` is a multiple of `kStep`.
  template <class Visit>
  __device__ void Run(int begin, int end, const Visit& visit) {
    if constexpr (kOwnsKeys) {
      begin = std::max(begin, (own_.row - p_.diagonal) & -kStep);
    } else {
      end = std::min(end, std::min(own_.row + kOwn, p_.queries) + p_.diagonal);
    }
    if (begin >= end) return;
    __syncthreads();
    Advance(begin, end);
    if (next_.row >= end) return;
    PLAIT_ROLLED
    for (int role = 0; role < kOwnRoles && !sliced(); ++role) FetchOwn(role, 0);
    if constexpr (kPass == Pass::kQueryGrad) FetchTerms(own_.row, 0);
    PLAIT_ROLLED
    do {
      current_ = next_;
      AwaitTiles<kWgmma>();
      Scores dots = Dots(kScoring, [&] { Advance(current_.row + kStep, end); });
      visit(dots);
    } while (next_.row < end);
  }

  // The functions below are for `visit`. fragments.cuh explains `prepare` and `meanwhile`.

  // Returns the dot products of the two sides' rows: q · k or dy · v.
  template <class Meanwhile>
  __device__ Scores Dots(Role role, const Meanwhile& meanwhile) const {
    Buffers& b = buffers();
    Scores dots;
    int column = 0;
    PLAIT_ROLLED
    do {
      if (sliced()) {
        __syncthreads();
        FetchOwn(role, column);
        Fetch<kWgmma>(b.spare, OtherOperand(role),
                      CornerOf(!kOwnsKeys, current_.row, column).Opaque());
        AwaitTiles<kWgmma>();
      }
      AddDots<kWgmma, !kMaySlice>(b.own[role], sliced() ? b.spare : OtherTile(role), dots, [&] {
        if (column == 0) meanwhile();
      });
      column += kWidth;
    } while (sliced() && column < p_.of_keys[role].columns);
    return dots;
  }

  // Turns q · k into the scores over `late_scale`, with -inf for those hidden or out of range.
  __device__ void Score(Scores& scores) const {
    const Corner corner = CornerAt(current_.row);
    if ((current_.summary & kChanges) != 0) {
      p_.mask.Apply<kOwnsKeys>(corner.Opaque(), p_.early_scale, scores);
    } else if (p_.early_scale != 1) {
      scores.ForEach([&](int, int, float& score) { score *= p_.early_scale; });
    }
    const int queries = p_.queries - corner.row, keys = p_.keys - corner.column;
    const int diagonal = p_.diagonal + corner.row - corner.column;
    if (queries >= kQueries && keys >= kKeys && diagonal >= kKeys - 1) return;
    const Extent tile{Clamp(queries, 0, kQueries), Clamp(keys, 0, kKeys),
                      Clamp(diagonal, -kQueries, kKeys)};
    // Counting from the lane's first column leaves a constant on one side of each comparison.
    const int first = Scores::Column(0), top = Scores::Row(0);
    scores.ForEach([&](int i, int j, float& score) {
      const int row = Scores::Row(i, top), column = Scores::Column(j, 0);
      const int begin = kOwnsKeys ? row - tile.diagonal - first : 0;
      const int end = kOwnsKeys ? (row < tile.keys ? tile.queries : 0) : tile.KeysSeenBy(row);
      if (column < begin || column >= end - first) score = -kInfinity;
    });
  }

  // Returns the terms of the query of the thread's first score.
  __device__ const QueryTerms* FirstTerms() const {
    const auto& terms = buffers().terms[kOwnsKeys ? current_.stage : 0];
    return reinterpret_cast<const QueryTerms*>(
        terms.at[kOwnsKeys ? Scores::Column(0) : Scores::Row(0)]);
  }

  // Returns the query of a score, counting from that of the thread's first.
  __device__ static int Query(int i, int j) {
    return kOwnsKeys ? Scores::Column(j, 0) : Scores::Row(i, 0);
  }

  // If the sweep is careful, this prepares for `AddWeighted` as `ExtractNonFinite` does.
  template <class SignOf>
  __device__ void TakeCare(const Scores& weights, const SignOf& sign_of, Role role,
                           Sums& sums) const {
    if (careful_) ExtractNonFinite(weights, sign_of, OtherTile(role), sums);
  }

  // Adds the other side's rows, times the weights, to the sums. It must follow the tile's `Dots`.
  template <class Prepare, class Meanwhile>
  __device__ void AddWeighted(const Scores& weights, Role role, Sums& sums, const Prepare& prepare,
                              const Meanwhile& meanwhile) const {
    AddProduct<kWgmma>(weights, OtherTile(role), sums, prepare, meanwhile);
  }

 private:
  static constexpr int kQueries = kOwnsKeys ? kStep : kOwn;
  static constexpr int kKeys = kOwnsKeys ? kOwn : kStep;
  static constexpr int kOwnRoles = kPass == Pass::kForward ? 1 : 2;

  struct Buffers {
    Tile<T, kOwn, kWidth> own[kOwnRoles];
    Tile<T, kStep, kWidth> others[2][2];  // A stage and a Role index these.
    PaddedTile<float, kPass == Pass::kForward ? 1 : kQueries, 4, 0> terms[2];
    Tile<T, kStep, kWidth> spare;  // It exists only for slices.
  };

  // Describes a tile of the other side.
  struct Stop {
    int row;
    unsigned summary;
    int stage;
  };

  // Describes a tile of scores, counting from its corner.
  struct Extent {
    __device__ int KeysSeenBy(int query) const {
      return query < queries ? std::min(keys, query + diagonal + 1) : 0;
    }

    int queries, keys, diagonal;
  };

  __device__ static Buffers& buffers() { return *TileMemory<Buffers>(); }

  __device__ bool sliced() const { return kMaySlice && p_.width > kWidth; }

  // Returns the first query and key of the scores with the other side's rows from `row` on.
  __device__ Corner CornerAt(int row) const {
    return {own_.batch, own_.head, kOwnsKeys ? row : own_.row, kOwnsKeys ? own_.row : row};
  }
  __device__ Corner CornerOf(bool of_keys, int row, int column) const {
    return {own_.batch, of_keys ? key_head_ : own_.head, row, column};
  }
  __device__ const Factor& OtherOperand(int role) const {
    return (kOwnsKeys ? p_.of_queries : p_.of_keys)[role];
  }
  __device__ auto& OtherTile(Role role) const { return buffers().others[current_.stage][role]; }

  __device__ void FetchOwn(int role, int column) const {
    Fetch<kWgmma>(buffers().own[role], (kOwnsKeys ? p_.of_keys : p_.of_queries)[role],
                  CornerOf(kOwnsKeys, own_.row, column).Opaque());
  }

  __device__ void FetchTerms(int row, int stage) const {
    CopyPacks(buffers().terms[stage], p_.terms, CornerOf(false, row, 0));
  }

  // Starts to fetch the first tile from `row` on that the mask does not hide, if there is one.
  __device__ void Advance(int row, int end) {
    PLAIT_ROLLED
    for (; row < end; row += kStep) {
      next_.summary = p_.mask.Summary<kQueries, kKeys>(CornerAt(row));
      if ((next_.summary & kShows) != 0) break;
    }
    next_.row = row;
    if (row >= end) return;
    next_.stage ^= 1;
    Unrolled<2>([&](int role) {
      Fetch<kWgmma>(buffers().others[next_.stage][role], OtherOperand(role),
                    CornerOf(!kOwnsKeys, row, own_.column));
    });
    if constexpr (kOwnsKeys) FetchTerms(row, next_.stage);
  }

  const Problem& p_;
  Corner own_;
  int key_head_;
  bool careful_;
  Stop current_{}, next_{};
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

}  // namespace plait::internal::cuda::tiled::attention
