// What the convolution's kernels share: packs of channels, the activations, and the norm's passes.
#pragma once

#include <cstring>

#include "conv_params.h"
#include "cuda/device.cuh"
#include "cuda/launch.cuh"

namespace fastctc::cuda {

constexpr int kChannels = 8;  // in a pack
using Values = float[kChannels];

// Calls f with the type that stores a dtype. The two of 16 bits share one build of each kernel.
template <class F>
void with_storage(Dtype dtype, F f) {
  dtype == Dtype::float32 ? f(float{}) : f(uint16_t{});
}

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
    } else {
      *this = gather(at, rows.stride_v, rows.width - c);
    }
  }

  // Not inlined, or its addresses would take registers from the usual path.
  static __device__ __attribute__((noinline)) Pack gather(const T* at, int64_t stride,
                                                          int64_t count) {
    T elements[kChannels];
#pragma unroll
    for (int j = 0; j < kChannels; ++j) elements[j] = j < count ? at[j * stride] : T{};
    Pack pack;
    memcpy(pack.words, elements, sizeof pack.words);
    return pack;
  }

  // Calls f with an element of the dtype.
  template <class F>
  static __device__ __forceinline__ void as_dtype(Dtype dtype, F f) {
    if constexpr (sizeof(T) == sizeof(float)) {
      f(float{});
    } else {
      dtype == Dtype::float16 ? f(__half{}) : f(__nv_bfloat16{});
    }
  }

  __device__ __forceinline__ void unpack(Dtype dtype, Values& values) const {
    as_dtype(dtype, [&](auto element) {
      decltype(element) elements[kChannels];
      memcpy(elements, words, sizeof words);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) values[j] = widen(elements[j]);
    });
  }

  // Needs a stride_v of 1.
  static __device__ __forceinline__ void store(const Rows& rows, int64_t b, int64_t t, int64_t c,
                                               const Values& values) {
    T* at = row_at<T>(rows, b, t) + c;
    T elements[kChannels];
    as_dtype(rows.dtype, [&](auto element) {
      decltype(element) rounded[kChannels];
#pragma unroll
      for (int j = 0; j < kChannels; ++j) assign(rounded[j], values[j]);
      memcpy(elements, rounded, sizeof elements);
    });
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
