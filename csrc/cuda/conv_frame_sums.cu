// The sums of h and h z over each frame, which x's gradient needs before any of it can be written.
// conv.cuh has the derivation. This computes dn only to add it up, and conv_backward.cu computes it
// again: in float32 it would be 8 bytes an element to write and read.
//
// For the tile at `start`, line i of the window is frame start + i - right of dy, until frame
// start + i of dn takes its place.
#include "cuda/conv.cuh"
#include "cuda/conv_stage.cuh"

namespace fastctc::cuda {
namespace {

// Every block of the next kernel reads the sums of all strips, so there should be few.
using Wide = Tiling<128, 256, 16>;

struct Sums {
  ConvBackwardParams p;
  Plan plan;
  FrameSums* sums;
};

// For this thread's frames of the tile, of which t is the first.
template <class G, class Fetched>
__device__ __forceinline__ void add_up(const Sums& q, const Thread<G>& me, const Sample& sample,
                                       const Fetched& x, int t) {
  const ConvParams& p = q.p.conv;
  FrameSums* to = q.sums + (sample.b * p.x.time + t) * q.plan.strips + me.strip;
  Values weight;
  me.get(me.norm_weight, 0, weight);
#pragma unroll
  for (int f = 0; f < G::kRows; ++f, t += G::kStep, to += G::kStep * q.plan.strips) {
    FrameSums sums{0, 0};
    if (sample.counts(t)) {
      Values v, dn;
      x.packs[f].unpack(p.x.dtype, v);
      activate(p.activation, v);
      me.get(me.window, me.row + f * G::kStep, dn);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) {
        const float h = dn[j] * weight[j];
        sums.h += h, sums.hz += h * (v[j] - x.means[f]);
      }
      sums.hz *= x.scales[f];
    }
#pragma unroll
    for (int distance = 1; distance < G::kPacks; distance *= 2) {
      sums.h += __shfl_xor_sync(kAllLanes, sums.h, distance);
      sums.hz += __shfl_xor_sync(kAllLanes, sums.hz, distance);
    }
    if (sample.counts(t) && me.pack == 0) *to = sums;
  }
}

template <class T, class G>
__global__ void __launch_bounds__(G::kThreads) frame_sums_kernel(const Sums q) {
  const ConvParams& p = q.p.conv;
  const Thread<G> me(p, q.plan);
  me.stage_parameters(p);
  const int ahead = p.left + me.lead;

  me.for_each_segment(p, q.plan, [&](const Segment& segment) {
    const int end = min(segment.end, segment.frames);
    if (segment.first >= end) return;
    const Gradient<T, G> gradient(q.p, me, segment);
    typename Gradient<T, G>::template Fetched<G::kRows> d;
    gradient.fetch(d, segment.first + ahead);
    stage_halo(gradient, segment.first + p.left - me.halo, me.window, Factors{});
    const Input<T, G> input(p, me, segment);

    for (int start = segment.first; start < end; start += G::kTile) {
      gradient.stage(d, start + ahead, me.window, Factors{}, me.halo + me.lead);
      typename Input<T, G>::template Fetched<G::kRows> x;
      input.fetch(x, start + me.row);
      __syncthreads();
      Pair dn[G::kRun] = {};
      if (segment.counts(start + me.run)) me.template correlate<-1>(dn, me.window);
      __syncthreads();
      me.put_run(me.window, dn);
      gradient.fetch(d, start + G::kTile + ahead, start + G::kTile < end);
      __syncthreads();
      add_up(q, me, segment, x, start + me.row);
      me.carry(me.window);
    }
  });
}

// Calls f with the tiling and its shared bytes.
template <class F>
void with_sums_tiling(const ConvParams& p, Queue queue, F f) {
  const auto bytes = [&](auto tiling) {
    return tiling.parameter_bytes(p.taps) + tiling.window_bytes(p.taps);
  };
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
                  queue, Sums{p, plan, sums.data});
    });
  });
}

}  // namespace fastctc::cuda
