// Runs of a frame's channels as float32, so that the convolution's loops know no dtype or stride.
#pragma once

#include "cpu/common/row_memory.h"
#include "shared/conv/params.h"

namespace fastctc::cpu::FASTCTC_ISA {

// Less work than this is not worth waking a thread for.
constexpr int64_t kMinParallelElements = 1 << 14;

FASTCTC_INLINE int threads_for(const Rows& x, int threads) {
  return x.batch * x.time * x.width < kMinParallelElements ? 1 : threads;
}

// A sample with a bad length has all its frames, and a factor of NaN.
struct Sample {
  int64_t frames;
  float factor;

  FASTCTC_INLINE Sample(const ConvParams& p, int64_t b) {
    const int64_t length = p.lengths ? p.lengths[b] : p.x.time;
    const bool valid = length >= 0 && length <= p.x.time;
    frames = valid ? length : p.x.time;
    factor = valid ? 1.0f : kNan;
  }
};

// Channels first to first + count - 1. Buffers for them have room for whole vectors.
struct Channels {
  int64_t first, count;

  FASTCTC_INLINE char* address(const Rows& rows, int64_t b, int64_t t) const {
    const int64_t at = b * rows.stride_b + t * rows.stride_t + first * rows.stride_v;
    return static_cast<char*>(rows.data) + at * element_bytes(rows.dtype);
  }

  FASTCTC_INLINE int64_t bytes(const Rows& rows) const { return count * element_bytes(rows.dtype); }

  // Whether they can be used where they are.
  FASTCTC_INLINE bool direct(const Rows& rows) const {
    return rows.dtype == Dtype::float32 && rows.stride_v == 1 && count % kLanes == 0;
  }

  // Their values, which are in `buffer` unless they can be used where they are.
  FASTCTC_INLINE const float* read(const Rows& rows, int64_t b, int64_t t, float* buffer) const {
    if (direct(rows)) return reinterpret_cast<float*>(address(rows, b, t));
    widen(rows, b, t, buffer);
    return buffer;
  }

  // Where to write their values, in whole vectors, before calling `commit`.
  FASTCTC_INLINE float* target(const Rows& rows, int64_t b, int64_t t, float* buffer) const {
    return rows.data && direct(rows) ? reinterpret_cast<float*>(address(rows, b, t)) : buffer;
  }

  FASTCTC_INLINE void commit(const Rows& rows, int64_t b, int64_t t, const float* buffer) const {
    if (rows.data && !direct(rows)) narrow(rows, b, t, buffer);
  }

  // Calls fill(to), which writes their values in whole vectors.
  template <class F>
  FASTCTC_INLINE void write(const Rows& rows, int64_t b, int64_t t, float* buffer, F fill) const {
    fill(target(rows, b, t, buffer));
    commit(rows, b, t, buffer);
  }

  FASTCTC_INLINE void clear(const Rows& rows, int64_t b, int64_t t) const {
    if (rows.data) __builtin_memset(address(rows, b, t), 0, bytes(rows));
  }

  // The processor does not foresee a jump to the next frame, which is usually in another page.
  FASTCTC_INLINE void prefetch(const Rows& rows, int64_t b, int64_t t) const {
    if (rows.stride_v != 1 || t >= rows.time) return;
    const char* start = address(rows, b, t);
    for (int64_t i = 0; i < bytes(rows); i += 64) __builtin_prefetch(start + i);
  }

  // Element `offset` of each channel's `size` in a parameter; zeros if that is absent.
  void read(Parameter from, float* to, int size = 1, int offset = 0) const {
    if (from.data) return widen(as_rows(from, size), offset, 0, to);
    __builtin_memset(to, 0, round_up(count, kLanes) * sizeof(float));
  }

  void write(Parameter to, const float* from, int size = 1, int offset = 0) const {
    if (to.data) narrow(as_rows(to, size), offset, 0, from);
  }

 private:
  static FASTCTC_INLINE int element_bytes(Dtype dtype) { return dtype == Dtype::float32 ? 4 : 2; }

  FASTCTC_INLINE Rows as_rows(Parameter p, int size) const {
    return {p.data, p.dtype, size, 1, first + count, 1, 0, size};
  }

  // The rest of the last vector is zero.
  __attribute__((noinline)) void widen(const Rows& rows, int64_t b, int64_t t, float* to) const {
    with_format(rows.dtype, [&, first = first, count = count](auto format) {
      const Row<decltype(format)> row(rows, b, t);
      int64_t c = 0;
      for (; c + kLanes <= count; c += kLanes) store(to + c, row.read(first + c));
      if (c == count) return;
      const Floats tail = row.pick(count - c, [&](int i) { return first + c + i; });
      store(to + c, lane_index() < int(count - c) ? tail : Floats{});
    });
  }

  __attribute__((noinline)) void narrow(const Rows& rows, int64_t b, int64_t t,
                                        const float* from) const {
    with_format(rows.dtype, [&, first = first, count = count](auto format) {
      const Row<decltype(format)> row(rows, b, t);
      int64_t c = 0;
      for (; row.stride == 1 && c + kLanes <= count; c += kLanes) {
        row.write(first + c, load<Floats>(from + c));
      }
      for (; c < count; c += kLanes) {
        const auto packed = format.narrow(load<Floats>(from + c));
        for (int i = 0; i < kLanes && c + i < count; ++i) {
          row.data[(first + c + i) * row.stride] = packed[i];
        }
      }
    });
  }
};

}  // namespace fastctc::cpu::FASTCTC_ISA
