// The convolution's forward kernel. conv.cuh has the derivation. For the tile at `start`, line i of
// the window is frame start + i - left of n, until frame start + i of y takes its place.
#include "cuda/conv.cuh"
#include "cuda/conv_stage.cuh"

namespace fastctc::cuda {
namespace {

struct Forward {
  ConvForwardParams p;
  Plan plan;
};

// Writes this thread's frames of the tile, of which t is the first.
template <class T, class G>
__device__ __forceinline__ void finish(const ConvParams& p, const Thread<G>& me,
                                       const Sample& sample, const Pack<T> (&gates)[G::kRows],
                                       const Dropout& dropout, const Column<T>& out, int t) {
  Values bias;
  me.get(me.bias, 0, bias);
#pragma unroll
  for (int f = 0; f < G::kRows; ++f, t += G::kStep) {
    if (!sample.counts(t)) {
      out.clear(t);
      continue;
    }
    Values y;
    me.get(me.window, me.row + f * G::kStep, y);
#pragma unroll
    for (int j = 0; j < kChannels; ++j) y[j] += bias[j];
    if (p.gate.data) {
      Values gate;
      gates[f].unpack(p.x.dtype, gate);
      activate(p.activation, gate);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) y[j] *= gate[j];
    }
    dropout.apply(t, y);
    out.store(t, y);
  }
}

template <class T, class G>
__global__ void __launch_bounds__(G::kThreads) conv_forward_kernel(const Forward q) {
  const ConvParams& p = q.p.conv;
  const Thread<G> me(p, q.plan);
  me.stage_parameters(p);
  const int ahead = me.halo - p.left + me.lead;

  me.for_each_segment(p, q.plan, [&](const Segment& segment) {
    if (p.lengths && segment.first == 0 && me.strip == 0 && threadIdx.x == 0) {
      q.p.lengths_copy[segment.b] = p.lengths[segment.b];
    }
    const Input<T, G> input(p, me, segment);
    typename Input<T, G>::template Fetched<G::kRows> x;
    input.fetch(x, segment.first + ahead);
    stage_halo(input, segment.first - p.left, me.window);
    const Column<T> gate(p.gate, segment.b, me.c), out(q.p.out, segment.b, me.c);
    const Dropout dropout(p, segment, me.c);

    for (int start = segment.first; start < segment.end; start += G::kTile) {
      input.stage(x, start + ahead, me.window, me.halo + me.lead);
      Pack<T> gates[G::kRows] = {};
      if (p.gate.data) gate.template load<G::kStep>(gates, start + me.row, segment.frames);
      input.fetch(x, start + G::kTile + ahead, start + G::kTile < segment.end);
      __syncthreads();
      Pair y[G::kRun] = {};
      if (segment.counts(start + me.run)) me.template correlate<1>(y, me.window);
      __syncthreads();
      me.put_run(me.window, y);
      __syncthreads();
      finish(p, me, segment, gates, dropout, out, start + me.row);
      me.carry(me.window);
    }
  });
}

}  // namespace

void conv_forward(const ConvForwardParams& p, Queue queue) {
  use_device(queue.device);
  if (p.conv.x.width == 0) return;
  if (p.conv.stats) norm_stats(p.conv, queue);
  // Without a norm a halo costs little, and more blocks keep more loads in flight.
  const int64_t wave = Plan::kWave * (p.conv.stats ? 1 : 4);
  const auto bytes = [&](auto tiling) {
    return tiling.parameter_bytes(p.conv.taps) + tiling.window_bytes(p.conv.taps);
  };
  with_tiling<Usual, Narrow>(queue, bytes, [&](auto tiling) {
    const Plan plan(tiling, p.conv.x, 0, wave);
    with_storage(p.conv.x.dtype, [&](auto element) {
      plan.launch("convolution", conv_forward_kernel<decltype(element), decltype(tiling)>,
                  bytes(tiling), queue, Forward{p, plan});
    });
  });
}

}  // namespace fastctc::cuda
