// The operators, written the slow and obvious way in f64.
#pragma once

#include <functional>
#include <vector>

#include "plait/tests/support/array.h"

namespace plait::test::reference {

using Arrays = std::vector<Array>;

// `function` of the arrays' elements, broadcast together.
Array Map(const Arrays& in, const std::function<double(const std::vector<double>&)>& function);

enum class Fold : uint8_t { kSum, kMean, kMax, kMin };
Array Reduce(Fold fold, const Array& x, const std::vector<int>& axes, bool keepdims = false);

Array MatMul(Array a, Array b, MatMulOptions options = {});

// Returns the matrix that these parts, in tiles, stand for.
Array Dequantize(const Array& values, const Array& scales, const Array& zero_points);
// Rounds each 32 elements to multiples of a 127th of their largest magnitude.
Array RoundByBlock(Array x);

// `in` is x and maybe a mask.
Array Softmax(const Arrays& in, SoftmaxOptions options = {});

// `in` is q, k, v and maybe a mask, which is added if `adds_mask` is set.
Array Attention(const Arrays& in, AttentionOptions options = {}, bool adds_mask = false);

Array RmsNorm(const Array& x, const Array& gamma, RmsNormOptions options = {});
Array LayerNorm(const Array& x, const Array& gamma, const Array& beta, double eps = 1e-5);

// The options must have no defaults left but an empty `dilations`, and padding for both ends.
Array Conv(const Array& x, const Array& w, const ConvOptions& options);
Array ConvTranspose(const Array& x, const Array& w, const ConvOptions& options);
enum class Pooling : uint8_t { kMean, kMax, kArgMax };
// `sizes` are the spatial sizes of the result.
Array Pool(Pooling how, const Array& x, const PoolOptions& options, const Shape& sizes);

// The loss of each pair.
Array ClipLoss(const Array& image, const Array& text, const Array& scale);

// The loss of each row.
Array CrossEntropy(const Array& logits, const Array& labels);

Array Transpose(const Array& x, const std::vector<int>& perm);
Array Slice(const Array& x, int axis, int64_t begin, int64_t end);
Array Concat(const Arrays& parts, int axis);
Array Gather(const Array& table, const Array& ids, int axis);
// The axes of these options are not negative.
Array Scatter(Array table, const Array& ids, const Array& rows, ScatterOptions options);
Array Cumsum(Array x, CumsumOptions options);

Array Argsort(const Array& x, bool descending);

}  // namespace plait::test::reference
