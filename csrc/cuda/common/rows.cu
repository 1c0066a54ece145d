// The rows primitive: the log-sum-exp of vocabulary-wide rows, and their gradient.
//
//   stats = (m, s) with m = max x and s = log sum exp(x - m)
//   grad  = g * (exp(x - m - s) - posterior), the posterior being zero outside a few columns
//
// Both are bound by memory. Each reads a row once, however wide it is, and the second writes it
// once. Finding out whether a row is normalised takes one more read, just before the other.
#include "cuda/common/rows.cuh"

namespace fastctc::cuda {
namespace {

using namespace rows;

template <class T, int Size>
__global__ void __launch_bounds__(kThreads) stats_kernel(const RowStatsParams p) {
  using Us = Team<Size>;
  const int64_t row = Us::row(), b = row / p.x.time, t = row % p.x.time;
  if (b >= p.x.batch || t >= p.frames[b]) return;
  RunningSum sum;
  scan_row<T, Size>(p.x, b, t, [&](const auto& values, auto) { sum.add(values); });
  sum.merge<Size>();
  if (Us::rank() == 0) {
    p.stats[2 * row] = sum.top;
    p.stats[2 * row + 1] = sum.log_sum();
  }
}

template <class T, int Size>
__device__ __forceinline__ bool is_dense(const RowGradientParams& p, int64_t b, int64_t t) {
  if (p.dense != DenseFrames::normalised) return p.dense == DenseFrames::all;
  float total = 0;
  scan_row<T, Size>(p.x, b, t, [&](const auto& values, auto) {
#pragma unroll
    for (float value : values) total += exp_flushed(value);
  });
  return fabsf(Team<Size>::reduce(total, Sum{}) - 1) <= kNormalisedWithin;
}

template <class T, int Size>
__global__ void __launch_bounds__(kThreads) gradient_kernel(const RowGradientParams p) {
  using Us = Team<Size>;
  const int64_t row = Us::row(), b = row / p.x.time, t = row % p.x.time;
  if (b >= p.x.batch) return;
  const T* x = row_at<T>(p.x, b, t);
  T* grad = row_at<T>(p.grad, b, t);
  const float upstream = p.upstream.data[b * p.upstream.stride], scale = p.scale[b];
  const bool live = t < p.frames[b] && upstream != 0 && scale != 0;
  const float g = live ? upstream * scale : 0.0f;
  const bool computed = live && g == g;  // otherwise the whole row is g
  const bool read = computed && is_dense<T, Size>(p, b, t);
  const float top = read && p.stats ? p.stats[2 * row] : 0.0f;
  const float share = read && p.stats ? expf(-p.stats[2 * row + 1]) : 1.0f;
  const float factor = g * share, constant = computed ? 0.0f : g;
  map_row<T, Size>(p.x, p.grad, b, t, read, [&](float value, int) {
    return read ? exp_flushed(value - top) * factor : constant;
  });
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

}  // namespace

void row_stats(const RowStatsParams& p, Queue queue) {
  launch_rows("row statistics", p.x, p, queue,
              [](auto element, auto size) { return &stats_kernel<decltype(element), size()>; });
}

void row_gradient(const RowGradientParams& p, Queue queue) {
  use_device(queue.device);
  launch_rows("gradient", p.x, p, queue,
              [](auto element, auto size) { return &gradient_kernel<decltype(element), size()>; });
}

void probe(int device) {
  use_device(device);
  load("loading of kernels", stats_kernel<float, kWarp>);
}

}  // namespace fastctc::cuda
