// The activations and dropout's hash, on vectors.
#pragma once

#include "conv_params.h"
#include "cpu/simd.h"

namespace fastctc::cpu::FASTCTC_ISA {

struct Activated {
  Floats value, slope;
};

// Both activations are x F(x) for a symmetric distribution F. Working from its tail 1 - F(|x|)
// keeps the digits of small results. And since the value ends in a sum, the compiler cannot fuse it
// with what follows: every kernel gets the same bits, which the norm of a constant frame needs.
template <Activation Kind>
FASTCTC_INLINE Activated activate(Floats x) {
  if constexpr (Kind == Activation::none) return {x, splat(1.0f)};
  const Floats size = (Floats)((Bits)x & 0x7fffffff);
  Floats tail, density;
  if constexpr (Kind == Activation::gelu) {
    const Floats t = 1 / (1 + kTailRate * size), bell = exp_bounded(-0.5f * x * x);
    const Floats high = ((kTail6 * t + kTail5) * t + kTail4) * t + kTail3;
    tail = (((high * t + kTail2) * t + kTail1) * t + kTail0) * t * bell;
    density = kNormalPeak * bell;
  } else {
    const Floats e = exp_bounded(-size);
    tail = e / (1 + e);
    density = tail * (1 - tail);
  }
  return {max(x, Floats{}) - size * tail, (x > 0 ? 1 - tail : tail) + x * density};
}

// Calls f with the activation as a function of a vector.
template <class F>
FASTCTC_INLINE void with_activation(Activation kind, F f) {
  if (kind == Activation::gelu) {
    f([](Floats x) __attribute__((always_inline)) { return activate<Activation::gelu>(x); });
  } else if (kind == Activation::silu) {
    f([](Floats x) __attribute__((always_inline)) { return activate<Activation::silu>(x); });
  } else {
    f([](Floats x) __attribute__((always_inline)) { return activate<Activation::none>(x); });
  }
}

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
