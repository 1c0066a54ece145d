// The sums of h and h z over each frame, which x's gradient needs before any of it can be written.
// launchers.cuh has the derivation. This computes dn only to add it up, and backward.cu computes it
// again: in float32 it would be 8 bytes an element to write and read.
//
// For the tile at `start`, line i of the window is frame start + i - right of dy. The taps are
// staged times norm_weight, so the correlation gives h.
#include "cuda/conv/launchers.cuh"
#include "cuda/conv/stage.cuh"

namespace fastctc::cuda {
namespace {

// Every block of the next kernel reads the sums of all strips, so there should be few.
using Wide = Tiling<128, 256, 16>;

struct Sums {
  ConvParams p;
  Plan plan;
  Sources sources;
  float* sums;  // the numbers of a StripSums
};

// Adds each of Count values over Lanes adjacent lanes, and calls write(index, total) once for each.
// Partners swap halves of their values, so each step has half the work of the last.
template <int Lanes, int Count, class F>
__device__ __forceinline__ void add_across(const float* values, int first, F write) {
  if constexpr (Lanes == 1) {
#pragma unroll
    for (int i = 0; i < Count; ++i) write(first + i, values[i]);
  } else if constexpr (Count == 1) {
    float total = *values;
#pragma unroll
    for (int distance = Lanes / 2; distance > 0; distance /= 2) {
      total += __shfl_xor_sync(kAllLanes, total, distance);
    }
    if (threadIdx.x % Lanes == 0) write(first, total);
  } else {
    const bool upper = threadIdx.x & Lanes / 2;
    float kept[Count / 2];
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) {
      const float low = values[i], high = values[Count / 2 + i];
      kept[i] = (upper ? high : low) + __shfl_xor_sync(kAllLanes, upper ? low : high, Lanes / 2);
    }
    add_across<Lanes / 2, Count / 2>(kept, first + upper * (Count / 2), write);
  }
}

// For this thread's share of a tile. What it computes for frames that do not count is not written.
template <class G, class Fetched>
__device__ __forceinline__ void add_up(const Sums& q, const Thread<G>& me, const Sample& sample,
                                       typename Thread<G>::Share frames, const Fetched& x,
                                       float* results) {
  const ConvParams& p = q.p;
  Values v[G::kRows], h[G::kRows];
  activate(p, x.packs, v);
  me.get(results, me.row, h);
  float sums[2 * G::kRows];
#pragma unroll
  for (int f = 0; f < G::kRows; ++f) {
    float plain = h[f][0], weighted = h[f][0] * (v[f][0] - x.means[f]);
#pragma unroll
    for (int j = 1; j < kChannels; ++j)
      plain += h[f][j], weighted += h[f][j] * (v[f][j] - x.means[f]);
    sums[2 * f] = plain, sums[2 * f + 1] = weighted * x.scales[f];
  }
  add_across<G::kPacks, 2 * G::kRows>(sums, 0, [&](unsigned i, float total) {
    if (!frames.counts(i / 2)) return;
    const int64_t row = sample.b * p.x.time + frames[i / 2];
    q.sums[(row * q.plan.strips + me.strip) * 2 + i % 2] = total;
  });
}

template <class T, class G>
__global__ void __launch_bounds__(G::kThreads, 1) frame_sums_kernel(const Sums q) {
  using Share = typename Thread<G>::Share;
  const ConvParams& p = q.p;
  const Thread<G> me(p, q.plan);
  me.template stage_parameters<true>(p);
  float *dy = me.window, *results = me.after(dy);

  me.for_each_segment(p, q.plan, [&](const Segment& segment) {
    if (segment.first >= segment.frames) return;
    const Gradient<T, G> gradient(p, q.sources, me, segment);
    Share next{segment.first + p.left + me.row, segment.frames};
    auto d = gradient.fetch(next);
    stage_halo(gradient, segment, segment.first + p.left - me.halo, dy);
    const Input<T, G> input(p, q.sources, me, segment);

    for (int start = segment.first; start < min(segment.end, segment.frames); start += G::kTile) {
      const Share own{start + me.row, segment.frames};
      gradient.stage(next, d, me.halo + me.row, dy);
      const auto x = input.fetch(own);
      next = segment.after(next, start + G::kTile);
      d = gradient.fetch(next);
      __syncthreads();
      if (segment.counts(start + me.run)) me.template correlate<true>(dy, results);
      __syncthreads();
      add_up(q, me, segment, own, x, results);
      me.carry(dy);
    }
  });
}

// Calls f with the tiling and its shared bytes.
template <class F>
void with_sums_tiling(const ConvParams& p, Queue queue, F f) {
  const auto bytes = [&](auto tiling) { return tiling.one_window_bytes(p.taps); };
  with_tiling<Wide, Usual, Narrow>(queue, bytes, [&](auto tiling) { f(tiling, bytes(tiling)); });
}

}  // namespace

int frame_sums_strips(const ConvParams& p, Queue queue) {
  int strips = 0;
  with_sums_tiling(p, queue, [&](auto tiling, size_t) { strips = Plan(tiling, p.x).strips; });
  return strips;
}

void frame_sums(const ConvBackwardParams& p, StripSums sums, Queue queue) {
  with_sums_tiling(p.conv, queue, [&](auto tiling, size_t bytes) {
    const Plan plan(tiling, p.conv.x);
    with_storage(p.conv.x.dtype, [&](auto element) {
      plan.launch("norm gradient", frame_sums_kernel<decltype(element), decltype(tiling)>, bytes,
                  queue,
                  Sums{p.conv,
                       plan,
                       {p.conv.x, p.conv.gate, p.upstream},
                       reinterpret_cast<float*>(sums.data)});
    });
  });
}

}  // namespace fastctc::cuda
