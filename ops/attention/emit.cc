// Emits attention's kernels. The queries stay at their position, and the chunks of keys and values
// go round a ring, which has one position unless the keys' sequence is split.
#include <algorithm>
#include <array>

#include "plait/ops/attention/kernels.h"
#include "plait/ops/attention/operators.h"
#include "plait/ops/attention/stripes.h"

namespace plait::internal {
namespace {

// Reads the inputs of attention, or of one of its gradients, at one position.
struct AttentionPiece : AttentionInput, AttentionAxis {
  static Operand Nothing(const Piece& piece) { return piece.Temporary(DType::kF32, {0}); }

  static bool HasRows(const Operand& x) { return x.layout.Leading(kLast).size() > 0; }

  // Returns the mask with four axes, still unrepeated.
  static Operand MaskAt(const Piece& piece) {
    if (!HasMask(piece.input_count())) return Nothing(piece);
    const Operand& mask = piece.input(piece.input_count() - 1);
    Shape padded = mask.shape();
    padded.insert(padded.begin(), kRank - padded.size(), 1);
    return mask.Broadcast(padded);
  }

  // The diagonal is that of the whole tensors.
  static AttentionParameters ParametersOf(const AttentionForm& form, const Piece& piece) {
    const Shape q = piece.whole_input(kQueries);
    return {static_cast<float>(ScaleOf(form, q[kLast])),
            DiagonalOf(form.causal, q[kSequence], piece.whole_input(kKeys)[kSequence])};
  }
};

class RingAttention : AttentionPiece {
 public:
  static std::vector<Ring> RingsOf(Lowering& node) {
    return Ring::Along(node, node.inputs[kKeys]->distribution.splits[kSequence].over);
  }

  RingAttention(const AttentionForm& form, Lowering& node, Ring& ring)
      : form_(form),
        node_(node),
        ring_(ring),
        whole_(ParametersOf(form, ring[0])),
        striped_(ring.size() > 1 && whole_.diagonal),
        q_(Rows(kQueries)),
        chunks_{Rows(kKeys), Rows(kValues)},
        masks_(ring.Each(MaskAt)) {
    const Shape mask = node.inputs.back()->distribution.shape();
    if (striped_ && masked() && mask.size() > 1 && mask.end()[-2] > 1) {
      masks_ = Stripe(ring, SplitOf(kQueries), masks_);
    }
  }

  void Forward() {
    PlanBuilder& plan = ring_.plan();
    const auto has_keys = [](const Operand& chunk) { return chunk.shape()[kSequence] > 0; };
    const int64_t launches = std::ranges::count_if(chunks_[0], has_keys);
    PerRank y, sums, folds;
    for (int r = 0; r < ring_.size(); ++r) {
      const int64_t features = chunks_[1][r].shape()[kLast];
      y.push_back(NewLike(q_[r], ring_[r], q_[r].dtype(), features));
      const bool widens = launches > 1 && IsHalf(y[r].dtype());
      sums.push_back(widens ? NewLike(q_[r], ring_[r], DType::kF32, features) : y[r]);
      folds.push_back(launches > 1 || node_.needed[1] ? NewLike(q_[r], ring_[r], DType::kF32, 2)
                                                      : Nothing(ring_[r]));
      if (launches > 0) continue;
      plan.Fill(y[r], 0);
      plan.Fill(folds[r], 0);
    }

    std::vector<int64_t> done(ring_.size());
    const auto no_results = [](Piece& /*piece*/, int /*owner*/) { return std::vector<Operand>(); };
    ring_.Circulate(chunks_, no_results, [&](const Ring::Visit& at) {
      const int r = at.rank;
      if (!HasRows(q_[r]) || !has_keys(at.chunk[0])) return;
      const bool resumes = done[r] > 0;
      const bool finishes = ++done[r] == launches;
      std::vector inputs = {q_[r], at.chunk[0], at.chunk[1], MaskFor(at)};
      if (resumes) inputs.insert(inputs.end(), {sums[r], folds[r]});
      plan.Launch(AttentionKernel{ParametersFor(at), resumes, finishes, form_.empty_is_nan,
                                  form_.clears_nan},
                  inputs, {finishes ? y[r] : sums[r], folds[r]});
    });
    Deliver(y, 0, kQueries);
    Deliver(folds, 1, kQueries);
  }

  // The gradients of a chunk travel with it.
  void Backward() {
    const PerRank y = Rows(kResult);
    const PerRank folds = Rows(kFolds);
    const PerRank dy = Rows(kResultGradient);
    PerRank dq;
    for (int r = 0; r < ring_.size(); ++r) dq.push_back(NewGradient(kQueries, q_[r], ring_[r]));
    const auto start = [&](Piece& piece, int owner) {
      return std::vector{NewGradient(kKeys, chunks_[0][owner], piece),
                         NewGradient(kValues, chunks_[1][owner], piece)};
    };
    const std::vector<PerRank> dkv = ring_.Circulate(chunks_, start, [&](const Ring::Visit& at) {
      const int r = at.rank;
      if (!HasRows(q_[r]) || !HasRows(at.chunk[0])) return;
      const AttentionGradKernel kernel{ParametersFor(at), Accumulates()};
      const std::vector outputs = {dq[r], at.results[0], at.results[1]};
      std::vector inputs = {q_[r], at.chunk[0], at.chunk[1], MaskFor(at), y[r], folds[r], dy[r]};
      if (kernel.accumulates) inputs.insert(inputs.end(), outputs.begin(), outputs.end());
      ring_.plan().Launch(kernel, inputs, outputs);
    });
    Deliver(dq, kQueries, kQueries);
    Deliver(dkv[0], kKeys, kKeys);
    Deliver(dkv[1], kValues, kValues);
  }

 private:
  bool masked() const { return HasMask(Count(node_.inputs)); }

  const Split& SplitOf(int input) const {
    return node_.inputs[input]->distribution.splits[kSequence];
  }

  PerRank Rows(int input) const {
    if (striped_) {
      return Stripe(ring_, SplitOf(input), ring_.Each([&](Piece& p) { return p.input(input); }));
    }
    return ring_.Each([&](Piece& p) { return p.plan().Dense(p.input(input), kLast); });
  }

  // Sets an output, whose sequence is split like that of the input `like`.
  void Deliver(PerRank results, int output, int like) const {
    if (!node_.needed[output]) return;
    if (striped_) results = Unstripe(ring_, SplitOf(like), results);
    for (int r = 0; r < ring_.size(); ++r) ring_[r].ConvertToOutput(results[r], output);
  }

  AttentionParameters ParametersFor(const Ring::Visit& at) const {
    if (!whole_.diagonal) return whole_;
    // Query i of this stripe sees key j of that one if owner + N j <= rank + N i + diagonal.
    const int64_t lead = at.rank - at.owner + *whole_.diagonal;
    return {whole_.scale, lead >= 0 ? lead / ring_.size() : -CeilDiv(-lead, ring_.size())};
  }

  Operand MaskFor(const Ring::Visit& at) const {
    if (!masked()) return masks_[at.rank];
    const Split& keys = SplitOf(kKeys);
    Shape scores = q_[at.rank].shape();
    scores[kLast] = keys.length();
    const Operand all = masks_[at.rank].Broadcast(scores);
    return striped_ ? EveryNth(all, kLast, at.owner, ring_.size())
                    : all.Slice(kLast, keys.bounds[at.owner], keys.SizeOf(at.owner));
  }

  // Returns a tensor with the rows of `like`. If those are a view of [B, L, H, D], so are the new
  // ones, and merging their heads then needs no copy.
  Operand NewLike(const Operand& like, const Piece& piece, DType dtype, int64_t features) const {
    Shape shape = like.shape();
    shape[kLast] = features;
    if (ring_.size() > 1 || like.layout.strides[kHeads] >= like.layout.strides[kSequence]) {
      return piece.Temporary(dtype, shape);
    }
    std::swap(shape[kHeads], shape[kSequence]);
    const Operand stored = piece.Temporary(dtype, shape);
    return stored.With(
        stored.layout.Permute(std::array<int, kRank>{kBatch, kSequence, kHeads, kLast}));
  }

  // Returns whether the gradients start at zero, because there is not exactly one launch.
  bool Accumulates() const {
    return ring_.size() > 1 || !HasRows(q_[0]) || !HasRows(chunks_[0][0]);
  }

  Operand NewGradient(int output, const Operand& like, const Piece& piece) const {
    if (!node_.needed[output]) return Nothing(piece);
    const bool narrow = !Accumulates() && piece.plan().OnGpu(piece.position()) &&
                        node_.outputs[kKeys]->distribution.partial == 0;
    Operand gradient =
        NewLike(like, piece, narrow ? like.dtype() : DType::kF32, like.shape()[kLast]);
    if (Accumulates()) piece.plan().Fill(gradient, 0);
    return gradient;
  }

  const AttentionForm& form_;
  Lowering& node_;
  Ring& ring_;
  const AttentionParameters whole_;
  const bool striped_;
  const PerRank q_;
  const std::vector<PerRank> chunks_;  // It holds the keys and the values.
  PerRank masks_;
};

}  // namespace

void EmitAttention(const AttentionForm& form, Lowering& node) {
  for (Ring& ring : RingAttention::RingsOf(node)) RingAttention(form, node, ring).Forward();
}

void EmitAttentionGrad(const AttentionForm& form, Lowering& node) {
  for (Ring& ring : RingAttention::RingsOf(node)) RingAttention(form, node, ring).Backward();
}

void EmitAttentionBiasGrad(const AttentionForm& form, Piece& piece) {
  using At = AttentionPiece;
  PlanBuilder& plan = piece.plan();
  const Operand bias = At::MaskAt(piece);
  const Operand gradient = piece.Temporary(DType::kF32, bias.shape());
  Shape scores = piece.input(At::kQueries).shape();
  scores[At::kLast] = piece.input(At::kKeys).shape()[At::kSequence];
  if (ElementCount(scores) == 0) {
    plan.Fill(gradient, 0);
  } else {
    AttentionBiasGradKernel kernel{At::ParametersOf(form, piece)};
    if (kernel.diagonal) {
      *kernel.diagonal += piece.input_box(At::kQueries).begin[At::kSequence] -
                          piece.input_box(At::kKeys).begin[At::kSequence];
    }
    std::vector<Operand> inputs;
    inputs.reserve(piece.input_count());
    for (int i = 0; i <= At::kResultGradient; ++i) {
      inputs.push_back(plan.Dense(piece.input(i), At::kLast));
    }
    inputs.insert(inputs.begin() + AttentionParameters::kMask, bias.Broadcast(scores));
    plan.Launch(kernel, inputs, {gradient});
  }
  piece.ConvertToOutput(plan.Reshape(gradient, piece.output_box(0).shape));
}

}  // namespace plait::internal
