// The rows primitive: the log-sum-exp of vocabulary-wide rows, and their gradient.
//
//   stats = (m, s) with m = max x and s = log sum exp(x - m)
//   grad  = g * (exp(x - m - s) - posterior), the posterior being zero outside a few columns
//
// Both are bound by memory. Each reads a row once, however wide it is, and the second writes it
// once. A narrow row belongs to a warp and a wide one to a block. Whatever a row's address, all but
// its ends moves in aligned packs of 16 bytes, kInFlight to a thread at a time.
#include <cfloat>
#include <cstring>

#include "cuda/device.cuh"
#include "cuda/launch.cuh"

namespace fastctc::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;
constexpr int kPackBytes = sizeof(uint4);
constexpr int64_t kWidestForWarp = 4 * kWarp * kInFlight * kPackBytes;  // in bytes

template <class T>
constexpr int kPack = kPackBytes / sizeof(T);

// The `Size` threads that share a row.
template <int Size>
struct Team {
  static_assert(Size == kWarp || Size == kThreads);
  static __device__ int rank() { return threadIdx.x % Size; }
  static __device__ int64_t row() {
    return int64_t{blockIdx.x} * (kThreads / Size) + threadIdx.x / Size;
  }
  static __device__ void sync() { Size == kWarp ? __syncwarp() : __syncthreads(); }
  template <class F>
  static __device__ float reduce(float value, F combine) {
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
  __device__ void unpack(float (&values)[kInFlight * kPack<T>]) const {
    T elements[kInFlight * kPack<T>];
    memcpy(elements, packs, sizeof packs);
#pragma unroll
    for (int j = 0; j < kInFlight * kPack<T>; ++j) values[j] = widen(elements[j]);
  }
};

// sum exp(x - top) = ones + rest. The maximum's term is counted apart: in float32 that 1 would
// swallow the small terms, which are all that the loss of a confident model is made of.
struct RunningSum {
  float top = -FLT_MAX;  // finite, so that x - top is never -inf + inf; `rest` catches NaN
  float ones = 0, rest = 0;

  __device__ void raise(float higher) {
    if (higher <= top) return;
    rest = (rest + ones) * __expf(top - higher);
    ones = 0;
    top = higher;
  }
  template <int Count>
  __device__ void add(const float (&values)[Count]) {
    float highest = top, small = 0;
#pragma unroll
    for (float value : values) highest = fmaxf(highest, value);
    raise(highest);
#pragma unroll
    for (float value : values) {
      const float gap = value - top;
      ones += gap == 0 ? 1.0f : 0.0f;
      small += gap == 0 ? 0.0f : __expf(gap);
    }
    rest += small;
  }
};

template <class T, int Size>
__global__ void __launch_bounds__(kThreads) stats_kernel(const RowStatsParams p) {
  using Us = Team<Size>;
  const int64_t row = Us::row(), b = row / p.x.time, t = row % p.x.time;
  if (b >= p.x.batch || t >= p.frames[b]) return;
  const T* x = row_at<T>(p.x, b, t);
  const Cut<T> cut(x, p.x.width, p.x.stride_v == 1, 0);
  const uint4* body = reinterpret_cast<const uint4*>(x + cut.head);

  RunningSum sum;
  for (int first = Us::rank(); first < cut.packs; first += kInFlight * Size) {
    float values[kInFlight * kPack<T>];
    Flight<T, Size>(body, first, cut.packs).unpack(values);
    sum.add(values);
  }
  for (int i = Us::rank(); i < cut.loose; i += Size) {
    const float value[] = {widen(x[cut.loose_element(i) * p.x.stride_v])};
    sum.add(value);
  }
  sum.raise(Us::reduce(sum.top, Max{}));
  const float ones = Us::reduce(sum.ones, Sum{}), rest = Us::reduce(sum.rest, Sum{});
  if (Us::rank() == 0) {
    p.stats[2 * row] = sum.top;
    p.stats[2 * row + 1] = log1pf(ones - 1 + rest);
  }
}

template <class T, int Size>
__global__ void __launch_bounds__(kThreads) gradient_kernel(const RowGradientParams p) {
  using Us = Team<Size>;
  const int64_t row = Us::row(), b = row / p.x.time, t = row % p.x.time;
  if (b >= p.x.batch) return;
  const T* x = row_at<T>(p.x, b, t);
  T* grad = row_at<T>(p.grad, b, t);
  const float upstream = p.upstream[b * p.upstream_stride], scale = p.scale[b];
  const bool live = t < p.frames[b] && upstream != 0 && scale != 0;
  const float g = live ? upstream * scale : 0.0f;
  const bool computed = live && g == g;  // otherwise the whole row is g
  const bool read = computed && p.dense;
  const float top = read && p.stats ? p.stats[2 * row] : 0.0f;
  const float share = read && p.stats ? expf(-p.stats[2 * row + 1]) : 1.0f;
  const float factor = g * share, constant = computed ? 0.0f : g;
  const auto dense = [&](float value) { return read ? __expf(value - top) * factor : constant; };

  // The packs are aligned in grad. If x is out of step, each of its packs is cut from two aligned
  // ones, and a margin keeps those inside the row.
  const int shift = (misalignment(x) - misalignment(grad) + kPackBytes) % kPackBytes;
  const Cut<T> cut(grad, p.x.width, p.x.stride_v == 1 || !read, shift ? kPack<T> : 0);
  const uint4* from = reinterpret_cast<const uint4*>(x + cut.head - shift / int(sizeof(T)));
  uint4* to = reinterpret_cast<uint4*>(grad + cut.head);
  for (int first = Us::rank(); first < cut.packs; first += kInFlight * Size) {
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
    for (float& value : values) value = dense(value);
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * Size < cut.packs) to[first + k * Size] = pack<T>(values + k * kPack<T>);
    }
  }
  for (int i = Us::rank(); i < cut.loose; i += Size) {
    const int64_t v = cut.loose_element(i);
    assign(grad[v], dense(read ? widen(x[v * p.x.stride_v]) : 0.0f));
  }
  if (!computed) return;

  // The label columns are written again, by other threads, so that their difference is rounded only
  // once.
  Us::sync();
  for (int64_t u = Us::rank(); u < p.max_columns; u += Size) {
    const int64_t v = p.columns[b * p.max_columns + u];
    if (v < 0) break;
    const float softmax = read ? expf(widen(x[v * p.x.stride_v]) - top) * share : 0.0f;
    assign(grad[v], (softmax - p.posterior[row * p.max_columns + u]) * g);
  }
}

template <class T, class Params>
void launch_rows(const char* name, void (*by_warp)(Params), void (*by_block)(Params),
                 const Params& p, Queue queue) {
  const int64_t rows = p.x.batch * p.x.time;
  if (p.x.width * int64_t{sizeof(T)} <= kWidestForWarp) {
    launch(name, by_warp, {ceil_div(rows, kThreads / kWarp), kThreads}, queue, p);
  } else {
    launch(name, by_block, {rows, kThreads, kReduceBytes}, queue, p);
  }
}

}  // namespace

void row_stats(const RowStatsParams& p, Queue queue) {
  with_element(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    launch_rows<T>("row statistics", stats_kernel<T, kWarp>, stats_kernel<T, kThreads>, p, queue);
  });
}

void row_gradient(const RowGradientParams& p, Queue queue) {
  use_device(queue.device);
  with_element(p.x.dtype, [&](auto element) {
    using T = decltype(element);
    launch_rows<T>("gradient", gradient_kernel<T, kWarp>, gradient_kernel<T, kThreads>, p, queue);
  });
}

void probe(int device) {
  use_device(device);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, stats_kernel<float, kWarp>), "loading of kernels");
}

}  // namespace fastctc::cuda
