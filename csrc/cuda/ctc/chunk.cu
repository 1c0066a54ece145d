// A chunk of the fused CTC head's logits, on the rows primitive. With p the softmax, g a frame's
// factor and d the gradient by p that the conditioning sends back,
//
//   grad = g * (p - posterior) + p * (d - sum p d)
//
// The label columns are set to -inf first, and are then taken from the lattice's own logits. So the
// row's sum is that of the other classes alone, and nothing in the loss cancels.
//
// Bound by memory. A row stays in shared memory between its one read and its one write, as far as
// two blocks on an SM have room: 113 KiB on an H100. The rest is read twice, and so is d. A chunk's
// rows are aligned and padded, and have no edges.
#include <algorithm>

#include "cuda/common/rows.cuh"
#include "shared/ctc/chunk_frame.h"

namespace fastctc::cuda {
namespace {

using namespace rows;

struct HeldChunk : CtcChunkParams {
  int held;  // the packs of each row that stay in shared memory
};

// Adds the bias to a thread's packs in flight. Unlike a row, it ends at its last class.
template <class T, int Size>
__device__ __forceinline__ void add_bias(const T* bias, int first, int width, float* values) {
  using Packs = Flight<T, Size>;
  constexpr int kCount = kInFlight * kPack<T>;
  if (!bias) return;
  float terms[kCount];
  if (misalignment(bias) == 0 && Packs::offset(first, kCount - 1) < width) {
    Packs(reinterpret_cast<const uint4*>(bias), first, INT32_MAX).unpack(terms);
  } else {
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      terms[j] = Packs::offset(first, j) < width ? widen(bias[Packs::offset(first, j)]) : 0.0f;
    }
  }
#pragma unroll
  for (int j = 0; j < kCount; ++j) values[j] += terms[j];
}

template <class T, int Size, bool Feedback>
__global__ void __launch_bounds__(kThreads, Feedback ? 1 : 2) ctc_chunk_kernel(const HeldChunk p) {
  using Us = Team<Size>;
  using Packs = Flight<T, Size>;
  constexpr int kCount = kInFlight * kPack<T>;
  const int64_t i = Us::row();
  if (i >= p.logits.time) return;
  Frame frame(p, i);
  T* x = row_at<T>(p.logits, 0, i);
  T* grad = Feedback ? static_cast<T*>(p.feedback) + i * p.logits.stride_t : x;
  const T* bias = static_cast<const T*>(p.bias);
  uint4 *x_packs = reinterpret_cast<uint4*>(x), *grad_packs = reinterpret_cast<uint4*>(grad);
  // A thread reads back only what it put here itself.
  uint4* held = shared<uint4>() + kReduceBytes / kPackBytes + threadIdx.x / Size * p.held;
  const int width = p.logits.width, packs = ceil_div(width, kPack<T>);

  const bool apart = frame.counts && fabsf(frame.scale) > 0;
  const float label_top = apart ? p.label_stats[2 * frame.index] : -FLT_MAX;
  const float label_sum = apart ? p.label_stats[2 * frame.index + 1] : -INFINITY;
  const int32_t* columns = p.columns + frame.sample * p.max_columns;
  const int64_t first_label = frame.index * p.max_columns;
  const auto for_labels = [&](auto visit) {
    for (int64_t u = Us::rank(); apart && u < p.max_columns && columns[u] >= 0; u += Size) visit(u);
  };

  // This thread's sums of exp(x - top) over the other classes, and of that times d over all.
  float top = label_top, others = 0, weighed = 0;
  for_labels([&](int64_t u) {
    assign(x[columns[u]], -INFINITY);
    if (!Feedback) return;
    const float d = p.scratch[i * p.max_columns + u] = widen(grad[columns[u]]);
    weighed += exp_flushed(p.label_logits[first_label + u] - top) * d;
  });
  Us::sync();

  for (int first = Us::rank(); first < packs; first += kInFlight * Size) {
    float values[kCount], d[kCount];
    const Packs flight(x_packs, first, packs);
    if (Feedback) Packs(grad_packs, first, packs).unpack(d);
    flight.unpack(values);
    add_bias<T, Size>(bias, first, width, values);
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (first + k * Size < p.held) held[first + k * Size] = flight.packs[k];
    }
    if (Packs::offset(first, kCount - 1) >= width) {
#pragma unroll
      for (int j = 0; j < kCount; ++j) {
        if (Packs::offset(first, j) >= width) values[j] = -INFINITY, d[j] = 0;
      }
    }
    float higher = top, sum = 0, part = 0;
#pragma unroll
    for (float value : values) higher = fmaxf(higher, value);
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      const float term = exp_flushed(values[j] - higher);
      sum += term;
      if (Feedback) part += term * d[j];
    }
    const float shrink = exp_flushed(top - higher);
    top = higher, others = others * shrink + sum, weighed = weighed * shrink + part;
  }
  const float own_top = top;
  top = Us::reduce(top, Max{});
  const float shrink = exp_flushed(own_top - top), labels = expf((label_top - top) + label_sum);
  others = Us::reduce(others * shrink, Sum{});
  const float share = 1 / (others + labels);
  const float mean = Feedback ? Us::reduce(weighed * shrink, Sum{}) * share : 0.0f;
  frame.see(share);
  const float g = frame.g;
  if (p.excess && Us::rank() == 0) {
    const float more = (top - label_top) + (logf(others + labels) - label_sum);
    p.excess[frame.index] = frame.excess(share, top == label_top ? log1pf(others / labels) : more);
  }
  if (p.mode == ChunkMode::loss) return;

  const bool gradient = p.mode == ChunkMode::gradient;
  const float factor = gradient ? g * share : share;
  for (int first = Us::rank(); first < packs; first += kInFlight * Size) {
    float values[kCount], d[kCount];
    const bool on_chip = min(first + (kInFlight - 1) * Size, packs - 1) < p.held;
    (on_chip ? Packs(held, first, packs) : Packs(x_packs, first, packs)).unpack(values);
    if (Feedback) Packs(grad_packs, first, packs).unpack(d);
    add_bias<T, Size>(bias, first, width, values);
#pragma unroll
    for (int j = 0; j < kCount; ++j) {
      values[j] = gradient && g == 0 ? 0.0f : exp_flushed(values[j] - top) * factor;
      if (Feedback) d[j] = values[j] * (d[j] + (g - mean));
    }
    Packs::store(x_packs, first, packs, values);
    if (Feedback) Packs::store(grad_packs, first, packs, d);
  }

  Us::sync();  // other threads write the label columns again
  for_labels([&](int64_t u) {
    const float softmax = expf(p.label_logits[first_label + u] - top) * share;
    if (!gradient) assign(x[columns[u]], softmax);
    if (p.mode == ChunkMode::softmax) return;
    const float fed = Feedback ? softmax * (p.scratch[i * p.max_columns + u] - mean) : 0.0f;
    assign(grad[columns[u]], (softmax - p.posterior[first_label + u]) * g + fed);
  });
}

}  // namespace

void ctc_chunk(const CtcChunkParams& p, Queue queue) {
  use_device(queue.device);
  const int room = shared_room(queue.device, 2);
  with_teams(p.logits, [&](auto element, auto size, Shape shape) {
    using T = decltype(element);
    const bool feedback = p.mode == ChunkMode::feedback;
    auto* kernel =
        feedback ? &ctc_chunk_kernel<T, size(), true> : &ctc_chunk_kernel<T, size(), false>;
    const int64_t pack_bytes = kThreads / size() * kPackBytes;  // for one pack of each row
    const int64_t packs = p.mode == ChunkMode::loss ? 0 : ceil_div(p.logits.width, kPack<T>);
    const int held = std::min<int64_t>(packs, (room - kReduceBytes) / pack_bytes);
    shape.shared_bytes = kReduceBytes + held * pack_bytes;
    allow_shared("CTC head", kernel, room);
    launch("CTC head", kernel, shape, queue, HeldChunk{p, held});
  });
}

}  // namespace fastctc::cuda
