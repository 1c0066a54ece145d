// The convolution's arithmetic on single elements: the activations and dropout.
#pragma once

#include "cuda/conv_io.cuh"
#include "cuda/rows.cuh"

namespace fastctc::cuda {

// Both activations are x F(x) for a symmetric distribution F. Working from its tail 1 - F(|x|)
// keeps the digits of small results. And since the value ends in a sum, the compiler cannot fuse it
// with what follows: every kernel gets the same bits, which the norm of a constant frame needs.
template <Activation Kind>
__device__ __forceinline__ void activate(float& x, float& slope) {
  const float size = fabsf(x);
  float tail;
  if constexpr (Kind == Activation::gelu) {
    const float t = rows::reciprocal_flushed(1 + kTailRate * size);
    const float bell = rows::exp2_flushed(-0.5f * rows::kLog2e * x * x);
    const float high = ((kTail6 * t + kTail5) * t + kTail4) * t + kTail3;
    tail = (((high * t + kTail2) * t + kTail1) * t + kTail0) * t * bell;
    slope = fmaf(-size, kNormalPeak * bell, tail);
  } else {
    const float e = rows::exp_flushed(-size);
    tail = e * rows::reciprocal_flushed(1 + e);
    slope = fmaf(-size, tail * (1 - tail), tail);
  }
  if (x > 0) slope = 1 - slope;  // until here, that at -|x|
  x = fmaf(-size, tail, fmaxf(x, 0.0f));
}

template <int Count>
__device__ __forceinline__ void activate(Activation kind, float (&x)[Count],
                                         float (&slope)[Count]) {
  if (kind == Activation::gelu) {
#pragma unroll
    for (int j = 0; j < Count; ++j) activate<Activation::gelu>(x[j], slope[j]);
  } else if (kind == Activation::silu) {
#pragma unroll
    for (int j = 0; j < Count; ++j) activate<Activation::silu>(x[j], slope[j]);
  } else {
#pragma unroll
    for (int j = 0; j < Count; ++j) slope[j] = 1;
  }
}

template <int Count>
__device__ __forceinline__ void activate(Activation kind, float (&x)[Count]) {
  float unused[Count];
  activate(kind, x, unused);
}

// For one pack of channels of one sample. fastctc/_primitives/dropout.py defines the draws.
struct Dropout {
  const ConvParams& p;
  uint32_t keys[kChannels] = {};
  float kept;

  // The hash's first step distributes over xor, so keys and frames can take it apart.
  static __device__ uint32_t fold(uint32_t x) { return x ^ x >> 16; }

  static __device__ uint32_t scramble(uint32_t x) {
    x *= kMixFirst;
    return (x ^ x >> 13) * kMixSecond;
  }

  __device__ __forceinline__ Dropout(const ConvParams& p, const Sample& sample, int64_t c)
      : p(p), kept(sample.factor * p.kept_scale) {
    if (!p.seed) return;
    const uint64_t seed = *p.seed;
    const uint32_t of_sample = scramble(fold(sample.b ^ seed >> 32)), first = fold(c ^ seed);
#pragma unroll
    for (int j = 0; j < kChannels; ++j) {  // c is a multiple of kChannels, so c + j is c ^ j
      keys[j] = fold(scramble(fold(scramble(first ^ j) + of_sample)));
    }
  }

  __device__ __forceinline__ void apply(int t, Values& values) const {
    if (p.seed && p.threshold > 0) {
      const uint32_t frame = fold(uint32_t(t) * kFrameStep);
      const uint32_t highest_dropped = (uint32_t(p.threshold) << (32 - kDrawBits)) - 1;
#pragma unroll
      for (int j = 0; j < kChannels; ++j) {
        values[j] *= scramble(keys[j] ^ frame) > highest_dropped ? kept : kept * 0;
      }
    } else if (kept != 1) {
#pragma unroll
      for (float& value : values) value *= kept;
    }
  }
};

}  // namespace fastctc::cuda
