// What the convolution's kernels share: packs of channels, the activations, and the norm's passes.
#pragma once

#include <cstring>

#include "conv_params.h"
#include "cuda/device.cuh"
#include "cuda/launch.cuh"

namespace fastctc::cuda {

constexpr int kChannels = 8;  // in a pack
using Values = float[kChannels];

// A frame's channels from c on, as they are in memory; zeros past the last. They move 16 bytes at a
// time if they are adjacent and aligned. Loading is apart from widening, so that loads can overlap.
template <class T>
struct Pack {
  static constexpr int kWords = kChannels * sizeof(T) / sizeof(uint4);
  uint4 words[kWords] = {};

  static __device__ __forceinline__ bool whole(const Rows& rows, const T* at, int64_t c) {
    return rows.stride_v == 1 && c + kChannels <= rows.width &&
           reinterpret_cast<uintptr_t>(at) % sizeof(uint4) == 0;
  }

  __device__ __forceinline__ void load(const Rows& rows, int64_t b, int64_t t, int64_t c) {
    const T* at = row_at<T>(rows, b, t) + c * rows.stride_v;
    if (whole(rows, at, c)) {
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = reinterpret_cast<const uint4*>(at)[i];
      return;
    }
    T elements[kChannels];
#pragma unroll
    for (int j = 0; j < kChannels; ++j, at += rows.stride_v) {
      elements[j] = c + j < rows.width ? *at : T{};
    }
    memcpy(words, elements, sizeof words);
  }

  __device__ __forceinline__ void unpack(Values& values) const {
    T elements[kChannels];
    memcpy(elements, words, sizeof words);
#pragma unroll
    for (int j = 0; j < kChannels; ++j) values[j] = widen(elements[j]);
  }

  // Needs a stride_v of 1.
  static __device__ __forceinline__ void store(const Rows& rows, int64_t b, int64_t t, int64_t c,
                                               const Values& values) {
    T* at = row_at<T>(rows, b, t) + c;
    T elements[kChannels];
#pragma unroll
    for (int j = 0; j < kChannels; ++j) assign(elements[j], values[j]);
    if (whole(rows, at, c)) {
      uint4 packed[kWords];
      memcpy(packed, elements, sizeof packed);
#pragma unroll
      for (int i = 0; i < kWords; ++i) reinterpret_cast<uint4*>(at)[i] = packed[i];
      return;
    }
#pragma unroll
    for (int j = 0; j < kChannels; ++j) {
      if (c + j < rows.width) at[j] = elements[j];
    }
  }
};

// Zero if the parameter is absent, or `exists` is false.
__device__ __forceinline__ float read(Parameter from, int64_t i, bool exists) {
  if (!from.data || !exists) return 0;
  if (from.dtype == Dtype::float32) return static_cast<const float*>(from.data)[i];
  if (from.dtype == Dtype::float16) return widen(static_cast<const __half*>(from.data)[i]);
  return widen(static_cast<const __nv_bfloat16*>(from.data)[i]);
}

// A sample with a bad length has all its frames, and a factor of NaN.
struct Sample {
  int frames;
  float factor;

  __device__ Sample(const ConvParams& p, int64_t b) {
    const int64_t length = p.lengths ? p.lengths[b] : p.x.time;
    const bool valid = length >= 0 && length <= p.x.time;
    frames = valid ? length : p.x.time;
    factor = valid ? 1.0f : NAN;
  }
};

// Both activations are x F(x) for a symmetric distribution F. Working from its tail 1 - F(|x|)
// keeps the digits of small results. And since the value ends in a sum, the compiler cannot fuse it
// with what follows: every kernel gets the same bits, which the norm of a constant frame needs.
template <Activation Kind>
__device__ __forceinline__ void activate(float& x, float& slope) {
  const float size = fabsf(x);
  float tail, density;
  if constexpr (Kind == Activation::gelu) {
    const float t = __fdividef(1.0f, 1 + kTailRate * size), bell = __expf(-0.5f * x * x);
    const float high = ((kTail6 * t + kTail5) * t + kTail4) * t + kTail3;
    tail = (((high * t + kTail2) * t + kTail1) * t + kTail0) * t * bell;
    density = kNormalPeak * bell;
  } else {
    const float e = __expf(-size);
    tail = __fdividef(e, 1 + e);
    density = tail * (1 - tail);
  }
  slope = (x > 0 ? 1 - tail : tail) + x * density;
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

// Of one frame's h and h z (see conv_norm.cu), over one strip of channels.
struct alignas(8) FrameSums {
  float h, hz;
};

// Shares of the gradients of some parameters, one from each group of frames: (groups, lines, C).
struct Partials {
  float* data;
  int groups, lines;
};

struct NormBackwardParams {
  ConvBackwardParams p;
  Rows dn;                      // float32: the gradient of the norm's result
  const FrameSums* frame_sums;  // (B, T, strips)
  int64_t strips;
  Partials partials;  // norm_weight's line, then norm_bias's
};

void norm_stats(const ConvParams&, Queue);
int norm_groups(const Rows& x);
void norm_backward(const NormBackwardParams&, Queue);
// `conv` has the bias's line, then one for each tap. Either may have no lines.
void add_partials(const ConvBackwardParams&, Partials conv, Partials norm, Queue);

}  // namespace fastctc::cuda
