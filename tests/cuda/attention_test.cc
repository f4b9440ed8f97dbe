// Tests attention's CUDA kernels over several tiles, against values and gradients in f64.
#include <algorithm>
#include <cmath>
#include <limits>

#include <catch2/catch_test_macros.hpp>

#include "plait/tests/cuda/support.h"

namespace plait::test {
namespace {

constexpr double kInf = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

using NamedArrays = std::map<std::string, Array>;

// The kernels' blocks own 64 or 128 rows, and take the other side 32 or 64 rows at a time.
struct AttentionCase {
  DType dtype = DType::kF32;
  int64_t batch = 1, heads = 1, groups = 1, queries = 70, keys = 70, d = 16, e = d;
  Causal causal = Causal::kNone;
  std::optional<double> scale;
  Shape mask;  // If this is empty, there is no mask.
  DType mask_dtype = DType::kBool;
  int64_t skew = 0;       // The rows start this far into longer ones.
  int64_t positions = 1;  // The sequences are split over this many.

  bool biased() const { return !mask.empty() && IsFloat(mask_dtype); }
  DType TypeOf(const std::string& input) const { return input == "mask" ? mask_dtype : dtype; }

  NamedArrays Inputs() const {
    NamedArrays in = {{"q", Random({batch, heads, queries, d}, 1)},
                      {"k", Random({batch, groups, keys, d}, 2)},
                      {"v", Random({batch, groups, keys, e}, 3)},
                      {"dy", Random({batch, heads, queries, e}, 4)}};
    if (!mask.empty()) in["mask"] = biased() ? Random(mask, 5) : Random(mask, 5, 0, 1.5);
    return in;
  }

  TensorMap Run(const NamedArrays& in) const {
    Graph graph({{"sp", positions}});
    TensorMap feeds;
    std::map<std::string, Var> x;
    for (const auto& [name, values] : in) {
      Shape shape = values.shape;
      shape[3] += skew;
      const Array fed = Array::Tabulate(shape, [&](const Index& i) {
        return i[3] < skew ? 1 : values[{i[0], i[1], i[2], i[3] - skew}];
      });
      feeds[name] = fed.ToTensor(TypeOf(name));
      const Placement placement = name == "mask" ? Placement() : Placement{{"sp", Shard{2}}};
      x[name] = slice(graph.Input(name, TypeOf(name), {shape.begin(), shape.end()}, placement),
                      {.axis = 3, .start = skew});
    }
    const Var y = mask.empty() ? attention(x["q"], x["k"], x["v"], {scale, causal})
                               : attention(x["q"], x["k"], x["v"], x["mask"], {scale, causal});
    graph.Output("y", y);
    std::vector<Var> wrt = {x["q"], x["k"], x["v"]};
    if (biased()) wrt.push_back(x["mask"]);
    const std::vector<Var> gradients = grad({y}, wrt, {x["dy"]});
    for (size_t i = 0; i < wrt.size(); ++i) {
      graph.Output(std::array{"dq", "dk", "dv", "dmask"}[i], gradients[i]);
    }
    return RunOn({.devices = SomeGpus()}, graph, feeds);
  }
};

// Returns the row of an array of four axes, of which any of the first three may be broadcast.
double* RowOf(Array& x, int64_t batch, int64_t head, int64_t row) {
  const Shape& n = x.shape;
  return x.values.data() + ((batch % n[0] * n[1] + head % n[1]) * n[2] + row % n[2]) * n[3];
}

double DotOf(const double* a, const double* b, int64_t count) {
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) sum += a[i] * b[i];
  return sum;
}

void AddMultiple(double factor, const double* x, int64_t count, double* sums) {
  for (int64_t i = 0; i < count; ++i) sums[i] += factor * x[i];
}

// Adds one query's part of the results. It never reads what is hidden.
void AddQuery(const AttentionCase& c, NamedArrays& in, int64_t b, int64_t h, int64_t i,
              NamedArrays& out) {
  const double scale = c.scale.value_or(1 / std::sqrt(c.d));
  const int64_t g = h / (c.heads / c.groups);
  const int64_t diagonal = c.causal == Causal::kNone          ? c.keys
                           : c.causal == Causal::kBottomRight ? c.keys - c.queries
                                                              : 0;
  const double *q = RowOf(in["q"], b, h, i), *dy = RowOf(in["dy"], b, h, i);
  Array &k = in["k"], &v = in["v"], &dk = out["dk"], &dv = out["dv"];
  const double* mask = c.mask.empty() ? nullptr : RowOf(in["mask"], b, h, i);
  std::vector<std::pair<int64_t, double>> weights;
  double largest = -kInf, total = 0;
  for (int64_t j = 0; j < c.keys && j <= i + diagonal; ++j) {
    const double bias = mask == nullptr ? 0 : mask[j % c.mask[3]];
    if (c.biased() ? bias == -kInf : bias != 0) continue;
    weights.emplace_back(j, scale * DotOf(q, RowOf(k, b, g, j), c.d) + bias);
    largest = std::max(largest, weights.back().second);
  }
  for (auto& [j, weight] : weights) total += weight = std::exp(weight - largest);
  double *y = RowOf(out["y"], b, h, i), *dq = RowOf(out["dq"], b, h, i);
  for (auto& [j, weight] : weights) AddMultiple(weight /= total, RowOf(v, b, g, j), c.e, y);
  const double mean = DotOf(dy, y, c.e);
  for (const auto& [j, weight] : weights) {
    const double ds = weight * (DotOf(dy, RowOf(v, b, g, j), c.e) - mean);
    AddMultiple(scale * ds, RowOf(k, b, g, j), c.d, dq);
    AddMultiple(scale * ds, q, c.d, RowOf(dk, b, g, j));
    AddMultiple(weight, dy, c.e, RowOf(dv, b, g, j));
    if (c.biased()) RowOf(out["dmask"], b, h, i)[j % c.mask[3]] += ds;
  }
}

NamedArrays ExpectedOf(const AttentionCase& c, NamedArrays in) {
  NamedArrays out;
  for (auto& [name, values] : in) {
    values = Array::Of(values.ToTensor(c.TypeOf(name)));
    if (name == "mask" && !c.biased()) continue;
    out[name == "dy" ? "y" : "d" + name] = {values.shape,
                                            std::vector<double>(values.values.size())};
  }
  ForEachIndex({c.batch, c.heads, c.queries},
               [&](const Index& i) { AddQuery(c, in, i[0], i[1], i[2], out); });
  return out;
}

// A half type rounds y, the weights or their gradients, and the result.
double ToleranceOf(DType dtype) {
  return dtype == DType::kF32 ? 3e-6 : dtype == DType::kF16 ? 0x1p-10 * 1.5 : 0x1p-7 * 1.5;
}

TensorMap CheckAttention(const AttentionCase& c, const NamedArrays& in) {
  INFO(Name(c.dtype) << ", " << c.queries << " queries, " << c.keys << " keys, heads of " << c.d
                     << " and " << c.e << ", mask " << Name(c.mask_dtype) << ToString(c.mask));
  TensorMap got = c.Run(in);
  for (const auto& [name, want] : ExpectedOf(c, in)) {
    INFO(name);
    const double own = name == "dmask" ? ToleranceOf(c.mask_dtype) : 0;
    CheckClose(got.at(name), want, std::max(ToleranceOf(c.dtype), own));
  }
  return got;
}

TensorMap CheckAttention(const AttentionCase& c) { return CheckAttention(c, c.Inputs()); }

// Sets the elements that `where` picks.
void SetWhere(Array& x, double value, const std::function<bool(const Index&)>& where) {
  x = Array::Tabulate(x.shape, [&](const Index& i) { return where(i) ? value : x[i]; });
}

TEST_CASE("attention takes any head size", "[gpu][tiled]") {
  for (const DType dtype : kFloatTypes) {
    for (const auto& [d, e] :
         {std::pair{32, 32}, {64, 64}, {128, 128}, {40, 72}, {5, 3}, {264, 8}, {8, 131}}) {
      CheckAttention({.dtype = dtype, .queries = 20, .d = d, .e = e});
    }
  }
}

TEST_CASE("attention takes lengths on each side of a tile's edge, under each diagonal",
          "[gpu][tiled]") {
  using enum Causal;
  for (const auto& [dtype, d] : {std::pair{DType::kF32, 8}, {DType::kBF16, 8}, {DType::kF16, 72}}) {
    for (const auto& [queries, keys, causal] : {std::tuple{128, 64, kNone},
                                                {129, 65, kNone},
                                                {193, 193, kSquare},
                                                {1, 130, kBottomRight},
                                                {65, 127, kBottomRight},
                                                {200, 33, kBottomRight},
                                                {63, 200, kTopLeft},
                                                {130, 31, kTopLeft}}) {
      CheckAttention({.dtype = dtype, .queries = queries, .keys = keys, .d = d, .causal = causal});
    }
  }
}

TEST_CASE("attention's heads share keys, and its blocks loop over many heads", "[gpu][tiled]") {
  CheckAttention({.dtype = DType::kF16, .batch = 2, .heads = 4, .groups = 2, .queries = 20});
  CheckAttention({.batch = 87, .heads = 3, .queries = 2, .keys = 3, .d = 4});
  // Under a diagonal the heads take turns in groups, of which the last is short.
  CheckAttention({.heads = 11, .queries = 66, .keys = 5, .d = 4, .causal = Causal::kTopLeft});
}

TEST_CASE("attention's results do not depend on alignment, or on the other queries",
          "[gpu][tiled]") {
  for (const DType dtype : kFloatTypes) {
    AttentionCase c{.dtype = dtype, .queries = 131, .keys = 131, .causal = Causal::kBottomRight};
    NamedArrays in = c.Inputs();
    const TensorMap whole = c.Run(in);
    c.skew = 1;
    CHECK(SameBits(c.Run(in), whole));

    const auto last_rows = [](const Array& x) {
      return Array::Tabulate({1, 1, 9, 16},
                             [&](const Index& i) { return x[{0, 0, i[2] + 122, i[3]}]; });
    };
    for (const char* name : {"q", "dy"}) in[name] = last_rows(in[name]);
    const TensorMap part = c.Run(in);
    for (const char* name : {"y", "dq"}) {
      CHECK(Array::Of(part.at(name)).values == last_rows(Array::Of(whole.at(name))).values);
    }
  }
}

TEST_CASE("attention takes a mask of any type, broadcast along any axes", "[gpu][tiled]") {
  using enum DType;
  for (const auto& [dtype, mask_dtype, mask] : {std::tuple{kF32, kBool, Shape{2, 1, 70, 67}},
                                                {kF16, kU8, {1, 2, 70, 1}},
                                                {kBF16, kBool, {2, 1, 1, 67}},
                                                {kBF16, kBF16, {2, 2, 70, 67}},
                                                {kF16, kF16, {1, 2, 70, 67}},
                                                {kF16, kF32, {2, 1, 1, 67}},
                                                {kF32, kF32, {1, 1, 1, 67}}}) {
    CheckAttention({.dtype = dtype,
                    .batch = 2,
                    .heads = 2,
                    .keys = 67,
                    .mask = mask,
                    .mask_dtype = mask_dtype});
  }
  // A ring's chunk of keys has a share in the gradient of a bias that is the same for all keys.
  for (const int64_t rows : {1, 70}) {
    const AttentionCase c{.mask = {1, 1, rows, 1}, .mask_dtype = kF32, .positions = 2};
    const NamedArrays in = c.Inputs();
    CheckClose(c.Run(in).at("dmask"), ExpectedOf(c, in).at("dmask"), 2e-5);
  }
}

TEST_CASE("a long mask may hide, change or leave each tile of attention", "[gpu][tiled]") {
  using enum DType;
  for (const auto& [dtype, d, mask_dtype, mask] :
       {std::tuple{kF32, 64, kBool, Shape{2, 1, 140, 270}},
        {kBF16, 8, kF16, {1, 1, 140, 270}},
        {kF16, 72, kF32, {2, 1, 1, 270}},
        {kBF16, 8, kU8, {1, 1, 140, 1}}}) {
    const AttentionCase c{.dtype = dtype,
                          .batch = 2,
                          .queries = 140,
                          .keys = 270,
                          .d = d,
                          .e = 8,
                          .mask = mask,
                          .mask_dtype = mask_dtype};
    NamedArrays in = c.Inputs();
    const auto kind = [](const Index& i) { return (i[0] + i[2] / 64 + i[3] / 64) % 3; };
    SetWhere(in["mask"], c.biased() ? -kInf : 1, [&](const Index& i) { return kind(i) == 0; });
    // One entry is enough to change a tile.
    SetWhere(in["mask"], 0, [&](const Index& i) { return kind(i) == 1 && i[3] != 127; });
    CheckAttention(c, in);
  }
}

TEST_CASE("attention reads keys and values that are broadcast", "[gpu][tiled]") {
  Graph graph;
  const Var q = graph.Input("q", DType::kBF16, {2, 2, 20, 16});
  const Var k = expand(graph.Input("k", DType::kBF16, {1, 1, 70, 16}), {2, 2, 70, 16});
  const Var v = expand(graph.Input("v", DType::kBF16, {2, 1, 1, 16}), {2, 2, 70, 16});
  graph.Output("keys", attention(q, k, k));
  graph.Output("values", attention(q, k, v));
  const TensorMap feeds = RandomFeeds(graph);
  CheckLikeCpu(RunOn({.devices = SomeGpus()}, graph, feeds), graph, feeds, 0x1p-8);
}

TEST_CASE("a query with huge scores changes no bit of the others", "[gpu][tiled]") {
  for (const DType dtype : kFloatTypes) {
    const AttentionCase c{.dtype = dtype};
    NamedArrays in = c.Inputs();
    const TensorMap before = c.Run(in);
    for (int k = 0; k < c.d; ++k) RowOf(in["q"], 0, 0, 37)[k] *= 0x1p14;
    std::fill_n(RowOf(in["dy"], 0, 0, 37), c.e, 0x1p-14);
    const TensorMap after = CheckAttention(c, in);
    for (const char* name : {"y", "dq"}) {
      Array old = Array::Of(before.at(name)), now = Array::Of(after.at(name));
      std::copy_n(RowOf(now, 0, 0, 37), c.d, RowOf(old, 0, 0, 37));
      CHECK(now.values == old.values);
    }
  }
}

TEST_CASE("what attention hides changes no bit, even if it is not finite", "[gpu][tiled]") {
  const auto padded = [](int64_t key) { return key == 3 || (key >= 60 && key < 131); };
  for (const DType dtype : kFloatTypes) {
    for (const auto& [mask_dtype, d] : {std::pair{DType::kBool, 16}, {DType::kF32, 136}}) {
      // The first 5 queries see no key, and whole tiles of keys are padding.
      const AttentionCase c{.dtype = dtype,
                            .queries = 145,
                            .keys = 140,
                            .d = d,
                            .e = 8,
                            .causal = Causal::kBottomRight,
                            .mask = {1, 1, 1, 140},
                            .mask_dtype = mask_dtype};
      NamedArrays in = c.Inputs();
      in["mask"] = Array::Tabulate(c.mask, [&](const Index& i) {
        return !padded(i[3]) ? 0 : c.biased() ? -kInf : 1;
      });
      const TensorMap clean = CheckAttention(c, in);
      for (const auto& [name, bad] : {std::pair{"k", kInf}, {"v", kNan}}) {
        SetWhere(in[name], bad, [&](const Index& i) { return padded(i[2]); });
      }
      for (const auto& [name, bad] : {std::pair{"q", kNan}, {"dy", -kInf}}) {
        SetWhere(in[name], bad, [&](const Index& i) { return i[2] < 5; });
      }
      for (const auto& [name, result] : c.Run(in)) {
        INFO(Name(dtype) << " " << name);
        CHECK(Array::Of(result).values == Array::Of(clean.at(name)).values);
      }
    }
  }
}

TEST_CASE("a NaN or an infinity that attention sees reaches only what depends on it",
          "[gpu][tiled]") {
  for (const DType dtype : kFloatTypes) {
    const AttentionCase c{.dtype = dtype, .causal = Causal::kSquare};
    for (const char* name : {"q", "k", "v", "dy"}) {
      INFO("a NaN in " << name);
      NamedArrays in = c.Inputs();
      RowOf(in[name], 0, 0, 37)[2] = kNan;
      CheckAttention(c, in);
    }
    NamedArrays in = c.Inputs();
    RowOf(in["v"], 0, 0, 37)[2] = kInf;
    RowOf(in["v"], 0, 0, 66)[11] = -kInf;
    CheckClose(c.Run(in).at("y"), ExpectedOf(c, in).at("y"), ToleranceOf(dtype));

    // The value is visible, though its weight is too small for f32.
    const AttentionCase faint{.dtype = dtype, .mask = {1, 1, 1, 70}, .mask_dtype = DType::kF32};
    in = faint.Inputs();
    in["mask"].values[37] = -200;
    RowOf(in["v"], 0, 0, 37)[2] = kNan;
    CheckClose(faint.Run(in).at("y"), ExpectedOf(faint, in).at("y"), ToleranceOf(dtype));
  }
}

TEST_CASE("a huge finite bias over a whole row of attention hides nothing", "[gpu][tiled]") {
  for (const DType dtype : kFloatTypes) {
    // The bias absorbs the scores, in f64 as in f32, so these rows weigh all their keys alike.
    const AttentionCase c{.dtype = dtype, .mask = {1, 1, 70, 70}, .mask_dtype = DType::kF32};
    NamedArrays in = c.Inputs();
    SetWhere(in["mask"], std::numeric_limits<float>::lowest(), [](auto& i) { return i[2] == 1; });
    SetWhere(in["mask"], 1e30, [](auto& i) { return i[2] == 68; });
    SetWhere(in["mask"], -kInf, [](auto& i) { return i[2] == 9 || (i[2] == 8 && i[3] < 66); });
    CheckAttention(c, in);
  }
}

TEST_CASE("f16 attention keeps gradients whose terms are outside f16's range", "[gpu][tiled]") {
  // The scores' gradients are about 1e-9 in one case and 1e6 in the other, but dq and dk are normal
  // numbers in both. Either q or k is 0, which makes all weights equal at any scale.
  for (const auto& [size, scale] : {std::pair{0x1p-13, 0x1p28}, {0x1p12, 0x1p-20}}) {
    for (const char* zero : {"q", "k"}) {
      const AttentionCase c{.dtype = DType::kF16, .scale = scale};
      NamedArrays in = c.Inputs();
      SetWhere(in[zero], 0, [](const Index&) { return true; });
      for (const char* name : {"v", "dy"}) {
        for (double& value : in[name].values) value *= size;
      }
      CheckAttention(c, in);
    }
  }
}

TEST_CASE("f16 attention keeps weights that are too small for f16", "[gpu][tiled]") {
  // The first key outweighs each other one 2^26 times, and has the value 0.
  const AttentionCase c{
      .dtype = DType::kF16, .keys = 200, .mask = {1, 1, 1, 200}, .mask_dtype = DType::kF32};
  NamedArrays in = c.Inputs();
  in["mask"] = Array::Tabulate(c.mask, [](const Index& i) { return i[3] == 0 ? 18 : 0; });
  in["v"] = Array::Tabulate(in["v"].shape, [](const Index& i) { return i[2] == 0 ? 0 : 60000; });
  SetWhere(in["q"], 0, [](const Index&) { return true; });
  CheckClose(c.Run(in).at("y"), ExpectedOf(c, in).at("y"), ToleranceOf(c.dtype));
}

TEST_CASE("attention resumes and accumulates round a ring", "[gpu][tiled]") {
  for (const DType dtype : kFloatTypes) {
    CheckAttention({.dtype = dtype, .heads = 2, .queries = 40, .keys = 200, .positions = 3});
    CheckAttention({.dtype = dtype,
                    .queries = 37,
                    .keys = 35,
                    .e = 133,
                    .causal = Causal::kBottomRight,
                    .mask = {1, 1, 37, 35},
                    .positions = 2});
  }
}

}  // namespace
}  // namespace plait::test
