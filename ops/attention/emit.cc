// Emits attention's kernels. Where the keys' sequence is split, either the queries or the keys and
// values go round a ring, and the others stay. Otherwise the ring has one position.
#include <algorithm>
#include <array>
#include <utility>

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
        queries_travel_(ring.size() > 1 && HasFewQueries(form, ring[0].whole_input(kQueries),
                                                         ring[0].whole_input(kKeys))),
        striped_(ring.size() > 1 && !queries_travel_ && whole_.diagonal),
        q_(Rows(kQueries)),
        k_(Rows(kKeys)),
        v_(Rows(kValues)),
        masks_(ring.Each(MaskAt)) {
    const Shape mask = node.inputs.back()->distribution.shape();
    if (striped_ && masked() && mask.size() > 1 && mask.end()[-2] > 1) {
      masks_ = Stripe(ring, SplitOf(kQueries), masks_);
    }
  }

  void Forward() {
    enum : uint8_t { kY, kSums, kRowFolds };
    const int64_t launches = std::ranges::count_if(k_, HasRows);
    const auto start = [&](Piece& piece, int owner) {
      const auto make = [&](DType dtype, int64_t features) {
        // What travels must be written before it is sent.
        return NewLike(q_[owner], piece, dtype, features, launches == 0 || queries_travel_);
      };
      const Operand y = make(q_[owner].dtype(), v_[0].shape()[kLast]);
      return std::vector{
          y, launches > 1 && IsHalf(y.dtype()) ? make(DType::kF32, y.shape()[kLast]) : y,
          launches > 1 || node_.needed[1] ? make(DType::kF32, 2) : Nothing(piece)};
    };
    const auto nothing = [](Piece& /*piece*/, int /*owner*/) { return std::vector<Operand>(); };
    Side queries{{q_}, start};
    Side keys{{k_, v_}, nothing};
    std::vector<int64_t> done(ring_.size());
    Meet(queries, keys, [&](const Ring::Visit& q, const Ring::Visit& k) {
      const bool resumes = done[q.owner] > 0;
      const bool finishes = ++done[q.owner] == launches;
      std::vector inputs = {q.chunk[0], k.chunk[0], k.chunk[1], MaskFor(q, k)};
      if (resumes) inputs.insert(inputs.end(), {q.results[kSums], q.results[kRowFolds]});
      ring_.plan().Launch(AttentionKernel{ParametersFor(q, k), resumes, finishes,
                                          form_.empty_is_nan, form_.clears_nan},
                          inputs, {q.results[finishes ? kY : kSums], q.results[kRowFolds]});
    });
    Deliver(queries.results[kY], 0, kQueries);
    Deliver(queries.results[kRowFolds], 1, kQueries);
  }

  void Backward() {
    const auto start_queries = [&](Piece& piece, int owner) {
      return std::vector{NewGradient(kQueries, q_[owner], piece)};
    };
    const auto start_keys = [&](Piece& piece, int owner) {
      return std::vector{NewGradient(kKeys, k_[owner], piece),
                         NewGradient(kValues, v_[owner], piece)};
    };
    Side queries{{q_, Rows(kResult), Rows(kFolds), Rows(kResultGradient)}, start_queries};
    Side keys{{k_, v_}, start_keys};
    Meet(queries, keys, [&](const Ring::Visit& q, const Ring::Visit& k) {
      const AttentionGradKernel kernel{ParametersFor(q, k), Accumulates()};
      const std::vector outputs = {q.results[0], k.results[0], k.results[1]};
      std::vector inputs = q.chunk;
      inputs.insert(inputs.begin() + 1, {k.chunk[0], k.chunk[1], MaskFor(q, k)});
      if (kernel.accumulates) inputs.insert(inputs.end(), outputs.begin(), outputs.end());
      ring_.plan().Launch(kernel, inputs, outputs);
    });
    Deliver(queries.results[0], kQueries, kQueries);
    Deliver(keys.results[0], kKeys, kKeys);
    Deliver(keys.results[1], kValues, kValues);
  }

 private:
  // This holds the tensors that have a row for each query, or those that have one for each key.
  struct Side {
    std::vector<PerRank> inputs;
    Ring::Starter start;
    std::vector<PerRank> results;
  };

  // Brings each piece of the queries to one position with each piece of the keys, unless either is
  // empty. The results of both sides end at their owners.
  void Meet(Side& queries, Side& keys,
            absl::FunctionRef<void(const Ring::Visit&, const Ring::Visit&)> visit) const {
    Side& staying = queries_travel_ ? keys : queries;
    Side& travelling = queries_travel_ ? queries : keys;
    staying.results = ring_.Start(staying.start, /*distance=*/0);
    travelling.results =
        ring_.Circulate(travelling.inputs, travelling.start, [&](const Ring::Visit& guest) {
          const Ring::Visit host =
              Ring::VisitOf(guest.rank, guest.rank, staying.inputs, staying.results);
          if (!HasRows(guest.chunk[0]) || !HasRows(host.chunk[0])) return;
          queries_travel_ ? visit(guest, host) : visit(host, guest);
        });
  }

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

  // Returns where the owner's rows start in the whole sequence of an input.
  int64_t FirstRow(int input, int owner) const {
    return striped_ ? owner : ring_[owner].input_box(input).begin[kSequence];
  }

  int64_t RowStep() const { return striped_ ? ring_.size() : 1; }

  AttentionParameters ParametersFor(const Ring::Visit& q, const Ring::Visit& k) const {
    if (!whole_.diagonal) return whole_;
    // Query i sees key j if first key + step j <= first query + step i + diagonal.
    const int64_t lead = FirstRow(kQueries, q.owner) - FirstRow(kKeys, k.owner) + *whole_.diagonal;
    return {whole_.scale, lead >= 0 ? lead / RowStep() : -CeilDiv(-lead, RowStep())};
  }

  // A position has the mask for its own rows of the side that stays, and for all of the other's.
  Operand MaskFor(const Ring::Visit& q, const Ring::Visit& k) const {
    if (!masked()) return masks_[q.rank];
    const int input = queries_travel_ ? kQueries : kKeys;
    const int axis = queries_travel_ ? kSequence : kLast;
    Shape scores = q.chunk[0].shape();
    scores[kLast] = k.chunk[0].shape()[kSequence];
    const int64_t count = std::exchange(scores[axis], SplitOf(input).length());
    const int64_t first = FirstRow(input, (queries_travel_ ? q : k).owner);
    return EveryNth(masks_[q.rank].Broadcast(scores), axis, first, RowStep()).Slice(axis, 0, count);
  }

  // Returns a tensor with the rows of `like`. If those are a view of [B, L, H, D], so are the new
  // ones, and merging their heads then needs no copy.
  Operand NewLike(const Operand& like, const Piece& piece, DType dtype, int64_t features,
                  bool zeroed) const {
    std::array<int, kRank> order = {kBatch, kHeads, kSequence, kLast};
    if (ring_.size() == 1 && like.layout.strides[kHeads] < like.layout.strides[kSequence]) {
      std::swap(order[kHeads], order[kSequence]);
    }
    Shape shape = like.layout.Permute(order).shape;
    shape[kLast] = features;
    const Operand stored = piece.Temporary(dtype, shape);
    if (zeroed) piece.plan().Fill(stored, 0);
    return stored.With(stored.layout.Permute(order));
  }

  // Returns whether the gradients start at zero, because there is not exactly one launch.
  bool Accumulates() const { return ring_.size() > 1 || !HasRows(q_[0]) || !HasRows(k_[0]); }

  Operand NewGradient(int output, const Operand& like, const Piece& piece) const {
    if (!node_.needed[output]) return Nothing(piece);
    const bool narrow = !Accumulates() && piece.plan().OnGpu(piece.position()) &&
                        node_.outputs[kKeys]->distribution.partial == 0;
    return NewLike(like, piece, narrow ? like.dtype() : DType::kF32, like.shape()[kLast],
                   Accumulates());
  }

  const AttentionForm& form_;
  Lowering& node_;
  Ring& ring_;
  const AttentionParameters whole_;
  const bool queries_travel_;
  const bool striped_;
  const PerRank q_, k_, v_;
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
