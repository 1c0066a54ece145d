// A chunk of the fused CTC head's logits, on the rows primitive. With p the softmax, g a frame's
// factor and d the gradient by p that the conditioning sends back,
//
//   grad = g * (p - posterior) + p * (d - sum p d)
//
// Bound by memory: a row is read twice and written once, and so is d. The second read follows the
// first at once, so it may come from L2. A chunk's rows are aligned and padded, and have no edges.
#include "cuda/rows.cuh"
#include "frame.h"

namespace fastctc::cuda {
namespace {

using namespace rows;

template <class T, int Size, bool Feedback>
__global__ void __launch_bounds__(kThreads, 2) ctc_chunk_kernel(const CtcChunkParams p) {
  using Us = Team<Size>;
  using Packs = Flight<T, Size>;
  constexpr int kCount = kInFlight * kPack<T>;
  const int64_t i = Us::row();
  if (i >= p.logits.time) return;
  Frame frame(p, i);
  T* x = row_at<T>(p.logits, 0, i);
  T* grad = Feedback ? static_cast<T*>(p.feedback) + i * p.logits.stride_t : x;
  uint4 *x_packs = reinterpret_cast<uint4*>(x), *grad_packs = reinterpret_cast<uint4*>(grad);
  const int width = p.logits.width, packs = ceil_div(width, kPack<T>);
  const int32_t* columns = p.columns + frame.sample * p.max_columns;
  const int64_t first_label = frame.index * p.max_columns;
  const auto for_labels = [&](auto visit) {
    for (int64_t u = Us::rank(); frame.g != 0 && u < p.max_columns && columns[u] >= 0; u += Size)
      visit(u);
  };

  for_labels([&](int64_t u) {
    assign(x[columns[u]], p.label_logits[first_label + u]);
    if (Feedback) p.scratch[i * p.max_columns + u] = widen(grad[columns[u]]);
  });
  Us::sync();

  RunningSum sum;
  float weighed = 0;  // sum exp(x - top) * d
  for (int first = Us::rank(); first < packs; first += kInFlight * Size) {
    float values[kCount], d[kCount];
    Packs(x_packs, first, packs).unpack(values);
    if (Feedback) Packs(grad_packs, first, packs).unpack(d);
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      if (Packs::offset(first, j) >= width) values[j] = -INFINITY, d[j] = 0;
    }
    const float before = sum.top;
    sum.add(values);
    if (Feedback) {
      float part = 0;
#pragma unroll
      for (int j = 0; j < kCount; ++j) part += __expf(values[j] - sum.top) * d[j];
      weighed = weighed * __expf(before - sum.top) + part;
    }
  }
  const float own_top = sum.top;
  sum.merge<Size>();
  const float top = sum.top, share = 1 / (sum.ones + sum.rest);
  const float mean = Feedback ? Us::reduce(weighed * __expf(own_top - top), Sum{}) * share : 0.0f;
  frame.see(share);
  const float g = frame.g;
  if (p.excess && frame.counts && Us::rank() == 0) {
    p.excess[frame.index] = frame.excess(p, top, sum.log_sum());
  }
  if (p.mode == ChunkMode::loss) return;

  const bool gradient = p.mode == ChunkMode::gradient;
  const float factor = gradient ? g * share : share;
  for (int first = Us::rank(); first < packs; first += kInFlight * Size) {
    float values[kCount], d[kCount];
    Packs(x_packs, first, packs).unpack(values);
    if (Feedback) Packs(grad_packs, first, packs).unpack(d);
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      values[j] = gradient && g == 0 ? 0.0f : __expf(values[j] - top) * factor;
      if (Feedback) d[j] = values[j] * (d[j] - mean + g);
    }
    Packs::store(x_packs, first, packs, values);
    if (Feedback) Packs::store(grad_packs, first, packs, d);
  }

  // The label columns are written again, by other threads, so that their difference is rounded only
  // once. A frame whose factor is NaN is complete without that, and has no posterior.
  if (p.mode == ChunkMode::softmax || g != g) return;
  Us::sync();
  for_labels([&](int64_t u) {
    const float softmax = expf(p.label_logits[first_label + u] - top) * share;
    const float fed = Feedback ? softmax * (p.scratch[i * p.max_columns + u] - mean) : 0.0f;
    assign(grad[columns[u]], (softmax - p.posterior[first_label + u]) * g + fed);
  });
}

}  // namespace

void ctc_chunk(const CtcChunkParams& p, Queue queue) {
  use_device(queue.device);
  const bool feedback = p.mode == ChunkMode::feedback;
  launch_rows("CTC head", p.logits, p, queue, [feedback](auto element, auto size) {
    using T = decltype(element);
    return feedback ? &ctc_chunk_kernel<T, size(), true> : &ctc_chunk_kernel<T, size(), false>;
  });
}

}  // namespace fastctc::cuda
