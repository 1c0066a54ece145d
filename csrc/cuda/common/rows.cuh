// What the kernels over vocabulary-wide rows are made of: a scan, a map and a running log-sum-exp.
//
// A narrow row belongs to a warp and a wide one to a block. Whatever a row's address, all but its
// ends moves in aligned packs of 16 bytes, kInFlight to a thread at a time.
#pragma once

#include <cfloat>
#include <cstring>
#include <type_traits>

#include "cuda/common/device.cuh"
#include "cuda/common/launch.cuh"

namespace fastctc::cuda::rows {

constexpr float kLog2e = 1.44269504f;
constexpr int kThreads = 256;
constexpr int kInFlight = 4;
constexpr int kPackBytes = sizeof(uint4);
constexpr int64_t kWidestForWarp = 4 * kWarp * kInFlight * kPackBytes;  // in bytes

template <class T>
constexpr int kPack = kPackBytes / sizeof(T);

// 2^x and 1 / x in one instruction each, which takes denormal numbers for zero. `__expf` and a
// division spend three more on those.
__device__ __forceinline__ float exp2_flushed(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return x < -126 ? 0.0f : exp2f(x);
#endif
}
__device__ __forceinline__ float reciprocal_flushed(float x) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return 1 / x;
#endif
}
__device__ __forceinline__ float exp_flushed(float x) { return exp2_flushed(x * kLog2e); }

// The `Size` threads that share a row.
template <int Size>
struct Team {
  static_assert(Size == kWarp || Size == kThreads);
  static __device__ int rank() { return threadIdx.x % Size; }
  static __device__ int64_t row() {
    return int64_t{blockIdx.x} * (kThreads / Size) + threadIdx.x / Size;
  }
  static __device__ void sync() { Size == kWarp ? __syncwarp() : __syncthreads(); }
  template <class T, class F>
  static __device__ T reduce(T value, F combine) {
    return Size == kWarp ? warp_reduce(value, combine) : block_reduce(value, combine);
  }
};

template <class T>
__device__ __forceinline__ int misalignment(const T* at) {
  return reinterpret_cast<uintptr_t>(at) % kPackBytes;
}

// A row as `head` elements, `packs` packs that are aligned at `anchor`, and a tail. The packs keep
// `margin` elements away from both ends.
template <class T>
struct Cut {
  int head, packs, loose;

  __device__ Cut(const T* anchor, int width, bool contiguous, int margin) {
    head = (kPackBytes - misalignment(anchor)) % kPackBytes / int(sizeof(T)) + margin;
    packs = contiguous && width > head + margin ? (width - head - margin) / kPack<T> : 0;
    loose = width - packs * kPack<T>;
  }
  // The i-th of the `loose` elements outside the packs.
  __device__ int64_t loose_element(int i) const { return i < head ? i : i + packs * kPack<T>; }
  // The element that is `offset` into the packs, or -1 past their end.
  __device__ int packed_element(int offset) const {
    return offset < packs * kPack<T> ? head + offset : -1;
  }
};

// The 16 bytes that start `shift` bytes into a and go on in b.
__device__ __forceinline__ uint4 splice(uint4 a, uint4 b, int shift) {
  uint32_t w[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) w[i] = shift & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) w[i] = shift & 4 ? w[i + 1] : w[i];
#pragma unroll
  for (int i = 0; i < 4; ++i) w[i] = __funnelshift_r(w[i], w[i + 1], shift % 4 * 8);
  return {w[0], w[1], w[2], w[3]};
}

template <class T>
__device__ __forceinline__ uint4 pack(const float* values) {
  T elements[kPack<T>];
#pragma unroll
  for (int j = 0; j < kPack<T>; ++j) assign(elements[j], values[j]);
  uint4 packed;
  memcpy(&packed, elements, kPackBytes);
  return packed;
}

// A thread's packs in flight: `first`, `first + Size` and so on. Those from `count` on are -inf.
template <class T, int Size>
struct Flight {
  uint4 packs[kInFlight];

  __device__ Flight(const uint4* from, int first, int count) {
    float lowest[kPack<T>];
#pragma unroll
    for (float& value : lowest) value = -INFINITY;
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      packs[k] = first + k * Size < count ? from[first + k * Size] : pack<T>(lowest);
    }
  }
  // Where value j is, in elements from the start of the packs.
  static __device__ int offset(int first, int j) {
    return (first + j / kPack<T> * Size) * kPack<T> + j % kPack<T>;
  }
  __device__ void unpack(float (&values)[kInFlight * kPack<T>]) const {
    T elements[kInFlight * kPack<T>];
    memcpy(elements, packs, sizeof packs);
#pragma unroll
    for (int j = 0; j < kInFlight * kPack<T>; ++j) values[j] = widen(elements[j]);
  }
  static __device__ void store(uint4* to, int first, int count, const float* values) {
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * Size < count) to[first + k * Size] = pack<T>(values + k * kPack<T>);
    }
  }
};

// sum exp(x - top) = ones + rest. The maximum's term is counted apart: in float32 that 1 would
// swallow the small terms, which are all that the loss of a confident model is made of.
struct RunningSum {
  float top = -FLT_MAX;  // finite, so that x - top is never -inf + inf; `rest` catches NaN
  float ones = 0, rest = 0;

  __device__ void raise(float higher) {
    if (higher <= top) return;
    rest = (rest + ones) * exp_flushed(top - higher);
    ones = 0;
    top = higher;
  }
  template <int Count>
  __device__ void add(const float (&values)[Count]) {
    add(values, [](int, float, float) {});
  }
  // Calls visit(j, gap, exp(gap)) with each value's gap from the new top.
  template <int Count, class F>
  __device__ void add(const float (&values)[Count], F visit) {
    float highest = top, small = 0;
#pragma unroll
    for (float value : values) highest = fmaxf(highest, value);
    raise(highest);
#pragma unroll
    for (int j = 0; j < Count; ++j) {
      const float gap = values[j] - top;
      const float term = exp_flushed(gap);
      visit(j, gap, term);
      if (gap == 0) {
        ones += 1;
      } else {
        small += term;
      }
    }
    rest += small;
  }
  // Makes this the sum of the whole team.
  template <int Size>
  __device__ void merge() {
    raise(Team<Size>::reduce(top, Max{}));
    ones = Team<Size>::reduce(ones, Sum{});
    rest = Team<Size>::reduce(rest, Sum{});
  }
  __device__ float log_sum() const { return log1pf(ones - 1 + rest); }
};

// Calls visit(values, column) on this thread's share of a row, an array at a time. column(j) is the
// class of values[j], or -1 for a value of -inf that only fills the array.
template <class T, int Size, class F>
__device__ __forceinline__ void scan_row(const Rows& rows, int64_t b, int64_t t, F visit) {
  const T* x = row_at<T>(rows, b, t);
  const Cut<T> cut(x, rows.width, rows.stride_v == 1, 0);
  const uint4* body = reinterpret_cast<const uint4*>(x + cut.head);
  for (int first = Team<Size>::rank(); first < cut.packs; first += kInFlight * Size) {
    float values[kInFlight * kPack<T>];
    Flight<T, Size>(body, first, cut.packs).unpack(values);
    visit(values, [&](int j) { return cut.packed_element(Flight<T, Size>::offset(first, j)); });
  }
  for (int i = Team<Size>::rank(); i < cut.loose; i += Size) {
    const int64_t v = cut.loose_element(i);
    float value[] = {widen(x[v * rows.stride_v])};
    visit(value, [v](int) { return int(v); });
  }
}

// out = f(x, column) over a row, with columns as above. `out` may be x, and x is not read unless
// `read`: f then gets any value.
template <class T, int Size, class F>
__device__ __forceinline__ void map_row(const Rows& x_rows, const Rows& out_rows, int64_t b,
                                        int64_t t, bool read, F f) {
  const T* x = row_at<T>(x_rows, b, t);
  T* out = row_at<T>(out_rows, b, t);
  // The packs are aligned in out. If x is out of step, each of its packs is cut from two aligned
  // ones, and a margin keeps those inside the row.
  const int shift = (misalignment(x) - misalignment(out) + kPackBytes) % kPackBytes;
  const bool contiguous = out_rows.stride_v == 1 && (x_rows.stride_v == 1 || !read);
  const Cut<T> cut(out, x_rows.width, contiguous, shift ? kPack<T> : 0);
  const uint4* from = reinterpret_cast<const uint4*>(x + cut.head - shift / int(sizeof(T)));
  uint4* to = reinterpret_cast<uint4*>(out + cut.head);
  for (int first = Team<Size>::rank(); first < cut.packs; first += kInFlight * Size) {
    Flight<T, Size> flight(from, first, read ? cut.packs : 0);
    if (read && shift) {
      const Flight<T, Size> after(from + 1, first, cut.packs);
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
        flight.packs[k] = splice(flight.packs[k], after.packs[k], shift);
      }
    }
    float values[kInFlight * kPack<T>];
    flight.unpack(values);
#pragma unroll
    for (int j = 0; j < kInFlight * kPack<T>; ++j) {
      values[j] = f(values[j], cut.packed_element(flight.offset(first, j)));
    }
    flight.store(to, first, cut.packs, values);
  }
  for (int i = Team<Size>::rank(); i < cut.loose; i += Size) {
    const int64_t v = cut.loose_element(i);
    assign(out[v * out_rows.stride_v], f(read ? widen(x[v * x_rows.stride_v]) : 0.0f, int(v)));
  }
}

// Calls f(element, size, shape) with x's element type, the size of team that suits its rows, and
// the launch that gives each row a team.
template <class F>
void with_teams(const Rows& x, F f) {
  const int64_t rows = x.batch * x.time;
  with_element(x.dtype, [&](auto element) {
    if (x.width * int64_t{sizeof element} <= kWidestForWarp) {
      const Shape shape{ceil_div(rows, kThreads / kWarp), kThreads};
      f(element, std::integral_constant<int, kWarp>{}, shape);
    } else {
      f(element, std::integral_constant<int, kThreads>{}, Shape{rows, kThreads, kReduceBytes});
    }
  });
}

// Launches kernel(element, size) on x's rows.
template <class Params, class F>
void launch_rows(const char* name, const Rows& x, const Params& p, Queue queue, F kernel) {
  with_teams(x, [&](auto element, auto size, Shape shape) {
    launch(name, kernel(element, size), shape, queue, p);
  });
}

}  // namespace fastctc::cuda::rows
