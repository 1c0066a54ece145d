// The activations, on vectors.
#pragma once

#include "cpu/common/dropout.h"
#include "cpu/common/simd.h"
#include "shared/conv/params.h"

namespace fastctc::cpu::FASTCTC_ISA {

// One vector's chain of operations is longer than the processor can look ahead, so each step is
// taken for several vectors in turn.
constexpr int kTogether = 4;

template <int Count, class F>
FASTCTC_INLINE void each(F f) {
#pragma GCC unroll 8
  for (int i = 0; i < Count; ++i) f(i);
}

// NaN stays NaN. GCC would make each bound a comparison and a blend.
FASTCTC_INLINE Floats clamp(Floats x, float low, float high) {
#ifdef __AVX512F__
  return _mm512_maskz_min_ps(0xffff, splat(high), _mm512_maskz_max_ps(0xffff, splat(low), x));
#elif defined(__AVX2__) && FASTCTC_LANES == 8
  return _mm256_min_ps(splat(high), _mm256_max_ps(splat(low), x));
#else
  return min(splat(high), max(splat(low), x));
#endif
}

// x = 1 / (1 + 2^z) with z = -x log2(e). Far below zero the power is infinite, and so the result
// exactly zero. The loops around this are bound by its latency, so the power's minimax fit, whose
// relative error is below 1.1e-7, is evaluated in pairs of terms.
template <int Count>
FASTCTC_INLINE void sigmoid(Floats (&x)[Count]) {
  constexpr float kRound = 12582912.0f + 127.0f;  // as in exp_bounded
  Floats biased[Count];
  each<Count>([&](int i) { x[i] = clamp(float(-kLog2E) * x[i], -127, 128); });
  each<Count>([&](int i) { biased[i] = x[i] + kRound; });
  each<Count>([&](int i) { x[i] -= biased[i] - kRound; });
  each<Count>([&](int i) {
    const Floats f = x[i], square = f * f, high = 0.00132647273f * f + 0.00967151299f;
    const Floats middle = high * square + (0.0555073358f * f + 0.240222424f);
    x[i] = middle * square + (0.693147004f * f + 1);
  });
  each<Count>([&](int i) { x[i] = 1 / (x[i] * (Floats)((Bits)biased[i] << 23) + 1); });
}

// From silu(x) and sigmoid(x).
FASTCTC_INLINE Floats silu_slope(Floats value, Floats share) { return share + value * (1 - share); }

// One frame's n = x * act(gate), and unless `dn` is null the gradients of both factors. A result
// may be written over any input.
struct GatedLine {
  const float *x, *gate;
  const float* later[4];  // what to fetch meanwhile: the inputs' lines, then the gradients'
  float* n;
  const float* dn = nullptr;
  float *grad_x = nullptr, *grad_gate = nullptr;
};

// For `count` numbers in whole vectors. GELU is not among the activations.
void gate_line(Activation, const GatedLine&, int64_t count);

// value = act(x), and slope = act'(x) unless it is null, for `count` numbers in whole vectors.
// Either may be x. Returns where the values are: with no activation that is x, and no slope is
// written. The sigmoid is not among the activations.
const float* activate(Activation, const float* x, int64_t count, float* value,
                      float* slope = nullptr);

}  // namespace fastctc::cpu::FASTCTC_ISA
