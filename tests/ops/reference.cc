#include "plait/tests/ops/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numeric>

namespace plait::test::reference {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

Shape Broadcast(Shape a, Shape b) {
  a.insert(a.begin(), b.size() - std::min(a.size(), b.size()), 1);
  b.insert(b.begin(), a.size() - b.size(), 1);
  for (size_t axis = 0; axis < a.size(); ++axis) a[axis] = a[axis] == 1 ? b[axis] : a[axis];
  return a;
}

Array SwapLastTwo(const Array& x) {
  std::vector<int> perm(x.rank());
  for (int axis = 0; axis < x.rank(); ++axis) perm[axis] = axis;
  std::swap(perm[x.rank() - 2], perm.back());
  return Transpose(x, perm);
}

Array OverRows(Fold fold, const Array& x) {
  return Reduce(fold, x, {x.rank() - 1}, /*keepdims=*/true);
}

Array LogSumExpOfRows(const Array& x) {
  const Array largest = OverRows(Fold::kMax, x);
  const Array total =
      OverRows(Fold::kSum, Map({x, largest}, [](auto& v) { return std::exp(v[0] - v[1]); }));
  return Map({largest, total}, [](auto& v) { return v[0] + std::log(v[1]); });
}

// Returns the pixel that a tap of a window reads. Both indices have two leading entries.
template <class Options>
Index Tapped(const Options& options, Index pixel, const Index& tap) {
  for (size_t i = 0; i + 2 < pixel.size(); ++i) {
    pixel[2 + i] = pixel[2 + i] * options.strides[i] - options.padding[i].size +
                   tap[2 + i] * (options.dilations.empty() ? 1 : options.dilations[i]);
  }
  return pixel;
}

bool IsInside(const Index& pixel, const Shape& shape) {
  for (size_t axis = 2; axis < shape.size(); ++axis) {
    if (pixel[axis] < 0 || pixel[axis] >= shape[axis]) return false;
  }
  return true;
}

int64_t OffsetOf(const Index& index, const Shape& shape) {
  int64_t offset = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) offset = offset * shape[axis] + index[axis];
  return offset;
}

// Calls `visit(feature, weight, pixel)` with the offsets of each term of a convolution.
void ForEachTerm(const Shape& features, const Shape& w, const Shape& image,
                 const ConvOptions& options,
                 const std::function<void(int64_t, int64_t, int64_t)>& visit) {
  Shape windows = features;
  Shape taps = w;
  windows[1] = taps[0] = taps[1] = 1;
  const int64_t outputs = ElementCount(std::span(features).subspan(2));
  const int64_t inputs = ElementCount(std::span(image).subspan(2));
  ForEachIndex(windows, [&](const Index& window) {
    ForEachIndex(taps, [&](const Index& tap) {
      const Index pixel = Tapped(options, window, tap);
      if (!IsInside(pixel, image)) return;
      const std::array at = {OffsetOf(window, features), OffsetOf(tap, w), OffsetOf(pixel, image)};
      for (int64_t pair = 0, each = ElementCount(taps); pair < w[0] * w[1]; ++pair) {
        const int64_t out = pair / w[1];
        const int64_t in = out / (w[0] / options.groups) * w[1] + pair % w[1];
        visit(at[0] + out * outputs, at[1] + pair * each, at[2] + in * inputs);
      }
    });
  });
}

// Returns by how much the padding exceeds the span of a window along a spatial axis.
int64_t Slack(const Array& w, const ConvOptions& options, int axis) {
  return options.padding[axis].size + options.padding[w.rank() - 2 + axis].size - 1 -
         (w.shape[2 + axis] - 1) * (options.dilations.empty() ? 1 : options.dilations[axis]);
}

}  // namespace

Array Conv(const Array& x, const Array& w, const ConvOptions& options) {
  Shape shape = {x.shape[0], w.shape[0]};
  for (int i = 0; i + 2 < x.rank(); ++i) {
    shape.push_back((x.shape[2 + i] + Slack(w, options, i)) / options.strides[i] + 1);
  }
  Array y{shape, std::vector<double>(ElementCount(shape))};
  ForEachTerm(shape, w.shape, x.shape, options,
              [&](int64_t feature, int64_t weight, int64_t pixel) {
                y.values[feature] += w.values[weight] * x.values[pixel];
              });
  return y;
}

Array ConvTranspose(const Array& x, const Array& w, const ConvOptions& options) {
  Shape shape = {x.shape[0], w.shape[1] * options.groups};
  for (int i = 0; i + 2 < x.rank(); ++i) {
    shape.push_back((x.shape[2 + i] - 1) * options.strides[i] - Slack(w, options, i));
  }
  Array y{shape, std::vector<double>(ElementCount(shape))};
  ForEachTerm(x.shape, w.shape, shape, options,
              [&](int64_t feature, int64_t weight, int64_t pixel) {
                y.values[pixel] += w.values[weight] * x.values[feature];
              });
  return y;
}

Array Pool(Pooling how, const Array& x, const PoolOptions& options, const Shape& sizes) {
  Shape shape = {x.shape[0], x.shape[1]};
  Shape taps = {1, 1};
  Shape padded = x.shape;
  for (size_t i = 0; i < sizes.size(); ++i) {
    shape.push_back(sizes[i]);
    taps.push_back(options.kernel[i]);
    padded[2 + i] += options.padding[sizes.size() + i].size;
  }
  return Array::Tabulate(shape, [&](const Index& window) {
    double total = 0;
    double count = 0;
    double largest = kMinusInfinity;
    double winner = -1;
    ForEachIndex(taps, [&](const Index& tap) {
      const Index pixel = Tapped(options, window, tap);
      const bool inside = IsInside(pixel, x.shape);
      const bool counted =
          std::equal(pixel.begin(), pixel.end(), padded.begin(), std::less<int64_t>());
      count += (options.count_include_pad ? counted : inside) ? 1 : 0;
      total += inside ? x[pixel] : 0;
      if (!inside || x[pixel] <= largest) return;
      largest = x[pixel];
      winner = static_cast<double>(OffsetOf(tap, taps));
    });
    return how == Pooling::kMean ? total / count : how == Pooling::kMax ? largest : winner;
  });
}

Array Map(const Arrays& in, const std::function<double(const std::vector<double>&)>& function) {
  Shape shape;
  for (const Array& array : in) shape = Broadcast(shape, array.shape);
  std::vector<double> elements(in.size());
  return Array::Tabulate(shape, [&](const Index& index) {
    for (size_t i = 0; i < in.size(); ++i) elements[i] = in[i][index];
    return function(elements);
  });
}

Array Reduce(Fold fold, const Array& x, const std::vector<int>& axes, bool keepdims) {
  Shape kept = x.shape;
  Shape folded(x.rank(), 1);
  for (const int axis : axes) std::swap(kept[axis], folded[axis]);
  Array result = Array::Tabulate(kept, [&](Index index) {
    double total = fold == Fold::kMax ? kMinusInfinity : fold == Fold::kMin ? -kMinusInfinity : 0;
    ForEachIndex(folded, [&](const Index& inner) {
      for (const int axis : axes) index[axis] = inner[axis];
      total = fold == Fold::kMax   ? std::max(total, x[index])
              : fold == Fold::kMin ? std::min(total, x[index])
                                   : total + x[index];
    });
    return fold == Fold::kMean ? total / static_cast<double>(ElementCount(folded)) : total;
  });
  for (int axis = x.rank() - 1; axis >= 0 && !keepdims; --axis) {
    if (std::ranges::count(axes, axis) > 0) result.shape.erase(result.shape.begin() + axis);
  }
  return result;
}

Array MatMul(Array a, Array b, MatMulOptions options) {
  if (options.transpose_a) a = SwapLastTwo(a);
  if (options.transpose_b) b = SwapLastTwo(b);
  const bool a_is_vector = a.rank() == 1;
  const bool b_is_vector = b.rank() == 1;
  if (a_is_vector) a.shape.insert(a.shape.begin(), 1);
  if (b_is_vector) b.shape.push_back(1);
  Shape shape =
      Broadcast({a.shape.begin(), a.shape.end() - 2}, {b.shape.begin(), b.shape.end() - 2});
  shape.insert(shape.end(), {a.shape[a.rank() - 2], b.shape.back()});
  Array product = Array::Tabulate(shape, [&](const Index& index) {
    Index in_a = index;
    Index in_b = index;
    double total = 0;
    for (int64_t k = 0; k < a.shape.back(); ++k) {
      in_a.back() = in_b[index.size() - 2] = k;
      total += a[in_a] * b[in_b];
    }
    return total;
  });
  if (a_is_vector) product.shape.erase(product.shape.end() - 2);
  if (b_is_vector) product.shape.pop_back();
  return product;
}

Array Dequantize(const Array& values, const Array& scales, const Array& zero_points) {
  const int64_t bits = values.shape[2];
  const int64_t columns = values.shape[1] * 32;
  return Array::Tabulate({values.shape[0] * 16, columns}, [&](const Index& i) {
    const auto byte = static_cast<int>(
        values[{i[0] / 16, i[1] / 32, i[1] % 32 * bits / 32, i[0] % 16, i[1] % 4}]);
    const int value = bits == 8 ? byte : i[1] % 8 < 4 ? byte % 16 : byte / 16;
    const Index block = {i[0] / 16, i[1] * scales.shape[1] / columns, i[0] % 16};
    return (value - zero_points[block]) * scales[block];
  });
}

// Which way a tie goes depends on rounding, so the steps are counted in f32.
Array RoundByBlock(Array x) {
  for (auto block = x.values.begin(); block != x.values.end(); block += 32) {
    const auto magnitude = [](double value) { return std::abs(value); };
    const double largest = std::abs(std::ranges::max(std::span(block, 32), {}, magnitude));
    const auto factor = static_cast<float>(127 / largest);
    for (double& value : std::span(block, 32)) {
      if (value != 0) value = std::nearbyint(static_cast<float>(value) * factor) * largest / 127;
    }
  }
  return x;
}

Array Softmax(const Arrays& in, SoftmaxOptions options) {
  const Array& x = in[0];
  const Array logits = Array::Tabulate(x.shape, [&](const Index& index) {
    bool hidden = in.size() == 2 && in[1][index] != 0;
    if (options.causal != Causal::kNone) {
      const int64_t shift =
          options.causal == Causal::kBottomRight ? x.shape.back() - x.shape[x.rank() - 2] : 0;
      hidden = hidden || index.back() > index[x.rank() - 2] + shift;
    }
    return hidden ? kMinusInfinity : options.scale * x[index];
  });
  return Map({logits, LogSumExpOfRows(logits)},
             [](auto& v) { return v[0] == kMinusInfinity ? 0 : std::exp(v[0] - v[1]); });
}

Array Attention(const Arrays& in, AttentionOptions options, bool adds_mask) {
  const Shape& q = in[0].shape;
  const auto for_each_head = [&](const Array& x) {
    return Array::Tabulate({q[0], q[1], x.shape[2], x.shape[3]}, [&](const Index& i) {
      return x[{i[0], i[1] / (q[1] / x.shape[1]), i[2], i[3]}];
    });
  };
  const double scale = options.scale.value_or(q[3] == 0 ? 1 : 1 / std::sqrt(q[3]));
  Arrays scores = {MatMul(in[0], for_each_head(in[1]), {.transpose_b = true})};
  for (double& score : scores[0].values) score *= scale;
  if (in.size() == 4) scores.push_back(in[3]);
  if (adds_mask) scores = {Map(scores, [](auto& v) { return v[0] + v[1]; })};
  return MatMul(Softmax(scores, {.causal = options.causal}), for_each_head(in[2]));
}

Array RmsNorm(const Array& x, const Array& gamma, RmsNormOptions options) {
  const Array square = OverRows(Fold::kMean, Map({x}, [](auto& v) { return v[0] * v[0]; }));
  return Map({x, square, gamma}, [&](auto& v) {
    return v[0] / std::sqrt(v[1] + options.eps) * (options.zero_centered ? 1 + v[2] : v[2]);
  });
}

Array LayerNorm(const Array& x, const Array& gamma, const Array& beta, double eps) {
  const Array centered = Map({x, OverRows(Fold::kMean, x)}, [](auto& v) { return v[0] - v[1]; });
  return Map({RmsNorm(centered, gamma, {eps}), beta}, [](auto& v) { return v[0] + v[1]; });
}

Array ClipLoss(const Array& image, const Array& text, const Array& scale) {
  const Array logits =
      Map({MatMul(image, text, {.transpose_b = true}), scale}, [](auto& v) { return v[0] * v[1]; });
  const Array rows = LogSumExpOfRows(logits);
  const Array columns = LogSumExpOfRows(SwapLastTwo(logits));
  return Array::Tabulate({image.shape[0]}, [&](const Index& i) {
    return (rows.values[i[0]] + columns.values[i[0]]) / 2 - logits[{i[0], i[0]}];
  });
}

Array CrossEntropy(const Array& logits, const Array& labels) {
  const Array totals = LogSumExpOfRows(logits);
  return Array::Tabulate(labels.shape, [&](Index index) {
    index.push_back(static_cast<int64_t>(labels[index]));
    return totals[index] - logits[index];
  });
}

Array Transpose(const Array& x, const std::vector<int>& perm) {
  Shape shape;
  for (const int axis : perm) shape.push_back(x.shape[axis]);
  Index from(perm.size());
  return Array::Tabulate(shape, [&](const Index& index) {
    for (size_t i = 0; i < perm.size(); ++i) from[perm[i]] = index[i];
    return x[from];
  });
}

Array Slice(const Array& x, int axis, int64_t begin, int64_t end) {
  Shape shape = x.shape;
  shape[axis] = end - begin;
  return Array::Tabulate(shape, [&](Index index) {
    index[axis] += begin;
    return x[index];
  });
}

Array Concat(const Arrays& parts, int axis) {
  Shape shape = parts[0].shape;
  for (size_t i = 1; i < parts.size(); ++i) shape[axis] += parts[i].shape[axis];
  return Array::Tabulate(shape, [&](Index index) {
    size_t part = 0;
    while (index[axis] >= parts[part].shape[axis]) index[axis] -= parts[part++].shape[axis];
    return parts[part][index];
  });
}

Array Gather(const Array& table, const Array& ids, int axis) {
  Shape shape = table.shape;
  shape.insert(shape.erase(shape.begin() + axis), ids.shape.begin(), ids.shape.end());
  return Array::Tabulate(shape, [&](Index index) {
    const auto first = index.begin() + axis;
    const auto id = static_cast<int64_t>(ids[{first, first + ids.rank()}]);
    index.insert(index.erase(first, first + ids.rank()), id < 0 ? id + table.shape[axis] : id);
    return table[index];
  });
}

Array Scatter(Array table, const Array& ids, const Array& rows, ScatterOptions options) {
  Array places = table;
  std::iota(places.values.begin(), places.values.end(), 0);
  for (size_t i = 0;
       const double place : Gather(places, ids, static_cast<int>(options.axis)).values) {
    double& old = table.values[static_cast<size_t>(place)];
    const double fresh = rows.values[i++];
    old = std::array{fresh, old + fresh, old * fresh, std::max(old, fresh),
                     std::min(old, fresh)}[static_cast<int>(options.reduction)];
  }
  return table;
}

Array Cumsum(Array x, CumsumOptions options) {
  const int64_t step = ElementCount(std::span(x.shape).subspan(options.axis + 1));
  if (options.reverse) std::ranges::reverse(x.values);
  for (int64_t i = 0; i < std::ssize(x.values); ++i) {
    if (i / step % x.shape[options.axis] > 0) x.values[i] += x.values[i - step];
  }
  if (options.reverse) std::ranges::reverse(x.values);
  return x;
}

Array Argsort(const Array& x, bool descending) {
  Array order = x;
  for (int64_t row = 0; row < std::ssize(x.values); row += x.shape.back()) {
    const std::span indices = std::span(order.values).subspan(row, x.shape.back());
    std::iota(indices.begin(), indices.end(), 0);
    std::ranges::stable_sort(indices, {}, [&](double i) {
      return x.values[row + static_cast<int64_t>(i)] * (descending ? -1 : 1);
    });
  }
  return order;
}

}  // namespace plait::test::reference
