// The convolution's backward kernel. launchers.cuh has the derivation, and sums.cuh the windows of
// dy and n. The factors' lines are the same frames as dy's.
//
// So a frame of x is activated once, both for its gradient and for n. The price is that y, and with
// it the gate's gradient, lags `right` frames behind the tile.
#include "cuda/conv/launchers.cuh"
#include "cuda/conv/stage.cuh"
#include "cuda/conv/sums.cuh"

namespace fastctc::cuda {
namespace {

using Short = Tiling<32, 64, 16>;  // for K = 31 with a gate, in 64 KiB

struct Backward {
  ConvBackwardParams p;
  Plan plan;
  Sources sources;
  PackedRows grad_x, grad_gate;
  StripSums sums;  // none without a norm or without grad_x
  Partials partials;
  float per_channel = 1.0 / p.conv.x.width;
};

template <class G>
constexpr size_t shared_bytes(int taps, bool gate) {
  return ParameterSums<G>::bytes(taps) + gate * G::window_bytes(taps) +
         G::kTile * sizeof(FrameSums);
}
static_assert(shared_bytes<Narrow>(kMaxTaps, true) <= kUsualShared);
static_assert(shared_bytes<Short>(31, true) <= 64 << 10);

template <class G>
struct Block : ParameterSums<G> {
  using Sums = ParameterSums<G>;
  using Sums::me;
  using Sums::n;
  using Sums::p;
  using Share = typename Thread<G>::Share;

  const Backward& q;
  FrameSums* means;  // of the tile's frames
  float* factors;

  __device__ __forceinline__ Block(const Backward& q, const Thread<G>& me)
      : Sums(q.p.conv, me),
        q(q),
        means(reinterpret_cast<FrameSums*>(this->end)),
        factors(reinterpret_cast<float*>(means + G::kTile)) {}

  __device__ __forceinline__ void stage_means(const Sample& sample, const FrameSums* sums,
                                              int start) const {
#pragma unroll 1
    for (int i = threadIdx.x; i < G::kTile && sample.counts(start + i); i += G::kThreads) {
      const FrameSums* from = sums + uint64_t{unsigned(start + i)} * unsigned(q.sums.strips);
      float h = 0, hz = 0;
      const auto add = [&](FrameSums part) { h += part.h, hz += part.hz; };
      constexpr int kBatch = 16;  // loads in flight
      int left = q.sums.strips;
#pragma unroll 1
      for (; left >= kBatch; left -= kBatch, from += kBatch) {
#pragma unroll
        for (int strip = 0; strip < kBatch; ++strip) add(from[strip]);
      }
      if (left > 0) {
#pragma unroll
        for (int strip = 0; strip < kBatch - 1; ++strip)
          add(strip < left ? from[strip] : FrameSums{});
      }
      means[i] = {h * q.per_channel, hz * q.per_channel};
    }
  }

  // Turns dn into x's gradient, and puts n in its place.
  template <class T, class Fetched>
  __device__ __forceinline__ void through_norm(Share frames, const Fetched& x,
                                               const Column<T>& grad_x) {
    const int i = me.halo + me.row;
    me.mask(n, i, frames);
    if (frames.outside()) {
      if (q.grad_x.data) grad_x.clear(frames);
      return;
    }
    Values v[G::kRows], slope[G::kRows], grad[G::kRows], weight, bias;
    activate(p, x.packs, v, slope);
    me.get(me.norm_weight, 0, weight), me.get(me.norm_bias, 0, bias), me.get(n, i, grad);
    for_each_element<G::kRows>([&](int f, int j) {
      const FrameSums mean = means[me.row + f * G::kStep];
      const float z = (v[f][j] - x.means[f]) * x.scales[f], dn = grad[f][j];
      v[f][j] = z * weight[j] + bias[j];
      this->norm_weight_sums[j] += dn * z;
      this->norm_bias_sums[j] += dn;
      grad[f][j] = (dn * weight[j] - mean.h - z * mean.hz) * (slope[f][j] * x.scales[f]);
    });
    me.put(n, i, v);
    me.mask(n, i, frames);
    if (q.grad_x.data) grad_x.store(frames, grad);
  }

  // Writes this thread's share of a tile, from line i on.
  template <class T>
  __device__ __forceinline__ void write(Share frames, float* lines, int i,
                                        const Column<T>& to) const {
    if (frames.outside()) return to.clear(frames);
    Values values[G::kRows];
    me.get(lines, i, values);
    to.store(frames, values);
  }

  // Turns the factors into the gate's gradient. Their first line is frame `origin`.
  __device__ __forceinline__ void multiply_by_y(const Sample& sample, int origin) const {
    if (origin + me.run >= sample.frames || origin + me.run + G::kRun <= 0) return;
    Pair y[G::kRun];
    me.template correlate<false>(n, y);
    const Pair bias = *me.pair_at(me.bias, 0);
#pragma unroll
    for (int r = 0; r < G::kRun; ++r) {
      Pair& factor = *me.pair_at(factors, me.run + r);
      factor = {factor.a * (y[r].a + bias.a), factor.b * (y[r].b + bias.b)};
    }
  }
};

template <class T, class G>
__global__ void __launch_bounds__(G::kThreads, 1) conv_backward_kernel(const Backward q) {
  using Share = typename Thread<G>::Share;
  const ConvParams& p = q.p.conv;
  const Thread<G> me(p, q.plan);
  Block<G> block(q, me);
  me.stage_parameters(p);
  const int right = me.halo - p.left, fresh = me.halo + me.row;
  const bool gated = q.grad_gate.data, needs_x = p.stats || gated || q.p.grad_weight.data;
  const Factors factors{block.factors, gated};

  me.for_each_segment(p, q.plan, [&](const Segment& segment) {
    const Gradient<T, G> gradient(p, q.sources, me, segment);
    const Input<T, G> input(p, q.sources, me, segment);
    Share next{segment.first + p.left + me.row, segment.frames};
    auto d = gradient.fetch(next);
    stage_halo(gradient, segment, segment.first - right, block.dy, factors);
    if (gated) stage_halo(input, segment, segment.first - me.halo, block.n);
    const Column<T> grad_x(q.grad_x, segment.b, me.c), grad_gate(q.grad_gate, segment.b, me.c);
    const FrameSums* sums = held(q.sums.data + segment.b * p.x.time * q.sums.strips);

    for (int start = segment.first; start < segment.end; start += G::kTile) {
      const Share own{start + me.row, segment.frames};
      const int frames = segment.frames - start;
      const Share lagging{start - right + me.top, segment.frames};
      if (frames <= 0) {  // only y can be left
        if (q.grad_x.data) grad_x.clear(own);
        me.mask(block.n, fresh, own);
      } else {
        gradient.stage(next, d, fresh, block.dy, factors);
        const auto x = input.fetch(Share{own.t, needs_x ? own.length : 0});
        if (p.stats) block.stage_means(segment, sums, start);
        __syncthreads();
        if ((p.stats || q.grad_x.data) && me.run < frames) {
          me.template correlate<true>(block.dy, me.line(block.n, me.halo));
        }
        __syncthreads();
        if (p.stats) {
          block.through_norm(own, x, grad_x);
        } else {
          if (q.grad_x.data) block.write(own, block.n, fresh, grad_x);
          if (needs_x) input.stage(own, x, fresh, block.n);
        }
        next = segment.after(next, start + G::kTile);
        d = gradient.fetch(next);
      }
      __syncthreads();
      if (gated) block.multiply_by_y(segment, start - right);
      if (q.p.grad_weight.data) block.add_tap_sums(frames);
      if (q.p.grad_bias.data && me.run < frames) block.add_bias_sums();
      __syncthreads();
      if (gated) block.write(lagging, block.factors, me.top, grad_gate);
      if (start + G::kTile >= segment.end) break;
      gated ? me.carry(block.dy, block.factors, block.n) : me.carry(block.dy);
    }
  });
  if (q.partials.lines > 0) block.write_partials(q.p, q.partials);
}

}  // namespace

void conv_backward(const ConvBackwardParams& p, Queue queue,
                   const std::function<void*(int64_t)>& allocate) {
  use_device(queue.device);
  const Rows& x = p.conv.x;
  if (x.width == 0) return;
  if (is_short(p.conv)) return short_backward(p, queue, allocate);
  if (is_gated(p.conv)) return gated_backward(p, queue, allocate);
  const int taps = p.conv.taps, lag = p.grad_gate.data ? taps - 1 - p.conv.left : 0;
  const bool through_norm = p.conv.norm_weight.data && p.grad_x.data;
  const int strips = through_norm ? frame_sums_strips(p.conv, queue) : 0;

  const auto bytes = [&](auto tiling) {
    return shared_bytes<decltype(tiling)>(taps, p.grad_gate.data);
  };
  with_tiling<Usual, Short, Narrow>(queue, bytes, [&](auto tiling) {
    const Plan plan = backward_plan(tiling, x, lag);
    Backward q{p,
               plan,
               {x, p.conv.gate, p.upstream},
               p.grad_x,
               p.grad_gate,
               {nullptr, strips},
               {p, plan.groups}};
    with_scratch(allocate, [&](Arena& arena) {
      q.partials.take(arena, x.width);
      q.sums.data = arena.take<FrameSums>(x.batch * x.time * strips);
    });

    if (through_norm) frame_sums(p, q.sums, queue);
    with_storage(x.dtype, [&](auto element) {
      plan.launch("convolution gradient", conv_backward_kernel<decltype(element), decltype(tiling)>,
                  bytes(tiling), queue, q);
    });
    add_partials(p, q.partials, queue);
  });
}

}  // namespace fastctc::cuda
