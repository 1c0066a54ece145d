// How the convolution's kernels reach global memory: packs of channels, parameters and lengths.
#pragma once

#include <cstring>
#include <type_traits>

#include "cuda/common/device.cuh"
#include "shared/conv/params.h"

namespace fastctc::cuda {

constexpr int kChannels = 8;  // in a pack
using Values = float[kChannels];

// Calls f with the type that stores a dtype. The two of 16 bits share one build of each kernel.
template <class F>
void with_storage(Dtype dtype, F f) {
  dtype == Dtype::float32 ? f(float{}) : f(uint16_t{});
}

// Hides where a value came from. The compiler then holds it in a register, where it would otherwise
// compute it again at each use.
__device__ __forceinline__ int held(int x) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(x));
#endif
  return x;
}

template <class T>
__device__ __forceinline__ T* held(T* global) {
#ifdef __CUDA_ARCH__
  asm volatile("" : "+l"(global));
  __builtin_assume(__isGlobal(global));
#endif
  return global;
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

  // These two take any strides, and stop at the last channel. They are not inlined and find their
  // own addresses, or that work would take registers and instructions from the usual path.
  static __device__ __attribute__((noinline)) Pack gather(Rows rows, int64_t b, int t, int64_t c) {
    const T* at = row_at<T>(rows, b, t) + c * rows.stride_v;
    T elements[kChannels];
#pragma unroll
    for (int j = 0; j < kChannels; ++j)
      elements[j] = j < rows.width - c ? at[j * rows.stride_v] : T{};
    Pack pack;
    memcpy(pack.words, elements, sizeof pack.words);
    return pack;
  }

  static __device__ __attribute__((noinline)) void scatter(Rows rows, int64_t b, int t, int64_t c,
                                                           Pack pack) {
    T *at = row_at<T>(rows, b, t) + c, elements[kChannels];
    memcpy(elements, pack.words, sizeof elements);
#pragma unroll
    for (int j = 0; j < kChannels; ++j) {
      if (j < rows.width - c) at[j] = elements[j];
    }
  }

  __device__ __forceinline__ void store(T* at) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) reinterpret_cast<uint4*>(at)[i] = words[i];
  }
};

// Calls f with an element of the dtype that T stores.
template <class T, class F>
__device__ __forceinline__ void as_dtype(Dtype dtype, F f) {
  if constexpr (sizeof(T) == sizeof(float)) {
    f(float{});
  } else {
    dtype == Dtype::float16 ? f(__half{}) : f(__nv_bfloat16{});
  }
}

// Calls f(frame, channel) for each element of Count packs. A thread works on all its packs at once,
// so that a choice at run time is made once for all of them.
template <int Count, class F>
__device__ __forceinline__ void for_each_element(F f) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
#pragma unroll
    for (int j = 0; j < kChannels; ++j) f(i, j);
  }
}

template <class T, int Count>
__device__ __forceinline__ void unpack(Dtype dtype, const Pack<T> (&packs)[Count],
                                       Values (&values)[Count]) {
  as_dtype<T>(dtype, [&](auto element) {
    if constexpr (std::is_same_v<decltype(element), __nv_bfloat16>) {
      uint32_t pairs[Count][kChannels / 2];  // `widen` takes two instructions for an upper half
      memcpy(pairs, packs, sizeof pairs);
      for_each_element<Count>([&](int f, int j) {
        const uint32_t pair = pairs[f][j / 2];
        values[f][j] = __uint_as_float(j % 2 ? pair & 0xffff0000u : pair << 16);
      });
    } else {
      decltype(element) elements[Count][kChannels];
      memcpy(elements, packs, sizeof elements);
      for_each_element<Count>([&](int f, int j) { values[f][j] = widen(elements[f][j]); });
    }
  });
}

template <class T, int Count>
__device__ __forceinline__ void round_to(Dtype dtype, const Values (&values)[Count],
                                         Pack<T> (&packs)[Count]) {
  as_dtype<T>(dtype, [&](auto element) {
    decltype(element) rounded[Count][kChannels];
    for_each_element<Count>([&](int f, int j) { assign(rounded[f][j], values[f][j]); });
    memcpy(packs, rounded, sizeof packs);
  });
}

// A thread's frames t, t + Step, and so on, of a sample in which the first `length` count.
template <int Step, int Count>
struct Frames {
  int t, length;

  __device__ int operator[](int f) const { return t + f * Step; }
  __device__ bool counts(int f) const { return unsigned((*this)[f]) < unsigned(length); }
  __device__ bool all_count() const { return t >= 0 && (*this)[Count - 1] < length; }
  __device__ bool outside() const { return t >= length || (*this)[Count - 1] < 0; }

  // The frame if it counts, and otherwise one that exists.
  __device__ unsigned source(int f) const {
    const unsigned frame = (*this)[f], last = max(length - 1, 0);
    return frame < last ? frame : last;
  }
};

// Rows, with what the host can tell of their packs.
struct PackedRows : Rows {
  int64_t whole_channels = 0;  // those in packs that are adjacent and aligned in every frame
  unsigned pitch = 0;          // stride_t in bytes, if there are any

  PackedRows(const Rows& rows) : Rows(rows.data ? rows : Rows{}) {
    const int64_t size = dtype == Dtype::float32 ? 4 : 2;
    const uintptr_t offsets = reinterpret_cast<uintptr_t>(data) | (stride_b | stride_t) * size;
    if (stride_v != 1 || offsets % sizeof(uint4) != 0 || stride_t * size > INT32_MAX) return;
    whole_channels = width / kChannels * kChannels, pitch = stride_t * size;
  }
};

// The pack of channels from c on, through the `time` frames of row b that begin at `first`.
template <class T>
struct Column {
  const PackedRows& rows;
  int64_t b, c;
  int first, time;
  T* origin;
  bool whole;

  __device__ __forceinline__ Column(const PackedRows& rows, int64_t b, int64_t c, int first,
                                    int time)
      : rows(rows),
        b(b),
        c(c),
        first(first),
        time(time),
        origin(held(row_at<T>(rows, b, first) + c)),
        whole(c < rows.whole_channels) {}

  __device__ __forceinline__ Column(const PackedRows& rows, int64_t b, int64_t c)
      : Column(rows, b, c, 0, rows.time) {}

  __device__ T* whole_at(unsigned t) const {
    return reinterpret_cast<T*>(reinterpret_cast<char*>(origin) + uint64_t{t} * rows.pitch);
  }

  // Frames that do not count get another's values, which is cheaper than a condition on each load.
  // Absent rows give zeros.
  template <int Step, int Count>
  __device__ __forceinline__ void load(Frames<Step, Count> frames, Pack<T> (&packs)[Count]) const {
    if (whole) {
#pragma unroll
      for (int f = 0; f < Count; ++f) packs[f] = Pack<T>::whole(whole_at(frames.source(f)));
    } else {
#pragma unroll
      for (int f = 0; f < Count; ++f) {
        packs[f] = rows.data ? Pack<T>::gather(rows, b, first + frames.source(f), c) : Pack<T>{};
      }
    }
  }

  // Zeros in the frames that exist but do not count. Needs a stride_v of 1.
  template <int Step, int Count>
  __device__ __forceinline__ void store(Frames<Step, Count> frames,
                                        const Values (&values)[Count]) const {
    Pack<T> packs[Count];
    round_to(rows.dtype, values, packs);
    if (whole && frames.all_count()) {
#pragma unroll
      for (int f = 0; f < Count; ++f) packs[f].store(whole_at(frames[f]));
      return;
    }
#pragma unroll
    for (int f = 0; f < Count; ++f) {
      if (!exists(frames[f])) continue;
      store(frames[f], frames.counts(f) ? packs[f] : Pack<T>{});
    }
  }

  template <int Step, int Count>
  __device__ __forceinline__ void clear(Frames<Step, Count> frames) const {
#pragma unroll 1
    for (int f = 0; f < Count && frames[f] < time; ++f) {
      if (frames[f] >= 0) store(frames[f], Pack<T>{});
    }
  }

  __device__ __forceinline__ void store(int t, const Pack<T>& pack) const {
    whole ? pack.store(whole_at(t)) : Pack<T>::scatter(rows, b, first + t, c, pack);
  }

 private:
  __device__ bool exists(int t) const { return unsigned(t) < unsigned(time); }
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

  __device__ bool counts(int t) const { return unsigned(t) < unsigned(frames); }
};

// Of a forward kernel's blocks, the first does this.
template <int Threads>
__device__ __forceinline__ void copy_lengths(const ConvParams& p, int64_t* copy) {
  if (!p.lengths || blockIdx.x != 0) return;
#pragma unroll 1
  for (int64_t b = threadIdx.x; b < p.x.batch; b += Threads) copy[b] = p.lengths[b];
}

}  // namespace fastctc::cuda
