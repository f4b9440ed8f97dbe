// Provides what row-wise kernels share.
//
// A team takes each row: part of a warp for a short one, and up to a whole block for a long one.
// Each thread reads a few packs of it, with all those loads in flight at once, and keeps them in
// registers from pass to pass. A row that is too long for that is read again at each pass.
#pragma once

#include <bit>
#include <vector>

#include "plait/runtime/cuda/indexer.cuh"
#include "plait/runtime/cuda/packs.cuh"
#include "plait/runtime/cuda/threads.cuh"

namespace plait::internal::cuda {

// Describes the dense rows, along the last axis, of up to three inputs that have one shape.
struct Rows {
  int64_t count;
  int64_t length;
  Indexer<3> starts;
};

// Counts the packs of a row. A row with more than an int can count is taken element by element.
template <int kWidth>
using PackIndex = std::conditional_t<kWidth == 1, int64_t, int>;

inline constexpr int kRowThreads = 512;
// A thread holds this many elements of its row, unless its kernel asks for fewer.
inline constexpr int kHeldElements = 32;

// Holds a thread's share of the first `packs` of a row. `read(i)` gives the memory of pack i, and
// `decode(i, memory)` the item that the passes work on. They are separate so that no load waits for
// another. If the share is held in registers, each pass finds the items as the last one left them.
template <int kWidth, int kPacks, bool kIsHeld, class Read, class Decode>
class RowShare {
 public:
  using Index = PackIndex<kWidth>;
  static constexpr bool kHeld = kIsHeld;

  __device__ RowShare(Index packs, const Read& read, const Decode& decode)
      : packs_(packs), read_(read), decode_(decode) {
    if constexpr (kHeld) {
      Fetch(Own(), [&](Index /*i*/, int j, const Item& item) { items_[j] = item; });
    }
  }

  // Calls `visit(i, item)` for each of the thread's packs.
  template <class Visit>
  __device__ void ForEach(const Visit& visit) {
    if constexpr (kHeld) {
      ForEachFrom(Own(), [&](Index i, int j) { visit(i, items_[j]); });
    } else {
      PLAIT_ROLLED
      for (Index first = Own(); first < packs_; first += kPacks * Team()) {
        Fetch(first, [&](Index i, int /*j*/, Item item) { visit(i, item); });
      }
    }
  }

  // Returns the sum of `term(item)` over the whole row. The whole block must call it.
  template <class Term>
  __device__ float Sum(const Term& term) {
    float sum = 0;
    ForEach([&](Index /*i*/, Item& item) { sum += term(item); });
    return FoldTeam(sum, Plus());
  }

 private:
  using Memory = std::invoke_result_t<Read, Index>;
  using Item = std::invoke_result_t<Decode, Index, Memory>;

  static __device__ int Own() { return static_cast<int>(threadIdx.x); }
  static __device__ int Team() { return static_cast<int>(blockDim.x); }

  template <class Work>
  __device__ void ForEachFrom(Index first, const Work& work) const {
    PLAIT_UNROLLED
    for (int j = 0; j < kPacks; ++j) {
      if (const Index i = first + j * Team(); i < packs_) work(i, j);
    }
  }

  template <class Take>
  __device__ void Fetch(Index first, const Take& take) const {
    std::array<Memory, kPacks> memory{};
    ForEachFrom(first, [&](Index i, int j) { memory[j] = read_(i); });
    ForEachFrom(first, [&](Index i, int j) { take(i, j, decode_(i, memory[j])); });
  }

  Index packs_;
  const Read& read_;
  const Decode& decode_;
  // Without the initialiser, the compiler keeps these registers live from the kernel's start.
  std::array<Item, kHeld ? kPacks : 0> items_{};
};

// Returns a share that is not held, for a kernel of one pass or a row that is too long to hold.
template <int kWidth, int kPacks = 4, class Read, class Decode>
__device__ auto StreamRow(PackIndex<kWidth> packs, const Read& read, const Decode& decode) {
  return RowShare<kWidth, kPacks, false, Read, Decode>(packs, read, decode);
}

// Calls `passes(share)`, with a share that is held if the rows are in packs and short enough.
template <int kWidth, int kElements = kHeldElements, class Read, class Decode, class Passes>
__device__ void WithRowShare(const Rows& rows, PackIndex<kWidth> packs, const Read& read,
                             const Decode& decode, const Passes& passes) {
  if constexpr (kWidth > 1) {
    if (rows.length <= int64_t{kElements} * kRowThreads) {
      return passes(RowShare<kWidth, kElements / kWidth, true, Read, Decode>(packs, read, decode));
    }
  }
  passes(StreamRow<kWidth>(packs, read, decode));
}

// Decides how a row kernel is launched.
class RowPlan {
 public:
  struct Needs {
    std::vector<int> inputs;  // These inputs are made of rows.
    int held_elements = kHeldElements;
    int64_t shared_bytes = 0;  // Each team would like this much, after the block's kTeamBytes.
    int64_t task_rows = 1;     // A team takes this many rows at a time.
    int sm_margin = 0;
  };

  RowPlan(const Signature& signature, const Gpu& gpu, const Needs& needs)
      : dtype_(signature.inputs[0].dtype) {
    const auto width = static_cast<int>(kVectorBytes / SizeOf(dtype_));
    const int64_t length = signature.inputs[0].shape.back();
    const auto aligned = [&](const Layout& operand) { return operand.offset % width == 0; };
    // Packs change the order of a row's sums, and depend on its alignment.
    packed_ = !signature.reproducible && length % width == 0 && length / width < INT32_MAX / 2 &&
              std::ranges::all_of(signature.inputs, aligned) &&
              std::ranges::all_of(signature.outputs, aligned);
    std::vector<Layout> starts;
    for (const int index : needs.inputs) {
      const Layout& input = signature.inputs[index];
      packed_ = packed_ && IsPacked(input, width);
      starts.push_back(input.Leading(input.rank() - 1));
    }
    rows_ = {starts[0].size(), length, Indexer<3>(starts)};
    ChooseGrid(gpu, needs, packed_ ? width : 1);
  }

  const Rows& rows() const { return rows_; }
  const Grid& grid() const { return grid_; }
  // Returns whether a block has the shared memory that its teams would like. If not, they get none.
  bool has_room() const { return grid_.shared_bytes > kTeamBytes; }
  // These two choose the kernel's instance.
  DType dtype() const { return dtype_; }
  bool packed() const { return packed_; }

 private:
  void ChooseGrid(const Gpu& gpu, const Needs& needs, int width) {
    constexpr int64_t kFewestBytes = 64;  // A team reads this much at once, if its row has it.
    constexpr int kSmallestBlock = 128;
    const int64_t packs = rows_.length / width;
    const int64_t threads = std::max(CeilDiv(rows_.length, width > 1 ? needs.held_elements : 8),
                                     std::min(packs, kFewestBytes / SizeOf(dtype_) / width));
    grid_.width =
        static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(threads, kRowThreads)));
    // Only a launch of so few blocks is sure to leave multiprocessors free, so they must be large.
    grid_.height = std::max((needs.sm_margin > 0 ? kRowThreads : kSmallestBlock) / grid_.width, 1);

    const int64_t room = gpu.shared_bytes - kTeamBytes;
    const int64_t each = needs.shared_bytes <= room ? needs.shared_bytes : 0;
    while (grid_.height * each > room) grid_.height /= 2;
    grid_.shared_bytes = kTeamBytes + grid_.height * each;

    grid_.blocks = CeilDiv(CeilDiv(rows_.count, needs.task_rows), grid_.height);
    if (needs.sm_margin > 0) {
      grid_.blocks = std::min<int64_t>(grid_.blocks, gpu.multiprocessors - needs.sm_margin);
    }
  }

  DType dtype_;
  bool packed_;
  Rows rows_;
  Grid grid_;
};

}  // namespace plait::internal::cuda
