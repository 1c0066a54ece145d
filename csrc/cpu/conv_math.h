// The activations and dropout's hash, on vectors.
#pragma once

#include "conv_params.h"
#include "cpu/simd.h"

namespace fastctc::cpu::FASTCTC_ISA {

// One vector's chain of operations is longer than the processor can look ahead, so each step is
// taken for several vectors in turn.
constexpr int kTogether = 4;

template <int Count, class F>
FASTCTC_INLINE void each(F f) {
#pragma GCC unroll 8
  for (int i = 0; i < Count; ++i) f(i);
}

// out = the polynomial in x, whose coefficients start with the highest power's.
template <int Count, class... Lower>
FASTCTC_INLINE void polynomial(Floats (&out)[Count], const Floats (&x)[Count], float highest,
                               Lower... lower) {
  each<Count>([&](int i) { out[i] = splat(highest); });
  const auto step = [&](float next) __attribute__((always_inline)) {
    each<Count>([&](int i) { out[i] = out[i] * x[i] + next; });
  };
  (step(lower), ...);
}

// x = 2^x for x <= 128, or zero below the smallest normal number. This is exp_bounded in base 2.
template <int Count>
FASTCTC_INLINE void raise_two(Floats (&x)[Count]) {
  constexpr float kRound = 12582912.0f + 127.0f;
  Floats biased[Count], fraction[Count];
  each<Count>([&](int i) { x[i] = max(splat(-127.0f), x[i]); });
  each<Count>([&](int i) { biased[i] = x[i] + kRound; });
  each<Count>([&](int i) { fraction[i] = x[i] - (biased[i] - kRound); });
  polynomial(x, fraction, 0.000153209927f, 0.00133902751f, 0.00961852754f, 0.0555036189f,
             0.240226478f, 0.693147181f, 1.0f);
  each<Count>([&](int i) { x[i] *= (Floats)((Bits)biased[i] << 23); });
}

// x = 1 / (1 + e^-x). Far below zero the power is infinite, and so the result exactly zero.
template <int Count>
FASTCTC_INLINE void sigmoid(Floats (&x)[Count]) {
  each<Count>([&](int i) { x[i] = min(splat(128.0f), float(-kLog2E) * x[i]); });
  raise_two(x);
  each<Count>([&](int i) { x[i] = 1 / (1 + x[i]); });
}

// From silu(x) and sigmoid(x).
FASTCTC_INLINE Floats silu_slope(Floats value, Floats share) { return share + value * (1 - share); }

// One frame's n = x * act(gate), and unless `dn` is null the gradients of both factors. A result
// may be written over any input.
struct GatedLine {
  const float *x, *gate;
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

template <class Word>
FASTCTC_INLINE Word mix(Word x) {
  x = (x ^ x >> 16) * kMixFirst;
  return (x ^ x >> 13) * kMixSecond;
}

// Of sample b's channels from c on.
FASTCTC_INLINE Bits dropout_keys(uint64_t seed, int64_t b, int64_t c) {
  const Bits channels = (Bits)lane_index() + uint32_t(c);
  return mix(mix(channels ^ uint32_t(seed)) + mix(uint32_t(b ^ seed >> 32)));
}

FASTCTC_INLINE Ints dropout_draws(Bits keys, int64_t t) {
  return (Ints)(mix(keys ^ uint32_t(t) * kFrameStep) >> (32 - kDrawBits));
}

}  // namespace fastctc::cpu::FASTCTC_ISA
