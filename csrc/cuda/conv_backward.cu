// The convolution's backward kernel. conv.cuh has the derivation. For the tile at `start`:
//
//   line i of dy and of factors is frame start + i - right
//   line i of n is frame start + i - (K - 1); after the halo, it first holds that frame of dn
//
// So a frame of x is activated once, both for its gradient and for n. The price is that y, and with
// it the gate's gradient, lags `right` frames behind the tile.
#include "cuda/conv.cuh"
#include "cuda/conv_stage.cuh"

namespace fastctc::cuda {
namespace {

using Short = Tiling<32, 64, 16>;           // for K = 31 with a gate, in 64 KiB
constexpr int kTapRun = 8, kFrameRun = 32;  // the shape of a step of dw
// These bound the partial sums.
constexpr int64_t kMaxBlocks = 1024, kMaxGroups = 256;

struct Backward {
  ConvBackwardParams p;
  Plan plan;
  StripSums sums;  // none without a norm or without grad_x
  Partials partials;
};

template <class G>
constexpr size_t shared_bytes(int taps, bool gate) {
  return G::parameter_bytes(taps) + (2 + gate) * G::window_bytes(taps) + G::line_bytes(taps) +
         G::kTile * sizeof(FrameSums);
}
static_assert(shared_bytes<Narrow>(kMaxTaps, true) <= kUsualShared);

// A block's shared memory, and a thread's sums over all its tiles.
template <class G>
struct Block {
  const Backward& q;
  const ConvParams& p;
  const Thread<G>& me;
  float *dy, *n, *tap_sums, *factors;  // in this order: dw reads a few lines past dy
  FrameSums* means;                    // of the tile's frames
  Values norm_weight_sums = {}, norm_bias_sums = {};
  Pair bias_sums = {};

  __device__ __forceinline__ Block(const Backward& q, const Thread<G>& me)
      : q(q), p(q.p.conv), me(me), dy(me.window), n(me.after(dy)), tap_sums(me.after(n)) {
    means = reinterpret_cast<FrameSums*>(me.line(tap_sums, p.taps));
    factors = reinterpret_cast<float*>(means + G::kTile);
#pragma unroll 1
    for (int k = me.row; k < p.taps; k += G::kStep) me.clear(tap_sums, k);
  }

  __device__ __forceinline__ void stage_means(const Sample& sample, int start) const {
    const float per_channel = rows::reciprocal_flushed(p.x.width);
#pragma unroll 1
    for (int i = threadIdx.x; i < G::kTile && sample.counts(start + i); i += G::kThreads) {
      const FrameSums* from = q.sums.data + (sample.b * p.x.time + start + i) * q.sums.strips;
      float h = 0, hz = 0;
#pragma unroll 8
      for (int strip = 0; strip < q.sums.strips; ++strip) {
        const FrameSums sums = from[strip];
        h += sums.h, hz += sums.hz;
      }
      means[i] = {h * per_channel, hz * per_channel};
    }
  }

  __device__ __forceinline__ void stage_dn(const Sample& sample, int start) const {
    if (!sample.counts(start + me.run)) return;
    Pair dn[G::kRun] = {};
    me.template correlate<-1>(dn, dy);
    me.put_run(me.line(n, me.halo), dn);
  }

  // Turns dn into x's gradient, and puts n in its place.
  template <class T, class Fetched>
  __device__ __forceinline__ void through_norm(const Sample& sample, int start, const Fetched& x,
                                               const Column<T>& grad_x) {
    Values weight, bias;
    me.get(me.norm_weight, 0, weight), me.get(me.norm_bias, 0, bias);
#pragma unroll
    for (int f = 0; f < G::kRows; ++f) {
      const int i = me.lead + f * G::kStep, t = start + i;
      if (!sample.counts(t)) {
        me.clear(n, me.halo + i);
        if (q.p.grad_x.data) grad_x.clear(t);
        continue;
      }
      Values v, slope, grad;
      x.packs[f].unpack(p.x.dtype, v);
      activate(p.activation, v, slope);
      me.get(n, me.halo + i, grad);
      const FrameSums mean = means[i];
#pragma unroll
      for (int j = 0; j < kChannels; ++j) {
        const float z = (v[j] - x.means[f]) * x.scales[f];
        v[j] = z * weight[j] + bias[j];
        norm_weight_sums[j] += grad[j] * z;
        norm_bias_sums[j] += grad[j];
        grad[j] = (grad[j] * weight[j] - mean.h - z * mean.hz) * (slope[j] * x.scales[f]);
      }
      me.put(n, me.halo + i, v);
      if (q.p.grad_x.data) grad_x.store(t, grad);
    }
  }

  // Writes this thread's lines of a tile, from line i on, which is frame t.
  template <class T>
  __device__ __forceinline__ void write(const Sample& sample, int t, float* lines, int i,
                                        const Column<T>& to) const {
#pragma unroll
    for (int f = 0; f < G::kRows; ++f, t += G::kStep, i += G::kStep) {
      if (!sample.counts(t)) {
        to.clear(t);
        continue;
      }
      Values values;
      me.get(lines, i, values);
      to.store(t, values);
    }
  }

  // Turns the factors into the gate's gradient. Their first line is frame `origin`.
  __device__ __forceinline__ void multiply_by_y(const Sample& sample, int origin) const {
    if (origin + me.run >= sample.frames || origin + me.run + G::kRun <= 0) return;
    Pair y[G::kRun] = {};
    me.template correlate<1>(y, n);
    const Pair bias = *me.pair_at(me.bias, 0);
#pragma unroll
    for (int r = 0; r < G::kRun; ++r) {
      Pair& factor = *me.pair_at(factors, me.run + r);
      factor = {factor.a * (y[r].a + bias.a), factor.b * (y[r].b + bias.b)};
    }
  }

  // Runs of taps go round the slots, so each sum is always the same thread's. In a full strip the
  // two slots of a warp have the same run, and take turns at the frames.
  __device__ __forceinline__ void add_tap_sums(int frames) const {
    constexpr int kParts = G::kPairs == kWarp / 2 ? 2 : 1;
    static_assert(G::kTile % (kParts * kFrameRun) == 0);
    const int part = me.slot % kParts;
    for (int k = me.slot / kParts * kTapRun; k < p.taps; k += G::kSlots / kParts * kTapRun) {
      Pair sums[kTapRun] = {};
#pragma unroll 1
      for (int i = part * kFrameRun; i < frames; i += kParts * kFrameRun) {
        add_taps<kFrameRun, 1, Thread<G>::kPairPitch>(sums, me.pair_at(n, me.halo + i),
                                                      me.pair_at(dy, i + k));
      }
#pragma unroll
      for (int r = 0; r < kTapRun; ++r) {
        if constexpr (kParts == 2) {
          sums[r] += {__shfl_xor_sync(kAllLanes, sums[r].a, G::kPairs),
                      __shfl_xor_sync(kAllLanes, sums[r].b, G::kPairs)};
        }
        if (part == 0 && k + r < p.taps) *me.pair_at(tap_sums, me.halo - k - r) += sums[r];
      }
    }
  }

  __device__ __forceinline__ void add_bias_sums() {
    Pair sum = *me.pair_at(dy, me.halo - p.left + me.run);
#pragma unroll
    for (int r = 1; r < G::kRun; ++r) sum += *me.pair_at(dy, me.halo - p.left + me.run + r);
    bias_sums += sum;
  }

  // The threads' sums meet in the windows.
  __device__ __forceinline__ void write_partials() const {
    __syncthreads();
    me.put(dy, me.row, norm_weight_sums);
    me.put(dy, G::kStep + me.row, norm_bias_sums);
    *me.pair_at(n, me.slot) = bias_sums;
    __syncthreads();
    const int channel = threadIdx.x % G::kStrip, at = G::position(channel);
    const int64_t width = p.x.width, c = int64_t{me.strip} * G::kStrip + channel;
    if (c >= width) return;
    float* to = q.partials.data + int64_t{me.group} * q.partials.lines * width + c;
    constexpr int kTeams = G::kThreads / G::kStrip;
    const int team = threadIdx.x / G::kStrip;
    const auto add = [&](int line, Parameter gradient, float* lines, int count) {
      if (!gradient.data || team != line % kTeams) return;
      float sum = 0;
#pragma unroll
      for (int i = 0; i < count; ++i) sum += me.line(lines, i)[at];
      to[line * width] = sum;
    };
    add(Partials::kNormWeight, q.p.grad_norm_weight, dy, G::kStep);
    add(Partials::kNormBias, q.p.grad_norm_bias, me.line(dy, G::kStep), G::kStep);
    add(Partials::kBias, q.p.grad_bias, n, G::kSlots);
    if (!q.p.grad_weight.data) return;
#pragma unroll 1
    for (int k = team; k < p.taps; k += kTeams) {
      to[(Partials::kFirstTap + k) * width] = me.line(tap_sums, k)[at];
    }
  }
};

template <class T, class G>
__global__ void __launch_bounds__(G::kThreads) conv_backward_kernel(const Backward q) {
  const ConvParams& p = q.p.conv;
  const Thread<G> me(p, q.plan);
  Block<G> block(q, me);
  me.stage_parameters(p);
  const int right = me.halo - p.left, ahead = p.left + me.lead;
  const bool gated = q.p.grad_gate.data, needs_x = p.stats || gated || q.p.grad_weight.data;
  const Factors factors{block.factors, gated};

  me.for_each_segment(p, q.plan, [&](const Segment& segment) {
    const Gradient<T, G> gradient(q.p, me, segment);
    const Input<T, G> input(p, me, segment);
    typename Gradient<T, G>::template Fetched<G::kRows> d;
    gradient.fetch(d, segment.first + ahead);
    stage_halo(gradient, segment.first - right, block.dy, factors);
    if (gated) stage_halo(input, segment.first - me.halo, block.n);
    const Column<T> grad_x(q.p.grad_x, segment.b, me.c), grad_gate(q.p.grad_gate, segment.b, me.c);

    for (int start = segment.first; start < segment.end; start += G::kTile) {
      const int frames = min(segment.frames - start, G::kTile);
      gradient.stage(d, start + ahead, block.dy, factors, me.halo + me.lead);
      typename Input<T, G>::template Fetched<G::kRows> x;
      input.fetch(x, start + me.lead, needs_x);
      if (p.stats) block.stage_means(segment, start);
      __syncthreads();
      if (p.stats || q.p.grad_x.data) block.stage_dn(segment, start);
      __syncthreads();
      if (p.stats) {
        block.through_norm(segment, start, x, grad_x);
      } else {
        if (q.p.grad_x.data) {
          block.write(segment, start + me.lead, block.n, me.halo + me.lead, grad_x);
        }
        if (needs_x) input.stage(x, start + me.lead, block.n, me.halo + me.lead);
      }
      gradient.fetch(d, start + G::kTile + ahead, start + G::kTile < segment.end);
      __syncthreads();
      if (gated) block.multiply_by_y(segment, start - right);
      if (q.p.grad_weight.data && frames > 0) block.add_tap_sums(frames);
      if (q.p.grad_bias.data && frames > 0) block.add_bias_sums();
      __syncthreads();
      if (gated) block.write(segment, start - right + me.row, block.factors, me.row, grad_gate);
      if (start + G::kTile >= segment.end) break;
      me.carry(block.dy);
      if (gated) me.carry(block.factors), me.carry(block.n);
    }
  });
  if (q.partials.lines > 0) block.write_partials();
}

}  // namespace

void conv_backward(const ConvBackwardParams& p, Queue queue,
                   const std::function<void*(int64_t)>& allocate) {
  use_device(queue.device);
  const Rows& x = p.conv.x;
  if (x.width == 0) return;
  const int taps = p.conv.taps, lag = p.grad_gate.data ? taps - 1 - p.conv.left : 0;
  const bool vectors = p.grad_bias.data || p.grad_norm_weight.data || p.grad_norm_bias.data;
  const int lines = p.grad_weight.data ? Partials::kFirstTap + taps : Partials::kFirstTap * vectors;
  const bool through_norm = p.conv.norm_weight.data && p.grad_x.data;
  const int strips = through_norm ? frame_sums_strips(p.conv, queue) : 0;

  const auto bytes = [&](auto tiling) {
    return shared_bytes<decltype(tiling)>(taps, p.grad_gate.data);
  };
  with_tiling<Usual, Short, Narrow>(queue, bytes, [&](auto tiling) {
    const int64_t groups = kMaxBlocks / ceil_div(x.width, tiling.kStrip);
    const Plan plan(tiling, x, lag, Plan::kWave, clamp<int64_t>(groups, 1, kMaxGroups));
    Backward q{p, plan, {nullptr, strips}, {nullptr, int(plan.groups), lines}};
    Arena arena{0};
    const auto lay_out = [&] {
      q.partials.data = arena.take<float>(plan.groups * lines * x.width);
      q.sums.data = arena.take<FrameSums>(x.batch * x.time * strips);
    };
    lay_out();
    arena = {reinterpret_cast<uintptr_t>(allocate(arena.used))};
    lay_out();

    if (through_norm) frame_sums(p, q.sums, queue);
    with_storage(x.dtype, [&](auto element) {
      plan.launch("convolution gradient", conv_backward_kernel<decltype(element), decltype(tiling)>,
                  bytes(tiling), queue, q);
    });
    add_partials(p, q.partials, queue);
  });
}

}  // namespace fastctc::cuda
