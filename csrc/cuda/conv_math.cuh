// The convolution's arithmetic on single elements: the activations and dropout.
#pragma once

#include "cuda/conv_io.cuh"
#include "cuda/rows.cuh"

namespace fastctc::cuda {

// The normal distribution's tail over the `bell` below, for input stored as T.
template <class T>
__device__ __forceinline__ float tail_ratio(float size) {
  if constexpr (sizeof(T) == sizeof(float)) {  // the fit in conv_params.h
    constexpr double kScale = 0.5530514405;    // 2 ^ kLog2Scale
    constexpr float c0 = kTail0 / kScale, c1 = kTail1 / kScale, c2 = kTail2 / kScale,
                    c3 = kTail3 / kScale, c4 = kTail4 / kScale, c5 = kTail5 / kScale,
                    c6 = kTail6 / kScale;
    const float t = rows::reciprocal_flushed(1 + kTailRate * size);
    return ((((((c6 * t + c5) * t + c4) * t + c3) * t + c2) * t + c1) * t + c0) * t;
  } else {
    // A degree less, and as accurate up to 5.5. From there, where the tail is 2e-8, the relative
    // error grows to 5e-4 at 13, where it underflows: less than a rounding to bfloat16.
    const float t = rows::reciprocal_flushed(1 + 0.282f * size);
    const float high = ((-0.19673063f * t + 0.71614707f) * t - 0.46523035f) * t + 0.53959227f;
    return ((high * t + 0.087936446f) * t + 0.22387663f) * t - 0.0015163728f;
  }
}

// Both activations are x F(x) for a symmetric distribution F. Working from its tail 1 - F(|x|)
// keeps the digits of small results. And since the value ends in a sum, the compiler cannot fuse it
// with what follows: every kernel gets the same bits, which the norm of a constant frame needs.
template <class T, Activation Kind>
__device__ __forceinline__ void activate(float& x, float& slope) {
  const float size = fabsf(x);
  float tail;
  if constexpr (Kind == Activation::gelu) {
    // exp(-x^2 / 2), scaled so that its product with `steep` is |x| times the density.
    constexpr float kLog2Scale = -0.8545144f;
    const float steep = 0.5f * rows::kLog2e * size;
    const float bell = rows::exp2_flushed(fmaf(-steep, size, kLog2Scale));
    tail = tail_ratio<T>(size) * bell;
    slope = fmaf(-steep, bell, tail);
  } else {
    const float e = rows::exp_flushed(-size);
    tail = e * rows::reciprocal_flushed(1 + e);
    slope = fmaf(-size, tail * (1 - tail), tail);
  }
  if (x > 0) slope = 1 - slope;  // until here, that at -|x|
  x = fmaf(-size, tail, fmaxf(x, 0.0f));
}

template <class T, int Count>
__device__ __forceinline__ void activate(const ConvParams& p, const Pack<T> (&packs)[Count],
                                         Values (&x)[Count], Values (&slope)[Count]) {
  unpack(p.x.dtype, packs, x);
  if (p.activation == Activation::gelu) {
    for_each_element<Count>(
        [&](int f, int j) { activate<T, Activation::gelu>(x[f][j], slope[f][j]); });
  } else if (p.activation == Activation::silu) {
    for_each_element<Count>(
        [&](int f, int j) { activate<T, Activation::silu>(x[f][j], slope[f][j]); });
  } else {
    for_each_element<Count>([&](int f, int j) { slope[f][j] = 1; });
  }
}

template <class T, int Count>
__device__ __forceinline__ void activate(const ConvParams& p, const Pack<T> (&packs)[Count],
                                         Values (&x)[Count]) {
  Values unused[Count];
  activate(p, packs, x, unused);
}

// fastctc/_primitives/dropout.py defines the draws. The hash's first step distributes over xor, so
// a key and a frame each take it apart.
namespace dropout {

__device__ __forceinline__ uint32_t fold(uint32_t x) { return x ^ x >> 16; }

__device__ __forceinline__ uint32_t scramble(uint32_t x) {
  x *= kMixFirst;
  return (x ^ x >> 13) * kMixSecond;
}

// The bits of a channel's key in a sample.
__device__ __forceinline__ float key(uint64_t seed, int64_t b, int64_t c) {
  return __uint_as_float(
      fold(scramble(fold(scramble(fold(c ^ seed)) + scramble(fold(b ^ seed >> 32))))));
}

// Multiplies the dropped values by zero, which keeps a NaN. Needs a threshold above 0.
template <int Step, int Count>
__device__ __forceinline__ void drop(const Values& keys, int threshold, Frames<Step, Count> frames,
                                     Values (&values)[Count]) {
  const uint32_t highest_dropped = (uint32_t(threshold) << (32 - kDrawBits)) - 1;
  for_each_element<Count>([&](int f, int j) {
    const uint32_t frame = fold(uint32_t(frames[f]) * kFrameStep);
    if (scramble(__float_as_uint(keys[j]) ^ frame) <= highest_dropped) values[f][j] *= 0;
  });
}

}  // namespace dropout
}  // namespace fastctc::cuda
