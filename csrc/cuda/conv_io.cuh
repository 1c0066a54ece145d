// How the convolution's kernels reach global memory: packs of channels, parameters and lengths.
#pragma once

#include <cstring>

#include "conv_params.h"
#include "cuda/device.cuh"

namespace fastctc::cuda {

constexpr int kChannels = 8;  // in a pack
using Values = float[kChannels];

// Calls f with the type that stores a dtype. The two of 16 bits share one build of each kernel.
template <class F>
void with_storage(Dtype dtype, F f) {
  dtype == Dtype::float32 ? f(float{}) : f(uint16_t{});
}

// Adjacent channels of a frame, as they are in memory. Loading is apart from widening, so that
// loads can overlap arithmetic.
template <class T>
struct Pack {
  static constexpr int kWords = kChannels * sizeof(T) / sizeof(uint4);
  uint4 words[kWords];

  static __device__ __forceinline__ Pack whole(const T* at) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) pack.words[i] = reinterpret_cast<const uint4*>(at)[i];
    return pack;
  }

  // Zeros past `count`. Not inlined, or its addresses would take registers from the usual path.
  static __device__ __attribute__((noinline)) Pack gather(const T* at, int64_t stride, int count) {
    T elements[kChannels];
#pragma unroll
    for (int j = 0; j < kChannels; ++j) elements[j] = j < count ? at[j * stride] : T{};
    Pack pack;
    memcpy(pack.words, elements, sizeof pack.words);
    return pack;
  }

  static __device__ __forceinline__ Pack rounded(Dtype dtype, const Values& values) {
    Pack pack;
    const auto round_to = [&](auto element) {
      decltype(element) elements[kChannels];
#pragma unroll
      for (int j = 0; j < kChannels; ++j) assign(elements[j], values[j]);
      memcpy(pack.words, elements, sizeof pack.words);
    };
    if constexpr (sizeof(T) == sizeof(float)) {
      round_to(float{});
    } else {
      dtype == Dtype::float16 ? round_to(__half{}) : round_to(__nv_bfloat16{});
    }
    return pack;
  }

  __device__ __forceinline__ void unpack(Dtype dtype, Values& values) const {
    if constexpr (sizeof(T) == sizeof(float)) {
      memcpy(values, words, sizeof words);
    } else if (dtype == Dtype::float16) {
      __half elements[kChannels];
      memcpy(elements, words, sizeof words);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) values[j] = widen(elements[j]);
    } else {  // `widen` takes two instructions for the upper half of a word
      uint32_t pairs[kChannels / 2];
      memcpy(pairs, words, sizeof words);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) {
        values[j] = __uint_as_float(j % 2 ? pairs[j / 2] & 0xffff0000u : pairs[j / 2] << 16);
      }
    }
  }
};

// Whether 0 <= t < frames.
__device__ __forceinline__ bool within(int t, int frames) { return unsigned(t) < unsigned(frames); }

// The pack of channels from c on, through the frames of sample b. It moves 16 bytes at a time if
// its channels are adjacent and aligned in every frame.
template <class T>
struct Column {
  const Rows& rows;
  T* origin;
  int count;  // of its channels that exist
  bool whole;

  __device__ __forceinline__ Column(const Rows& rows, int64_t b, int64_t c)
      : rows(rows), count(clamp<int64_t>(rows.width - c, 0, kChannels)) {
    const uintptr_t address = reinterpret_cast<uintptr_t>(rows.data) +
                              (b * rows.stride_b + c * rows.stride_v) * sizeof(T);
    origin = rows.data ? row_at<T>(rows, b, 0) + c * rows.stride_v : nullptr;
    whole = rows.stride_v == 1 && count == kChannels &&
            (address | rows.stride_t * sizeof(T)) % sizeof(uint4) == 0;
  }

  // Frames first, first + Step, and so on. Those that are not within `frames` are left alone.
  template <int Step, int Count>
  __device__ __forceinline__ void load(Pack<T> (&packs)[Count], int first, int frames) const {
    const T* at = origin + first * rows.stride_t;
    if (whole) {
#pragma unroll
      for (int f = 0; f < Count; ++f, at += Step * rows.stride_t) {
        if (within(first + f * Step, frames)) packs[f] = Pack<T>::whole(at);
      }
    } else {
#pragma unroll
      for (int f = 0; f < Count; ++f, at += Step * rows.stride_t) {
        if (within(first + f * Step, frames)) packs[f] = Pack<T>::gather(at, rows.stride_v, count);
      }
    }
  }

  // Needs a stride_v of 1.
  __device__ __forceinline__ void store(int t, const Pack<T>& pack) const {
    T* at = origin + t * rows.stride_t;
    if (whole) {
#pragma unroll
      for (int i = 0; i < pack.kWords; ++i) reinterpret_cast<uint4*>(at)[i] = pack.words[i];
    } else {
      scatter(at, pack, count);
    }
  }

  __device__ __forceinline__ void store(int t, const Values& values) const {
    store(t, Pack<T>::rounded(rows.dtype, values));
  }

  // Does nothing if there is no such frame.
  __device__ __forceinline__ void clear(int t) const {
    if (within(t, rows.time)) store(t, Pack<T>{});
  }

  static __device__ __attribute__((noinline)) void scatter(T* at, Pack<T> pack, int count) {
    T elements[kChannels];
    memcpy(elements, pack.words, sizeof elements);
#pragma unroll
    for (int j = 0; j < kChannels; ++j) {
      if (j < count) at[j] = elements[j];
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
  int64_t b;
  int frames;
  float factor;

  __device__ Sample(const ConvParams& p, int64_t b) : b(b) {
    const int64_t length = p.lengths ? p.lengths[b] : p.x.time;
    const bool valid = length >= 0 && length <= p.x.time;
    frames = valid ? length : p.x.time;
    factor = valid ? 1.0f : NAN;
  }

  __device__ bool counts(int t) const { return within(t, frames); }
};

}  // namespace fastctc::cuda
