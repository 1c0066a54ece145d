// The convolution's arithmetic on single elements: the activations and dropout.
#pragma once

#include "cuda/common/rows.cuh"
#include "cuda/conv/memory.cuh"

namespace fastctc::cuda {

// The normal distribution's tail over the `bell` below, for input stored as T.
template <class T>
__device__ __forceinline__ float tail_ratio(float size) {
  if constexpr (sizeof(T) == sizeof(float)) {  // the fit in shared/conv/params.h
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

// A value that ends in a sum cannot be fused with what follows, so every kernel gets the same bits,
// which the norm of a constant frame needs. Beside a slope, a product takes an instruction less.
enum class Form { sum, product };

// Both activations are x F(x) for a symmetric distribution F. Working from its tail 1 - F(|x|)
// keeps the digits of small results.
template <class T, Activation Kind, Form As = Form::sum>
__device__ __forceinline__ void activate(float& x, float& slope) {
  const float size = fabsf(x);
  float tail, steep, bell;  // the last two multiply to the density times `along`
  const float along = As == Form::sum ? -size : x;
  if constexpr (Kind == Activation::gelu) {
    constexpr float kLog2Scale = -0.8545144f;  // the density's peak, over steep's factor
    steep = 0.5f * rows::kLog2e * along;
    bell = rows::exp2_flushed(fmaf(steep, -along, kLog2Scale));
    tail = tail_ratio<T>(size) * bell;
  } else {
    const float e = rows::exp_flushed(-size);
    tail = e * rows::reciprocal_flushed(1 + e);
    steep = along, bell = tail * (1 - tail);
  }
  if constexpr (As == Form::sum) {
    slope = fmaf(steep, bell, tail);  // at -|x|
    if (x > 0) slope = 1 - slope;
    x = fmaf(-size, tail, fmaxf(x, 0.0f));
  } else {
    const float share = x > 0 ? 1 - tail : tail;
    slope = fmaf(steep, bell, share);
    x *= share;
  }
}

template <Form As = Form::sum, class T, int Count>
__device__ __forceinline__ void activate(const ConvParams& p, const Pack<T> (&packs)[Count],
                                         Values (&x)[Count], Values (&slope)[Count]) {
  unpack(p.x.dtype, packs, x);
  if (p.activation == Activation::gelu) {
    for_each_element<Count>(
        [&](int f, int j) { activate<T, Activation::gelu, As>(x[f][j], slope[f][j]); });
  } else if (p.activation == Activation::silu) {
    for_each_element<Count>(
        [&](int f, int j) { activate<T, Activation::silu, As>(x[f][j], slope[f][j]); });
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
