// The convolution's forward kernel. launchers.cuh has the derivation. For the tile at `start`, line
// i of the window is frame start + i - left of n.
#include "cuda/conv/launchers.cuh"
#include "cuda/conv/stage.cuh"

namespace fastctc::cuda {
namespace {

struct Forward {
  ConvForwardParams p;
  Plan plan;
  Sources sources;
  PackedRows out;
};

// Writes this thread's share of a tile.
template <class T, class G>
__device__ __forceinline__ void finish(const ConvParams& p, const Thread<G>& me,
                                       typename Thread<G>::Share frames, float* results,
                                       const Pack<T> (&gates)[G::kRows], float factor,
                                       const Column<T>& out) {
  if (frames.outside()) return out.clear(frames);
  Values y[G::kRows], bias;
  me.get(results, me.row, y), me.get(me.bias, 0, bias);
  for_each_element<G::kRows>([&](int f, int j) { y[f][j] = fmaf(y[f][j], factor, bias[j]); });
  if (p.gate.data) {
    Values gate[G::kRows];
    activate(p, gates, gate);
    for_each_element<G::kRows>([&](int f, int j) { y[f][j] *= gate[f][j]; });
  }
  me.drop(p, frames, y);
  out.store(frames, y);
}

// With float32's wider loads, the registers of three blocks to a multiprocessor would spill.
template <class T, class G>
__global__ void __launch_bounds__(G::kThreads, sizeof(T) == 2 ? 3 : 2)
    conv_forward_kernel(const Forward q) {
  using Share = typename Thread<G>::Share;
  const ConvParams& p = q.p.conv;
  const Thread<G> me(p, q.plan);
  copy_lengths<G::kThreads>(p, q.p.lengths_copy);
  me.stage_parameters(p);
  float *n = me.window, *results = me.after(n);
  const int ahead = me.halo - p.left + me.row;

  me.for_each_segment(p, q.plan, [&](const Segment& segment) {
    const Input<T, G> input(p, q.sources, me, segment);
    Share next{segment.first + ahead, segment.frames};
    auto x = input.fetch(next);
    stage_halo(input, segment, segment.first - p.left, n);
    const Column<T> gate(q.sources.gate, segment.b, me.c), out(q.out, segment.b, me.c);

    for (int start = segment.first; start < segment.end; start += G::kTile) {
      const Share own{start + me.row, segment.frames};
      input.stage(next, x, me.halo + me.row, n);
      Pack<T> gates[G::kRows];
      gate.load(own, gates);
      next = segment.after(next, start + G::kTile);
      x = input.fetch(next);
      __syncthreads();
      if (segment.counts(start + me.run)) me.template correlate<false>(n, results);
      __syncthreads();
      finish(p, me, own, results, gates, segment.factor, out);
      me.carry(n);
    }
  });
}

}  // namespace

void conv_forward(const ConvForwardParams& p, Queue queue) {
  use_device(queue.device);
  if (p.conv.x.width == 0) return;
  if (is_short(p.conv)) return short_forward(p, queue);
  if (is_gated(p.conv)) return gated_forward(p, queue);
  if (p.conv.stats) norm_stats(p.conv, queue);
  // Without a norm a halo costs little, and more blocks keep more loads in flight.
  const int64_t wave = Plan::kWave * (p.conv.stats ? 1 : 4);
  const auto bytes = [&](auto tiling) { return tiling.one_window_bytes(p.conv.taps); };
  with_tiling<Usual, Narrow>(queue, bytes, [&](auto tiling) {
    const Plan plan(tiling, p.conv.x, 0, wave);
    with_storage(p.conv.x.dtype, [&](auto element) {
      plan.launch("convolution", conv_forward_kernel<decltype(element), decltype(tiling)>,
                  bytes(tiling), queue, Forward{p, plan, {p.conv.x, p.conv.gate, Rows{}}, p.out});
    });
  });
}

}  // namespace fastctc::cuda
