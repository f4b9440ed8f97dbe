// Chooses the integers, scales and zero points that stand for float weights.
#pragma once

#include <cstdint>

namespace plait::internal::cpu {

// Each takes a band of rows as a packed panel [tiles * kTileColumns, kTileRows], and writes that
// band of the parts. A weight that is not finite makes its scale NaN.

// Each row gets one scale, with which its largest magnitude is 127. The zero point is 128.
void ChooseInt8(const float* panel, int64_t tiles, uint8_t* values, float* scales);

// Each row of a tile gets the bf16 scale and the zero point, among several, with the least squared
// error.
void ChooseInt4(const float* panel, int64_t tiles, uint8_t* values, uint16_t* scales,
                uint8_t* zero_points);

}  // namespace plait::internal::cpu
