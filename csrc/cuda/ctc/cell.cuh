// Probabilities as mantissa * 2^exponent: the arithmetic of cpu/ctc/cell.h, which gives its bounds,
// on one cell a thread. A "normal" cell has its mantissa in [1, 2).
#pragma once

#include "cuda/common/device.cuh"
#include "shared/ctc/params.h"

namespace fastctc::cuda {

struct alignas(8) Cell {
  float mantissa;
  int32_t exponent;
};

__device__ __forceinline__ Cell zero_cell() { return {1.0f, kZero}; }

__device__ __forceinline__ Cell load_if(bool wanted, const Cell* at) {
  return wanted ? *at : zero_cell();
}

__device__ __forceinline__ float shifted(float mantissa, int32_t shift) {
  return __uint_as_float(__float_as_uint(mantissa) + (uint32_t(shift) << 23));
}

// a + b for a normal a, and b's mantissa in [1, 2^BitsOfB). The sum's is in [1, 2^(BitsOfB + 31)).
template <int BitsOfB>
__device__ __forceinline__ Cell add(Cell a, Cell b) {
  const int32_t exponent = max(b.exponent, a.exponent - (BitsOfB + 29));
  return {shifted(a.mantissa, max(a.exponent - exponent, -30)) + b.mantissa, exponent};
}

__device__ __forceinline__ Cell normalise(Cell a) {
  const uint32_t bits = __float_as_uint(a.mantissa);
  return {__uint_as_float((bits & 0x007fffff) | 0x3f800000),
          max(a.exponent + int32_t(bits >> 23) - 127, kZero)};
}

__device__ __forceinline__ Cell multiply(Cell a, Cell b) {
  return normalise({a.mantissa * b.mantissa, a.exponent + b.exponent});
}

// a / 2^unit as float32, for a normal a; zero where that is below 2^-120.
__device__ __forceinline__ float to_float(Cell a, int32_t unit) {
  return a.exponent - unit > -121 ? shifted(a.mantissa, a.exponent - unit) : 0.0f;
}

// e^(x - top) for x <= top, with a mantissa in [0.7, 1.5). NaN becomes zero.
__device__ __forceinline__ Cell exp_cell(float x, float top) {
  const double power = (double(x) - top) * kLog2E;
  if (!(power > kZero)) return zero_cell();
  const double whole = rint(power);
  return {exp2f(float(power - whole)), int32_t(whole)};
}

// The cell of the lane before; lane 0 gets its own.
__device__ __forceinline__ Cell from_lane_before(Cell a) {
  return {__shfl_up_sync(kAllLanes, a.mantissa, 1), __shfl_up_sync(kAllLanes, a.exponent, 1)};
}

}  // namespace fastctc::cuda
