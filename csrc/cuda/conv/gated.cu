// The convolution with an input gate, an activation, documents or a state, for K above 4.
// launchers.cuh and gates.cuh have the derivation. The windows are as in forward.cu and sums.cuh.
//
// In a packed row each document is a sample, whose frames are numbered from its own start. So no
// window ever holds two documents, and a tile in which several meet is computed once for each.
//
// The activation's slope is needed in the halo of dy too. So with an activation or a gate, backward
// first has the forward kernel write dy, in float32, and the gate's gradient.
#include "cuda/conv/gates.cuh"
#include "cuda/conv/stage.cuh"
#include "cuda/conv/sums.cuh"

namespace fastctc::cuda {
namespace {

// What a block's tiles cover of one sample, which is `time` frames of its row from `origin` on.
// `first` may be negative.
struct Part : Segment {
  int origin, time;
};

// The document at frame `at` of a row, cut off a halo before that and a halo after `last`. Each
// warp finds it by itself.
__device__ __forceinline__ Part document(const ConvParams& p, Segment tiles, int at, int last,
                                         int tile) {
  constexpr int kBatch = 4;  // loads in flight
  const int64_t* row = p.seq_idx + tiles.b * p.x.time;
  const int64_t index = row[at];
  const int lane = threadIdx.x % kWarp;
  int low = max(at - p.taps, 0), high = min(last + p.taps, int(p.x.time));
#pragma unroll 1
  for (int t = at - 1 - lane; t >= low; t -= kWarp) {
    if (row[t] != index) low = t + 1;
  }
  low = warp_reduce(low, [](int a, int b) { return max(a, b); });
#pragma unroll 1
  for (int start = at; start < high; start += kBatch * kWarp) {
    int found = high;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int t = min(start + i * kWarp + lane, high - 1);
      if (row[t] != index) found = min(found, t);
    }
    high = warp_reduce(found, [](int a, int b) { return min(a, b); });
  }
  // Where the document goes on in another block, its tiles must end with this one's.
  tiles.first = (high > last ? at / tile * tile : at) - low, tiles.end = min(high, last) - low;
  tiles.frames = index < 0 ? 0 : high - low;
  return {tiles, low, high - low};
}

// There is a barrier before each visit.
template <class G, class F>
__device__ __forceinline__ void for_each_part(const ConvParams& p, const Plan& plan,
                                              const Thread<G>& me, F visit) {
  me.for_each_segment(p, plan, [&](const Segment& tiles) {
    const int time = p.x.time, last = min(tiles.end, time);
    for (int at = tiles.first;; __syncthreads()) {
      const Part part = p.seq_idx ? document(p, tiles, at, last, G::kTile) : Part{tiles, 0, time};
      visit(part);
      if (at = part.origin + part.time; at >= last) break;
    }
  });
}

// Whether a thread's run of the tile at `start` has any of the frames from `low` up to `high`.
template <class G>
__device__ __forceinline__ bool run_meets(const Thread<G>& me, int start, int low, int high) {
  return start + me.run < high && start + me.run + G::kRun > low;
}

// Like the sources in stage.cuh.
template <class T, class G>
struct GatedInput : GatedColumn<T> {
  const ConvParams& p;
  const Thread<G>& me;

  __device__ __forceinline__ GatedInput(const Gating& from, const Thread<G>& me, const Part& part)
      : GatedColumn<T>(from.x, from.input_gate, part.b, me.c, part.origin, part.time),
        p(from.p),
        me(me) {}

  template <int Count>
  __device__ __forceinline__ void stage(Frames<G::kStep, Count> frames,
                                        const GatedPacks<T, Count>& from, int i, float* n) const {
    if (!frames.outside()) {
      Values v[Count];
      gate_input(p, from, v);
      me.put(n, i, v);
    }
    me.mask(n, i, frames);
  }
};

// dy: the upstream gradient, or else what the forward kernel wrote. That is not fetched ahead,
// since it would take twice the registers.
template <class T, class G>
struct GatedGradient {
  template <int Count>
  struct Fetched {
    Pack<T> packs[Count];
  };

  const Thread<G>& me;
  Column<T> upstream;
  Column<float> written;
  float factor;

  template <int Count>
  __device__ __forceinline__ Fetched<Count> fetch(Frames<G::kStep, Count> frames) const {
    Fetched<Count> fetched;
    upstream.load(frames, fetched.packs);
    return fetched;
  }

  template <int Count>
  __device__ __forceinline__ void stage(Frames<G::kStep, Count> frames, const Fetched<Count>& from,
                                        int i, float* dy) const {
    if (!frames.outside()) {
      Values d[Count];
      unpack(upstream.rows.dtype, from.packs, d);
      if (sizeof(T) < sizeof(float) && written.rows.data) add(written, frames, d);  // to zeros
      if (factor != 1) for_each_element<Count>([&](int f, int j) { d[f][j] *= factor; });
      me.put(dy, i, d);
    }
    me.mask(dy, i, frames);
  }
};

// With an upstream gradient, `out` is for the gate's gradient.
struct Forward {
  Gating from;
  Plan plan;
  PackedRows out, dy;
  int64_t* lengths_copy;
};

// Writes this thread's share of a tile.
template <class T, class G>
__device__ __forceinline__ void finish(const Forward& q, const Thread<G>& me, const Part& part,
                                       typename Thread<G>::Share frames, float* results,
                                       const Column<T>& x, const Column<T>& out) {
  const ConvParams& p = q.from.p;
  if (frames.outside()) {
    if (q.out.data) out.clear(frames);
    return;
  }
  Values y[G::kRows], bias;
  me.get(results, me.row, y), me.get(me.bias, 0, bias);
  for_each_element<G::kRows>([&](int f, int j) { y[f][j] = fmaf(y[f][j], part.factor, bias[j]); });
  if (q.from.add_x) add(x, frames, y);
  if (q.from.upstream.data) {
    const GatedColumn<T> source(q.from.upstream, q.from.gate, part.b, me.c, part.origin, part.time);
    Values dy[G::kRows];
    through_output(p, source.fetch(frames), part.factor, y, dy);
    Column<float>(q.dy, part.b, me.c, part.origin, part.time).store(frames, dy);
  } else {
    Pack<T> gates[G::kRows] = {};
    if (p.gate.data)
      Column<T>(q.from.gate, part.b, me.c, part.origin, part.time).load(frames, gates);
    gate_output(p, gates, y);
  }
  if (q.out.data) out.store(frames, y);
}

template <class T, class G>
__global__ void __launch_bounds__(G::kThreads, 2) gated_forward_kernel(const Forward q) {
  using Share = typename Thread<G>::Share;
  const ConvParams& p = q.from.p;
  const Thread<G> me(p, q.plan);
  if (q.lengths_copy) copy_lengths<G::kThreads>(p, q.lengths_copy);
  me.stage_parameters(p);
  float *n = me.window, *results = me.after(n);

  for_each_part(p, q.plan, me, [&](const Part& part) {
    const GatedInput<T, G> input(q.from, me, part);
    Share next{part.first + me.halo - p.left + me.row, part.frames};
    auto x = input.fetch(next);
    stage_halo(input, part, part.first - p.left, n);
#pragma unroll 1
    for (int i = me.top; i < q.from.early(part.frames) - max(part.first, 0); i += G::kStep) {
      Values state;
      read_state<T>(p, part.b, part.first + i - p.left, me.c, state);
      me.put(n, i, state);
    }
    const Column<T> out(q.out, part.b, me.c, part.origin, part.time);
    const int shown = q.from.shown(part.frames);

    for (int start = part.first; start < part.end; start += G::kTile) {
      input.stage(next, x, me.halo + me.row, n);
      next = part.after(next, start + G::kTile);
      x = input.fetch(next);
      __syncthreads();
      if (run_meets(me, start, 0, shown)) me.template correlate<false>(n, results);
      __syncthreads();
      finish(q, me, part, {start + me.row, shown}, results, input.values, out);
      me.carry(n);
    }
  });
}

struct Backward {
  ConvBackwardParams p;
  Gating from;
  Plan plan;
  PackedRows dy, grad_x, grad_input_gate;
  Partials partials;
};

// Turns this thread's share of dn into gradients, and puts n in its place.
template <class T, class G>
__device__ __forceinline__ void through_input(const Backward& q, const ParameterSums<G>& block,
                                              const Part& part, typename Thread<G>::Share frames,
                                              const GatedPacks<T, G::kRows>& x,
                                              const Column<T>& grad_x, const Column<T>& grad_gate) {
  const Thread<G>& me = block.me;
  const ConvParams& p = block.p;
  const int i = me.halo + me.row;
  if (frames.outside()) {
    if (q.grad_x.data) grad_x.clear(frames);
    if (q.grad_input_gate.data) grad_gate.clear(frames);
    me.mask(block.n, i, frames);
    return;
  }
  Values n[G::kRows], by_x[G::kRows], by_gate[G::kRows], dn[G::kRows];
  gate_input(p, x, n, by_x, by_gate);
  me.get(block.n, i, dn), me.put(block.n, i, n), me.mask(block.n, i, frames);
  multiply(by_gate, dn), multiply(by_x, dn);
  if (q.grad_input_gate.data) grad_gate.store(frames, by_gate);
  if (q.from.add_x) {
    Values dy[G::kRows];
    me.get(block.dy, i - p.left, dy);
    for_each_element<G::kRows>([&](int f, int j) { by_x[f][j] += dy[f][j]; });
  }
  if (q.grad_x.data) grad_x.store(frames, by_x);
}

// The same for a tile before frame 0.
template <class T, class G>
__device__ __forceinline__ void through_state(const Backward& q, const ParameterSums<G>& block,
                                              int64_t b, int start) {
  const Thread<G>& me = block.me;
#pragma unroll 1
  for (int i = me.row; i < G::kTile; i += G::kStep) {
    Values n = {}, dn;
    if (start + i >= -block.p.left) {
      me.get(block.n, me.halo + i, dn);
      if (q.p.grad_initial_state.data)
        write_state<T>(q.p.grad_initial_state, b, start + i, me.c, dn);
      read_state<T>(block.p, b, start + i, me.c, n);
    }
    me.put(block.n, me.halo + i, n);
  }
}

template <class T, class G>
__global__ void __launch_bounds__(G::kThreads, 1) gated_backward_kernel(const Backward q) {
  using Share = typename Thread<G>::Share;
  const ConvParams& p = q.from.p;
  const Thread<G> me(p, q.plan);
  ParameterSums<G> block(p, me);
  me.stage_parameters(p);
  const bool needs_dn = q.grad_x.data || q.grad_input_gate.data || q.p.grad_initial_state.data;

  for_each_part(p, q.plan, me, [&](const Part& part) {
    const auto column = [&](const PackedRows& rows, auto element) {
      return Column<decltype(element)>(rows, part.b, me.c, part.origin, part.time);
    };
    const int early = part.first == 0 ? q.from.early(part.frames) : 0;
    const int first = part.first - (early + G::kTile - 1) / G::kTile * G::kTile;
    Segment shown = part;
    shown.frames = q.from.shown(part.frames);
    const GatedGradient<T, G> gradient{me, column(q.from.upstream, T{}), column(q.dy, float{}),
                                       part.factor};
    Share next{first + p.left + me.row, shown.frames};
    auto d = gradient.fetch(next);
    stage_halo(gradient, shown, first + p.left - me.halo, block.dy);
    const GatedInput<T, G> input(q.from, me, part);
    const Column<T> grad_x = column(q.grad_x, T{}), grad_gate = column(q.grad_input_gate, T{});

    for (int start = first; start < part.end; start += G::kTile) {
      const Share own{start + me.row, part.frames};
      gradient.stage(next, d, me.halo + me.row, block.dy);
      const auto x = input.fetch(own);
      __syncthreads();
      if (needs_dn && run_meets(me, start, -early, part.frames)) {
        me.template correlate<true>(block.dy, me.line(block.n, me.halo));
      }
      __syncthreads();
      if (start < part.first) {
        through_state<T>(q, block, part.b, start);
      } else {
        through_input(q, block, part, own, x, grad_x, grad_gate);
      }
      next = shown.after(next, start + G::kTile);
      d = gradient.fetch(next);
      __syncthreads();
      if (q.p.grad_weight.data) block.add_tap_sums(part.frames - start);
      if (q.p.grad_bias.data && run_meets(me, start, 0, shown.frames)) block.add_bias_sums();
      __syncthreads();
      me.carry(block.dy);
    }
  });
  if (q.partials.lines > 0) block.write_partials(q.p, q.partials);
}

void launch_forward(const Gating& from, const Rows& out, const Rows& dy, int64_t* lengths_copy,
                    Queue queue) {
  const auto bytes = [&](auto tiling) { return tiling.one_window_bytes(from.p.taps); };
  with_tiling<Usual, Narrow>(queue, bytes, [&](auto tiling) {
    const Plan plan(tiling, from.p.x);
    with_storage(from.p.x.dtype, [&](auto element) {
      plan.launch("gated convolution", gated_forward_kernel<decltype(element), decltype(tiling)>,
                  bytes(tiling), queue, Forward{from, plan, out, dy, lengths_copy});
    });
  });
}

}  // namespace

void gated_forward(const ConvForwardParams& p, Queue queue) {
  launch_forward({p.conv, Rows{}}, p.out, Rows{}, p.lengths_copy, queue);
}

void gated_backward(const ConvBackwardParams& p, Queue queue, const Allocate& allocate) {
  const Rows& x = p.conv.x;
  const bool writes_dy = p.conv.gate.data || p.conv.output_activation != Activation::none;
  const auto bytes = [&](auto tiling) {
    return ParameterSums<decltype(tiling)>::bytes(p.conv.taps);
  };
  with_tiling<Usual, Narrow>(queue, bytes, [&](auto tiling) {
    const Plan plan = backward_plan(tiling, x, 0);
    Partials partials(p, plan.groups);
    Rows dy{nullptr, Dtype::float32, x.batch, x.time, x.width, x.time * x.width, x.width, 1};
    with_scratch(allocate, [&](Arena& arena) {
      partials.take(arena, x.width);
      if (writes_dy) dy.data = arena.take<float>(x.batch * dy.stride_b);
    });

    if (writes_dy) launch_forward({p.conv, p.upstream}, p.grad_gate, dy, nullptr, queue);
    const Rows upstream = !writes_dy ? p.upstream : x.dtype == dy.dtype ? dy : Rows{};
    const Backward q{p, {p.conv, upstream}, plan, dy, p.grad_x, p.grad_input_gate, partials};
    with_storage(x.dtype, [&](auto element) {
      plan.launch("gated convolution gradient",
                  gated_backward_kernel<decltype(element), decltype(tiling)>, bytes(tiling), queue,
                  q);
    });
    add_partials(p, partials, queue);
  });
}

}  // namespace fastctc::cuda
