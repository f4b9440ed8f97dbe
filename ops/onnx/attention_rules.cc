// Attention and rotary embeddings, as ONNX and ONNX Runtime define them.
#include <cmath>
#include <limits>

#include "plait/ops/attention/attention.h"
#include "plait/ops/elementwise/elementwise.h"
#include "plait/ops/onnx/projections.h"
#include "plait/ops/onnx/rules.h"

namespace plait::internal::onnx {
namespace {

// Returns [batch, seq, heads * size] as [batch, heads, seq, size], unless it is that already.
Value InHeads(const Value& x, const DimExpr& heads) {
  if (x.rank() == 4) return x;
  return Swapped(Reshaped(x, {x.size(0), x.size(1), heads, x.size(2) / heads}), 1, 2);
}

Value AsGiven(const Value& heads, const Value& given) {
  return given.rank() == 4 ? heads : Rows(Swapped(heads, 1, 2), 2);
}

constexpr double kHiddenScore = -std::numeric_limits<double>::infinity();

// Returns Attention's mask as a bias, or as bools that are true where they hide.
Value MaskOf(const Value& given, DType dtype, const DimExpr& keys) {
  const bool hides = given.dtype() == DType::kBool;
  Value mask = hides ? Not(given) : CastTo(dtype, given);
  // A mask that is too short hides the keys past its end. A single column is broadcast.
  DimExprs rest = mask.shape();
  if (rest.empty() || rest.back() == 1 || rest.back() == keys) return mask;
  rest.back() = IsLess(1, rest.back()) * Larger(keys - rest.back(), 0);
  return Joined({mask, Expanded(mask.Scalar(hides ? 1 : kHiddenScore), rest)}, -1);
}

// `in` is q, k, v and maybe a mask. The operator has no cap on its scores, so this spells it out.
Value CappedAttention(const Values& in, double scale, double cap, Causal causal) {
  const auto for_each_head = [&](const Value& x) {
    const Value groups = Expanded(Unsqueezed(x, 2), {in[0].size(1) / x.size(1), 1, 1});
    return Reshaped(groups, {x.size(0), in[0].size(1), x.size(2), x.size(3)});
  };
  const Value dots = Multiplied(in[0], for_each_head(in[1]), false, true);
  Value scores = Scaled(Unary(tanh, Scaled(dots, scale / cap)), cap);
  if (in.size() == 4) {
    scores =
        IsFloat(in[3].dtype()) ? scores + in[3] : Where(in[3], scores.Scalar(kHiddenScore), scores);
  }
  return Multiplied(SoftmaxWith({.causal = causal}, scores), for_each_head(in[2]));
}

// `in` is as above. A cap of 0 is none.
Value Attended(const Values& in, AttentionOptions options, double cap = 0) {
  if (cap == 0) {
    return Value::Built(in, [&](const auto& x) {
      return x.size() == 4 ? attention(x[0], x[1], x[2], x[3], options)
                           : attention(x[0], x[1], x[2], options);
    });
  }
  const std::optional<int64_t> width = in[0].size(3).number();
  if (!options.scale && !width) {
    Refuse("with a softcap but no scale, the size of a head must be a number");
  }
  const double scale =
      options.scale.value_or(1 / std::sqrt(static_cast<double>(width.value_or(1))));
  return CappedAttention(in, scale, cap, options.causal);
}

// A query that sees no key gives zeros, as in PyTorch and in the errata of the specification.
Values Attention(const NodeContext& n) {
  const Value q = InHeads(n[0], n.Int("q_num_heads", 0));
  Value k = InHeads(n[1], n.Int("kv_num_heads", 0));
  Value v = InHeads(n[2], n.Int("kv_num_heads", 0));
  const DimExpr past = n.has(4) ? n[4].size(2) : 0;
  if (n.has(4)) k = Joined({n[4], k}, 2);
  if (n.has(5)) v = Joined({n[5], v}, 2);
  const DType dtype = v.dtype() == q.dtype() ? q.dtype() : DType::kF32;
  Values in = {CastTo(dtype, q), CastTo(dtype, k), CastTo(dtype, v)};
  if (n.has(3)) in.push_back(MaskOf(n[3], dtype, k.size(2)));

  // Query i sees the keys up to past + i, which is a mask unless it is one of the causal forms.
  AttentionOptions options{n.Find<double>("scale")};
  const bool causal = n.Flag("is_causal");
  if (causal && (past == 0 || past + q.size(2) == k.size(2))) {
    options.causal = past == 0 ? Causal::kTopLeft : Causal::kBottomRight;
  } else if (causal) {
    const Value last = Unsqueezed(Value::Arange(n.graph, q.size(2)) + Integer(n.graph, past), 1);
    const Value later = Less(last, Value::Arange(n.graph, k.size(2)));
    if (!n.has(3)) in.push_back(later);
    in[3] = Where(later, in[3].Scalar(IsFloat(in[3].dtype()) ? kHiddenScore : 1), in[3]);
  }

  return {AsGiven(CastTo(q.dtype(), Attended(in, options, n.Float("softcap", 0))), n[0]), k, v};
}

// Rotates pairs of the first features of x [batch, heads, seq, size]. The cosines and sines are
// [batch, seq, pairs]. Halves are spelled as transformers does, which is the form that is fused.
Value Rotated(const Value& x, const Value& cosines, const Value& sines, bool interleaved) {
  const DimExpr& half = cosines.size(-1);
  const Value turning = Sliced(x, 3, 0, 2 * half);
  // Interleaved pairs get an axis of their own.
  const Value pairs =
      interleaved ? Reshaped(turning, {x.size(0), x.size(1), x.size(2), half, 2}) : turning;
  const DimExpr middle = interleaved ? 1 : half;
  const auto for_both = [&](const Value& table) {
    return interleaved ? Unsqueezed(Unsqueezed(table, 3), 1)
                       : Unsqueezed(Joined({table, table}, -1), 1);
  };
  const Value partners =
      Joined({-Sliced(pairs, -1, middle, 2 * middle), Sliced(pairs, -1, 0, middle)}, -1);
  const Value turned = Rows(pairs * for_both(cosines) + partners * for_both(sines), 3);
  return 2 * half == x.size(3) ? turned : Joined({turned, Sliced(x, 3, 2 * half, x.size(3))}, 3);
}

// The same, with the rows of two tables at some positions [batch, seq].
Value RotatedAt(const Value& x, const Value& cosines, const Value& sines, const Value& positions,
                bool interleaved) {
  const DimExprs table = {cosines.size(0), cosines.size(1)};
  return Rotated(x, Gathered(Required("cos_cache", cosines, table), positions),
                 Gathered(Required("sin_cache", sines, table), positions), interleaved);
}

Value RotaryEmbedding(const NodeContext& n) {
  const Value x = InHeads(n[0], n.Int("num_heads", 0));
  const int64_t given = n.Int("rotary_embedding_dim", 0);
  const DimExpr half = (given == 0 ? x.size(3) : given) / 2;
  const auto table = [&](int input) {
    const Value rows = Sliced(n.has(3) ? Gathered(n[input], n[3]) : n[input], -1, 0, half);
    return Required("a cache", rows, {rows.size(0), rows.size(1), half});
  };
  return AsGiven(Rotated(x, table(1), table(2), n.Flag("interleaved")), n[0]);
}

// ONNX Runtime takes any other value than 1 for false.
bool ContribFlag(const NodeContext& n, std::string_view name) { return n.Int(name, 0) == 1; }

// ONNX Runtime's form has its inputs in another order. One position is that of the first token.
Value ContribRotaryEmbedding(const NodeContext& n) {
  const DimExpr width = 2 * n[2].size(1);
  const int64_t heads = n.Int("num_heads", 0);
  const int64_t given = n.Int("rotary_embedding_dim", 0);
  const Value x = InHeads(n[0], heads == 0 && given == 0 ? n[0].size(2) / width : heads);
  const Value cosines =
      Required("cos_cache", n[2], {n[2].size(0), (given == 0 ? x.size(3) : given) / 2});
  const Value positions = n[1].rank() < 2 ? Required("position_ids", Rows(n[1], 0), {1}) +
                                                Unsqueezed(Value::Arange(n.graph, x.size(2)), 0)
                                          : Required("position_ids", n[1], {x.size(0), x.size(2)});
  return AsGiven(RotatedAt(x, cosines, n[3], positions, ContribFlag(n, "interleaved")), n[0]);
}

// In ONNX Runtime's operators, a scale of 0 stands for the default.
std::optional<double> ContribScale(const NodeContext& n) {
  const double scale = n.Float("scale", 0);
  return scale == 0 ? std::nullopt : std::optional(scale);
}

// Returns `fresh` after the past keys or values, if there are any.
Value AfterPast(const NodeContext& n, int input, const Value& fresh) {
  if (!n.has(input)) return fresh;
  // onnxruntime-genai's builder gives the size of a head a name, though only one size fits.
  if (const std::optional<int64_t> size = fresh.size(3).number();
      size && n[input].rank() == 4 && n.scope.readers[n.node.inputs[input]] == 1) {
    n[input].FixSize(3, *size);
  }
  return Joined({n[input], fresh}, 2);
}

// Returns a mask of padding as bools that are true where they hide. A vector has the end of each
// sequence, and perhaps then the start of each.
Value Padding(std::string_view role, const Value& given, const Value& q, const Value& k) {
  const auto mask = [&](const DimExprs& shape) {
    return CastTo(DType::kI64, Required(role, given, shape));
  };
  const DimExpr& batch = q.size(0);
  const Value one = Integer(q.graph(), 1);
  if (given.rank() == 3) return Unsqueezed(Less(mask({batch, q.size(2), k.size(2)}), one), 1);
  if (given.rank() == 2) return Unsqueezed(Less(mask({batch, k.size(2)}), one), 1, 2);
  const auto is_before = [&](const Value& bounds) {
    return Less(Value::Arange(q.graph(), k.size(2)), Unsqueezed(bounds, 1, 3));
  };
  if (given.shape() != DimExprs{2 * batch}) return Not(is_before(mask({batch})));
  const Value both = mask({2 * batch});
  return Maximum(Not(is_before(Sliced(both, 0, 0, batch))),
                 is_before(Sliced(both, 0, batch, 2 * batch)));
}

// `in` is q, k and v. Input `mask` has the padding, which is a finite bias, so that a row that is
// all padding attends to every key. Input 5 is another bias.
Value AttendedWithPadding(const NodeContext& n, Values in, int mask, std::string_view role) {
  const Value filter = n[0].Scalar(n.Float("mask_filter_value", -10000));
  if (n.has(mask)) {
    const Value bias = Where(Padding(role, n[mask], in[0], in[1]), filter, filter.Scalar(0));
    in.push_back(n.has(5) ? n[5] + bias : bias);
  } else if (n.has(5)) {
    in.push_back(n[5]);
  }
  const Causal causal = ContribFlag(n, "unidirectional") ? Causal::kBottomRight : Causal::kNone;
  return AsGiven(Attended(in, {ContribScale(n), causal}), n[0]);
}

Values ProjectedHeads(const NodeContext& n) {
  DimExprs widths(3, n[1].size(-1) / 3);
  if (const std::optional<Shape> given = n.Find<Shape>("qkv_hidden_sizes")) {
    widths.assign(given->begin(), given->end());
  }
  if (n[0].rank() != 3 || widths.size() != 3) {
    Refuse("it needs an input of three axes, and three hidden sizes");
  }
  const DimExpr total = widths[0] + widths[1] + widths[2];
  const Value weights = Required("weights", n[1], {n[0].size(2), total});
  const bool even = widths[0] == widths[1] && widths[1] == widths[2];
  Values parts = (even ? SeparateProjections(n, 3) : std::nullopt).value_or(Values());
  for (DimExpr begin = 0; parts.size() < 3;) {
    const DimExpr end = begin + widths[parts.size()];
    const Value product = Multiplied(n[0], Sliced(weights, 1, begin, end));
    parts.push_back(n.has(2) ? product + Sliced(Required("bias", n[2], {total}), 0, begin, end)
                             : product);
    begin = end;
  }
  for (Value& part : parts) part = InHeads(part.Rounded(), n.Int("num_heads"));
  return parts;
}

// The past and the present have the keys and then the values along their first axis.
Values ContribAttention(const NodeContext& n) {
  Values in = ProjectedHeads(n);
  for (int i = 1; i <= 2 && n.has(4); ++i) {
    const Value past =
        Required("past", n[4], {2, in[i].size(0), in[i].size(1), n[4].size(3), in[i].size(3)});
    in[i] = Joined({Gathered(past, Integer(n.graph, i - 1)), in[i]}, 2);
  }
  Values results = {AttendedWithPadding(n, in, 3, "mask_index")};
  if (n.wants(1)) results.push_back(Joined({Unsqueezed(in[1], 0), Unsqueezed(in[2], 0)}, 0));
  return results;
}

Values MultiHeadAttention(const NodeContext& n) {
  if (n[0].rank() != 3 || !n.has(2)) Refuse("packed queries, keys or values are not supported");
  if (n.has(6) != n.has(7)) Refuse("it needs both past_key and past_value, or neither");
  const DimExpr width = n[0].size(2);
  // Keys and values that are in heads already come from a cache, and so have their bias.
  const auto in_heads = [&](int input) {
    const Value& x = n[input];
    const bool biased = n.has(3) && x.rank() == 3;
    return InHeads(biased ? x + Sliced(n[3], 0, input * width, input * width + x.size(2)) : x,
                   n.Int("num_heads"));
  };
  Values in = {in_heads(0), in_heads(1), in_heads(2)};
  if (ContribFlag(n, "unidirectional")) {
    in[1] = Required("a unidirectional key", in[1], in[0].shape());
  }
  in[1] = AfterPast(n, 6, in[1]);
  in[2] = AfterPast(n, 7, in[2]);
  return {AttendedWithPadding(n, in, 4, "key_padding_mask"), in[1], in[2]};
}

// Returns GroupQueryAttention's queries, keys and values, in heads.
Values GroupedHeads(const NodeContext& n) {
  const int64_t heads = n.Int("num_heads");
  const int64_t groups = n.Int("kv_num_heads");
  if (n.has(1) || n.has(2)) {
    const Value q = InHeads(n[0], heads);
    const DimExprs shape = {q.size(0), q.size(2), groups * q.size(3)};
    return {q, InHeads(Required("key", n[1], shape), groups),
            InHeads(Required("value", n[2], shape), groups)};
  }
  const DimExpr keys = heads;
  const DimExpr values = keys + groups;
  const Value all = InHeads(n[0], values + groups);
  return {Sliced(all, 1, 0, keys), Sliced(all, 1, keys, values),
          Sliced(all, 1, values, values + groups)};
}

// GroupQueryAttention's sequences are padded on the right, so each fills only the first `filled` of
// the `past` rows, and has `length` tokens in all. Both are [batch, 1].
struct Sequences {
  DimExpr past;
  DimExpr fresh;
  Value filled;
  Value length;
};

// Returns which of the past and the new keys each query may not see, apart from the later ones.
Value UnseenKeys(const Sequences& rows, const Value& positions, int64_t window) {
  Graph& graph = positions.graph();
  const Value index = Value::Arange(graph, rows.past + rows.fresh);
  const Value past = Integer(graph, rows.past);
  const Value is_past = Less(index, past);
  const Value position = Where(is_past, index, index - past + rows.filled);
  Value padding = Unsqueezed(Not(Less(position, Where(is_past, rows.filled, rows.length))), 1, 2);
  if (window < 0) return padding;
  const Value distance = Unsqueezed(positions, 2) - Unsqueezed(position, 1);
  return Maximum(padding, Unsqueezed(Not(Less(distance, Integer(graph, window))), 1));
}

// Returns a cache of `capacity` rows in which each sequence's new rows follow its filled ones, and
// zeros follow those. `all` has the past rows and then the new ones.
Value Compacted(const Value& all, const Sequences& rows, const DimExpr& capacity) {
  Graph& graph = all.graph();
  // The lookup fails a run whose lengths do not fit the past or the capacity.
  const DimExpr most = Smaller(rows.past, capacity - rows.fresh);
  const Value filled = Gathered(Value::Arange(graph, most + 1), rows.filled);
  const Value index = Value::Arange(graph, capacity);
  const Value source =
      Where(Less(index, filled), index, index - filled + Integer(graph, rows.past));
  const Value count = Integer(graph, all.size(2));
  const Value is_used = Less(source, count);
  const Value starts = Unsqueezed(Value::Arange(graph, all.size(0)) * count, 1);
  const Value tokens =
      Reshaped(Swapped(all, 1, 2), {all.size(0) * all.size(2), all.size(1), all.size(3)});
  const Value picked = Gathered(tokens, starts + Where(is_used, source, source.Scalar(0)));
  return Swapped(Where(Unsqueezed(is_used, 2, 2), picked, all.Scalar(0)), 1, 2);
}

Values GroupQueryAttention(const NodeContext& n) {
  if (n[0].rank() != 3) Refuse("the query needs three axes");
  if (n.has(3) != n.has(4)) Refuse("it needs both past_key and past_value, or neither");
  Values in = GroupedHeads(n);

  const DimExpr& fresh = n[0].size(1);
  const Value last = Required("seqlens_k", Rows(n[5], 0), {n[0].size(0)});
  const Value length = Unsqueezed(CastTo(DType::kI64, last) + Integer(n.graph, 1), 1);
  const Value filled = Maximum(length - Integer(n.graph, fresh), length.Scalar(0));
  const Sequences rows{n.has(3) ? n[3].size(2) : 0, fresh, filled, length};
  const Value positions = filled + Value::Arange(n.graph, fresh);

  const bool interleaved = ContribFlag(n, "rotary_interleaved");
  if (ContribFlag(n, "do_rotary")) {
    for (const int i : {0, 1}) in[i] = RotatedAt(in[i], n[7], n[8], positions, interleaved);
  }
  // Keys are rounded before they join a cache of their own type.
  for (const int i : {1, 2}) in[i] = AfterPast(n, i + 2, in[i].Rounded());
  in.push_back(UnseenKeys(rows, positions, n.Int("local_window_size", -1)));
  const Value y = Attended(in, {ContribScale(n), Causal::kBottomRight}, n.Float("softcap", 0));
  Values results = {AsGiven(y, n[0])};
  if (n.wants(1) || n.wants(2)) {
    const DimExpr capacity = Larger(n[6].ToSizes().at(0), rows.past);
    for (const int i : {1, 2}) results.push_back(Compacted(in[i], rows, capacity));
  }
  return results;
}

}  // namespace

Rules AttentionRules() {
  return {
      {"Attention", Attention,
       "is_causal kv_num_heads q_num_heads qk_matmul_output_mode scale softcap softmax_precision",
       "Q K V attn_mask past_key past_value !nonpad_kv_seqlen",
       "Y present_key present_value !qk_matmul_output"},
      {"RotaryEmbedding", PLAIT_RULE(RotaryEmbedding(n)),
       "interleaved num_heads rotary_embedding_dim"},
      {"com.microsoft.Attention", ContribAttention,
       "do_rotary=0 mask_filter_value num_heads past_present_share_buffer=0 qkv_hidden_sizes "
       "rotary_embedding_dim scale unidirectional",
       "input weights bias mask_index past attention_bias !past_sequence_length", "output present"},
      {"com.microsoft.GroupQueryAttention", GroupQueryAttention,
       "causal=1 do_rotary kv_num_heads local_window_size num_heads qk_output=0 rotary_interleaved "
       "scale sliding_window_cache=0 smooth_softmax=0|-1 softcap",
       "query key value past_key past_value seqlens_k total_sequence_length cos_cache sin_cache "
       "!position_ids !attention_bias !head_sink !k_scale !v_scale !q_norm_weight !k_norm_weight "
       "!query_seqlens",
       "output present_key present_value !output_qk"},
      {"com.microsoft.MultiHeadAttention", MultiHeadAttention,
       "mask_filter_value num_heads scale unidirectional",
       "query key value bias key_padding_mask attention_bias past_key past_value "
       "!past_sequence_length !cache_indirection",
       "output present_key present_value !qk"},
      {"com.microsoft.RotaryEmbedding", PLAIT_RULE(ContribRotaryEmbedding(n)),
       "interleaved is_packed_batching=0 num_heads rotary_embedding_dim scale=1",
       "input position_ids cos_cache sin_cache"},
  };
}

}  // namespace plait::internal::onnx
