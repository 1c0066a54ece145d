// What the backward kernels with windows share: the windows of dy and of n, and the sums over them
// that are the parameters' gradients. For the tile at `start`:
//
//   line i of dy is frame start + i - right
//   line i of n is frame start + i - (K - 1); after the halo, it first holds that frame of dn
#pragma once

#include "cuda/conv/launchers.cuh"
#include "cuda/conv/window.cuh"

namespace fastctc::cuda {

// For dw, runs of taps go round the slots. In a strip of a warp's width, two slots share each run
// and split the frames. Each part has its own sums, with the last tap's first.
constexpr int kTapRun = 8;
template <class G>
constexpr int kParts = G::kStrip == kWarp ? 2 : 1;

__host__ __device__ constexpr int whole_runs(unsigned taps) {
  return (taps + kTapRun - 1) / kTapRun * kTapRun;
}

// A block's shared memory, and a thread's sums over all its tiles.
template <class G>
struct ParameterSums {
  const ConvParams& p;
  const Thread<G>& me;
  float *dy, *n, *tap_sums, *end;  // in this order: dw reads a few lines past dy
  Values norm_weight_sums = {}, norm_bias_sums = {};
  Pair bias_sums = {};

  static constexpr size_t bytes(int taps) {
    return G::parameter_bytes(taps) + 2 * G::window_bytes(taps) +
           G::line_bytes(kParts<G> * whole_runs(taps));
  }

  __device__ __forceinline__ ParameterSums(const ConvParams& p, const Thread<G>& me)
      : p(p), me(me), dy(me.window), n(me.after(dy)), tap_sums(me.after(n)) {
    const int lines = kParts<G> * whole_runs(p.taps);
    end = me.line(tap_sums, lines);
#pragma unroll 1
    for (int k = me.row; k < lines; k += G::kStep) me.put(tap_sums, k, Values{});
  }

  __device__ __forceinline__ void add_tap_sums(int frames) const {
    constexpr int kFrames = G::kTile / kParts<G>, kPitch = Thread<G>::kPairPitch;
    const int part = me.slot % kParts<G>, i = part * kFrames;
    if (i >= frames) return;
    float* own = me.line(tap_sums, part * whole_runs(p.taps));
#pragma unroll 1
    for (int k = me.slot / kParts<G> * kTapRun; k < p.taps; k += G::kSlots / kParts<G> * kTapRun) {
      Pair sums[kTapRun];
      const Pair* x = me.pair_at(n, me.halo + i);
      add_taps<true, kFrames, kPitch>(
          sums, [&](int t) { return x[t * kPitch]; }, me.pair_at(dy, i + k));
#pragma unroll
      for (int r = 0; r < kTapRun; ++r) *me.pair_at(own, k + r) += sums[r];
    }
  }

  __device__ __forceinline__ void add_bias_sums() {
    Pair sum = *me.pair_at(dy, me.halo - p.left + me.run);
#pragma unroll
    for (int r = 1; r < G::kRun; ++r) sum += *me.pair_at(dy, me.halo - p.left + me.run + r);
    bias_sums += sum;
  }

  // The threads' sums meet in the windows.
  __device__ __forceinline__ void write_partials(const ConvBackwardParams& wanted,
                                                 const Partials& partials) const {
    __syncthreads();
    me.put(dy, me.row, norm_weight_sums);
    me.put(dy, G::kStep + me.row, norm_bias_sums);
    *me.pair_at(n, me.slot) = {bias_sums.a * p.kept_scale, bias_sums.b * p.kept_scale};
    __syncthreads();
    const int channel = threadIdx.x % G::kStrip, at = G::position(channel);
    const int64_t width = p.x.width, c = int64_t{me.strip} * G::kStrip + channel;
    if (c >= width) return;
    float* to = partials.data + int64_t{me.group} * partials.lines * width + c;
    constexpr int kTeams = G::kThreads / G::kStrip;
    const int team = threadIdx.x / G::kStrip;
    const auto add = [&](int line, Parameter gradient, float* lines, int count) {
      if (!gradient.data || team != line % kTeams) return;
      float sum = 0;
#pragma unroll
      for (int i = 0; i < count; ++i) sum += me.line(lines, i)[at];
      to[line * width] = sum;
    };
    add(Partials::kNormWeight, wanted.grad_norm_weight, dy, G::kStep);
    add(Partials::kNormBias, wanted.grad_norm_bias, me.line(dy, G::kStep), G::kStep);
    add(Partials::kBias, wanted.grad_bias, n, G::kSlots);
    if (!wanted.grad_weight.data) return;
    const float* from = me.line(tap_sums, me.halo - team) + at;
    const int second = whole_runs(p.taps) * G::kPitch;
    to += (Partials::kFirstTap + team) * width;
#pragma unroll 1
    for (int k = team; k < p.taps; k += kTeams, from -= kTeams * G::kPitch, to += kTeams * width) {
      *to = (kParts<G> == 2 ? from[0] + from[second] : from[0]) * p.kept_scale;
    }
  }
};

// Each sample's tiles go on for `lag` frames past its end.
template <class G>
Plan backward_plan(G tiling, const Rows& x, int lag) {
  constexpr int64_t kMaxBlocks = 1024;
  const int64_t groups = kMaxBlocks / ceil_div(x.width, G::kStrip);
  return {tiling, x, lag, Plan::kWave, clamp<int64_t>(groups, 1, Partials::kMaxGroups)};
}

}  // namespace fastctc::cuda
