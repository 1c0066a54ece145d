// The conv primitive. With d the upstream gradient after dropout, and dy = d * act(gate):
//
//   y[t]  = bias + sum over k of w[k] n[t + k - left]       grad gate = d y act'(gate)
//   dn[t] = sum over k of w[K - 1 - k] dy[t + k - right]    grad bias = sum over t of dy[t]
//   dw[k] = sum over t of dy[t] n[t + k - left]
//
// Each sum is K multiply-adds to an element, and at K = 31 they cost about what memory does. The
// residual is 1 more in w[left].
//
// A block takes a strip of channels through a range of tiles of frames, and its threads take two
// roles in turn. To move data, a thread has a pack of one frame. To multiply, it has one channel
// and a run of frames, whose window slides through its registers. Between the roles is shared
// memory, with a line of float32 for each channel. Lines have an odd pitch, so that in a full strip
// neither role has bank conflicts.
#include "cuda/conv.cuh"

namespace fastctc::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kRun = 16;                      // frames whose sums a thread holds
constexpr int kTilePacks = kRun / kChannels;  // a thread's share of a tile
constexpr int kInFlight = 3;                  // its share of a window, up to K = 33
constexpr int kTapRun = 8, kFrameRun = 32;    // the shape of a step of dw
constexpr size_t kMaxShared = 48 << 10;
// Enough blocks for a few waves, and a bound on the partial sums.
constexpr int64_t kForwardBlocks = 8192, kBackwardBlocks = 2048, kMaxBackwardGroups = 256;

// The tiling, and the pitches of what is in shared memory. Long kernels get narrower strips.
struct Layout {
  int strip, tile, tap_pitch, window_pitch, tile_pitch;

  constexpr Layout(int strip, int taps)
      : strip(strip),
        tile(kThreads / strip * kRun),
        tap_pitch(taps | 1),
        window_pitch((tile + int(ceil_div(taps, kTapRun)) * kTapRun - 1) | 1),
        tile_pitch(tile | 1) {}

  constexpr size_t bytes(int windows) const {
    return sizeof(float) * strip * (2 + tap_pitch + tile_pitch + windows * window_pitch);
  }
};
static_assert(Layout(kChannels, kMaxTaps).bytes(2) <= kMaxShared);
static_assert(Layout(kWarp, 31).bytes(2) <= kMaxShared && Layout(kWarp, 1).tile % kFrameRun == 0);

// Blocks are strips times groups. A group is a range of the batch's tiles.
struct Plan : Layout {
  int64_t strips, tiles_per_sample, tiles, groups;

  Plan(const ConvParams& p, int windows, int64_t blocks, int64_t max_groups)
      : Layout(widest(p.taps, windows)),
        strips(ceil_div(p.x.width, strip)),
        tiles_per_sample(ceil_div(p.x.time, tile)),
        tiles(p.x.batch * tiles_per_sample),
        groups(clamp<int64_t>(tiles, 0, clamp<int64_t>(blocks / strips, 1, max_groups))) {}

  static Layout widest(int taps, int windows) {
    int strip = kWarp;
    while (Layout(strip, taps).bytes(windows) > kMaxShared) strip /= 2;
    return {strip, taps};
  }
};

struct Forward {
  ConvForwardParams p;
  Plan plan;
};

struct Backward {
  ConvBackwardParams p;
  Plan plan;
  Rows dn;                // grad_x, or with a norm float32 scratch; null if nothing needs it
  FrameSums* frame_sums;  // (B, T, strips), only with a norm
  Partials partials;
};

// sums[r] += w[k * Step] * x[r + k] for k < Taps. Each value is read from shared memory once.
template <int Taps, int Step, int Run>
__device__ __forceinline__ void add_taps(float (&sums)[Run], const float* w, const float* x) {
  float window[Run + Taps - 1];
#pragma unroll
  for (int r = 0; r < Run - 1; ++r) window[r] = x[r];
#pragma unroll
  for (int k = 0; k < Taps; ++k) {
    window[k + Run - 1] = x[k + Run - 1];
    const float weight = w[k * Step];
#pragma unroll
    for (int r = 0; r < Run; ++r) sums[r] += weight * window[r + k];
  }
}

template <int Step, int Taps, int... Shorter>
__device__ __forceinline__ void add_pieces(float (&sums)[kRun], const float* w, const float* x,
                                           int taps) {
#pragma unroll 1
  for (; taps >= Taps; taps -= Taps, w += Taps * Step, x += Taps) add_taps<Taps, Step>(sums, w, x);
  if constexpr (sizeof...(Shorter) > 0) add_pieces<Step, Shorter...>(sums, w, x, taps);
}

// A common width is one unrolled piece, and any other is made of several.
template <int Step>
__device__ __forceinline__ void correlate(float (&sums)[kRun], const float* w, const float* x,
                                          int taps) {
  add_pieces<Step, 31, 15, 9, 7, 4, 3, 1>(sums, w, x, taps);
}

struct Tile {
  int64_t b;
  int start;
  Sample sample;

  __device__ bool counts(int t) const { return t >= 0 && t < sample.frames; }
};

__device__ __forceinline__ uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * kMixFirst;
  return (x ^ x >> 13) * kMixSecond;
}

// For one pack of channels of one sample.
struct Dropout {
  uint32_t keys[kChannels] = {};
  float kept;

  __device__ Dropout(const ConvParams& p, const Tile& tile, int64_t c)
      : kept(tile.sample.factor * p.kept_scale) {
    if (!p.seed) return;
    const uint64_t seed = *p.seed;
    const uint32_t sample = mix(uint32_t(tile.b ^ seed >> 32));
#pragma unroll
    for (int j = 0; j < kChannels; ++j) keys[j] = mix(mix(uint32_t((c + j) ^ seed)) + sample);
  }

  __device__ void apply(const ConvParams& p, int t, Values& values) const {
    if (!p.seed) {
#pragma unroll
      for (float& value : values) value *= kept;
      return;
    }
#pragma unroll
    for (int j = 0; j < kChannels; ++j) {
      const int draw = mix(keys[j] ^ uint32_t(t) * kFrameStep) >> (32 - kDrawBits);
      values[j] *= draw < p.threshold ? kept * 0 : kept;
    }
  }
};

// A thread's two roles, and the block's shared memory.
struct Thread {
  int64_t strip, group, first_channel;
  int pack, pack_frame, pack_step;  // its channels in the strip; its first frame; the next's offset
  int channel, slot;                // its channel in the strip, and which of that channel's threads
  float *norm_weight, *norm_bias, *weights, *results, *n;

  __device__ Thread(const Plan& plan) {
    const int packs = plan.strip / kChannels;
    strip = blockIdx.x % unsigned(plan.strips), group = blockIdx.x / unsigned(plan.strips);
    first_channel = strip * plan.strip;
    pack = threadIdx.x % packs * kChannels, pack_frame = threadIdx.x / packs;
    pack_step = kThreads / packs;
    channel = threadIdx.x % plan.strip, slot = threadIdx.x / plan.strip;
    norm_weight = shared<float>();
    norm_bias = norm_weight + plan.strip;
    weights = norm_bias + plan.strip;
    results = weights + plan.strip * plan.tap_pitch;
    n = results + plan.strip * plan.tile_pitch;
  }

  // Is a barrier. Returns the bias of this thread's channel.
  __device__ float stage_parameters(const ConvParams& p, const Plan& plan) const {
    const int64_t c = first_channel + channel;
    const bool exists = c < p.x.width;
    if (slot == 0) {
      norm_weight[channel] = read(p.norm_weight, c, exists);
      norm_bias[channel] = read(p.norm_bias, c, exists);
    }
#pragma unroll 4
    for (int i = threadIdx.x; i < plan.strip * p.taps; i += kThreads) {
      const int line = i / p.taps, k = i % p.taps;
      const float w = read(p.weight, first_channel * p.taps + i, first_channel + line < p.x.width);
      weights[line * plan.tap_pitch + k] = p.residual && k == p.left ? w + 1 : w;
    }
    __syncthreads();
    return read(p.bias, c, exists);
  }

  template <class F>
  __device__ __forceinline__ void for_each_tile(const ConvParams& p, const Plan& plan,
                                                F visit) const {
    const int64_t first = plan.tiles * group / plan.groups;
    int64_t b = first / plan.tiles_per_sample;
    int start = first % plan.tiles_per_sample * plan.tile;
    for (int64_t left = plan.tiles * (group + 1) / plan.groups - first; left > 0; --left) {
      visit(Tile{b, start, Sample(p, b)});
      start += plan.tile;
      if (start >= p.x.time) start = 0, ++b;
    }
  }

  // Its pack, at index i of lines of that pitch.
  __device__ void put(float* lines, int pitch, int i, const Values& values) const {
#pragma unroll
    for (int j = 0; j < kChannels; ++j) lines[(pack + j) * pitch + i] = values[j];
  }

  __device__ void get(const float* lines, int pitch, int i, Values& values) const {
#pragma unroll
    for (int j = 0; j < kChannels; ++j) values[j] = lines[(pack + j) * pitch + i];
  }
};

// Makes index i of the window n frame tile.start + i - left.
template <class T>
__device__ __forceinline__ void stage_input(const ConvParams& p, const Plan& plan, const Thread& me,
                                            const Tile& tile) {
  const int size = plan.tile + p.taps - 1, origin = tile.start - p.left;
  for (int first = me.pack_frame; first < size; first += kInFlight * me.pack_step) {
    Pack<T> packs[kInFlight];
    float means[kInFlight] = {}, scales[kInFlight] = {};
#pragma unroll
    for (int f = 0; f < kInFlight; ++f) {
      const int i = first + f * me.pack_step, t = origin + i;
      if (i >= size || !tile.counts(t)) continue;
      packs[f].load(p.x, tile.b, t, me.first_channel + me.pack);
      if (!p.stats) continue;
      const float* stats = p.stats + 2 * (tile.b * p.x.time + t);
      means[f] = stats[0], scales[f] = stats[1];
    }
#pragma unroll
    for (int f = 0; f < kInFlight; ++f) {
      const int i = first + f * me.pack_step;
      if (i >= size) break;
      Values v;
      packs[f].unpack(p.x.dtype, v);
      if (p.stats && tile.counts(origin + i)) {
        activate(p.activation, v);
#pragma unroll
        for (int j = 0; j < kChannels; ++j) {
          v[j] = (v[j] - means[f]) * scales[f] * me.norm_weight[me.pack + j] +
                 me.norm_bias[me.pack + j];
        }
      }
      me.put(me.n, plan.window_pitch, i, v);
    }
  }
}

// y for this thread's run, without the bias.
__device__ __forceinline__ void convolve(const ConvParams& p, const Plan& plan, const Thread& me,
                                         float (&y)[kRun]) {
  correlate<1>(y, me.weights + me.channel * plan.tap_pitch,
               me.n + me.channel * plan.window_pitch + me.slot * kRun, p.taps);
}

template <class T>
__global__ void __launch_bounds__(kThreads) conv_forward_kernel(const Forward q) {
  const ConvParams& p = q.p.conv;
  const Plan& plan = q.plan;
  const Thread me(plan);
  const float bias = me.stage_parameters(p, plan);
  const int64_t c = me.first_channel + me.pack;

  me.for_each_tile(p, plan, [&](const Tile& tile) {
    if (p.lengths && tile.start == 0 && me.strip == 0 && threadIdx.x == 0) {
      q.p.lengths_copy[tile.b] = p.lengths[tile.b];
    }
    Pack<T> gates[kTilePacks];
    if (tile.counts(tile.start)) {
      stage_input<T>(p, plan, me, tile);
#pragma unroll
      for (int f = 0; f < kTilePacks; ++f) {  // these arrive during the arithmetic
        const int t = tile.start + me.pack_frame + f * me.pack_step;
        if (p.gate.data && tile.counts(t)) gates[f].load(p.gate, tile.b, t, c);
      }
      __syncthreads();
      float y[kRun] = {};
      convolve(p, plan, me, y);
      float* results = me.results + me.channel * plan.tile_pitch + me.slot * kRun;
#pragma unroll
      for (int r = 0; r < kRun; ++r) results[r] = y[r] + bias;
      __syncthreads();
    }

    const Dropout dropout(p, tile, c);
#pragma unroll
    for (int f = 0; f < kTilePacks; ++f) {
      const int i = me.pack_frame + f * me.pack_step, t = tile.start + i;
      Values out = {};
      if (tile.counts(t)) {
        me.get(me.results, plan.tile_pitch, i, out);
        if (p.gate.data) {
          Values gate;
          gates[f].unpack(p.x.dtype, gate);
          activate(p.activation, gate);
#pragma unroll
          for (int j = 0; j < kChannels; ++j) out[j] *= gate[j];
        }
        dropout.apply(p, t, out);
      }
      if (t < p.x.time) Pack<T>::store(q.p.out, tile.b, t, c, out);
    }
  });
}

// Makes index i of the window dy frame tile.start + i - right, and puts the tile's d act'(gate) in
// `results`.
template <class T>
__device__ __forceinline__ void stage_upstream(const Backward& q, const Thread& me,
                                               const Tile& tile, float* dy) {
  const ConvParams& p = q.p.conv;
  const Plan& plan = q.plan;
  const int size = plan.tile + p.taps - 1, right = p.taps - 1 - p.left;
  const int64_t c = me.first_channel + me.pack;
  const Dropout dropout(p, tile, c);
  for (int first = me.pack_frame; first < size; first += kInFlight * me.pack_step) {
    Pack<T> upstreams[kInFlight], gates[kInFlight];
#pragma unroll
    for (int f = 0; f < kInFlight; ++f) {
      const int i = first + f * me.pack_step, t = tile.start + i - right;
      if (i >= size || !tile.counts(t)) continue;
      upstreams[f].load(q.p.upstream, tile.b, t, c);
      if (p.gate.data) gates[f].load(p.gate, tile.b, t, c);
    }
#pragma unroll
    for (int f = 0; f < kInFlight; ++f) {
      const int i = first + f * me.pack_step;
      if (i >= size) break;
      Values d;
      upstreams[f].unpack(p.x.dtype, d);
      dropout.apply(p, tile.start + i - right, d);
      if (p.gate.data) {
        Values gate, slope;
        gates[f].unpack(p.x.dtype, gate);
        activate(p.activation, gate, slope);
#pragma unroll
        for (int j = 0; j < kChannels; ++j) slope[j] *= d[j], d[j] *= gate[j];
        if (i >= right && i < right + plan.tile)
          me.put(me.results, plan.tile_pitch, i - right, slope);
      }
      me.put(dy, plan.window_pitch, i, d);
    }
  }
}

// Adds a tile to this block's partial sums of one channel. Each is always the same thread's: the
// slots take runs of taps in turn, and the last, which has the fewest, takes the bias too.
__device__ __forceinline__ void add_parameter_gradients(const Backward& q, const Thread& me,
                                                        const float* dy, const float* n, int frames,
                                                        bool first_tile) {
  const int64_t width = q.p.conv.x.width, c = me.first_channel + me.channel;
  if (c >= width) return;
  const int taps = q.p.conv.taps, slots = q.plan.tile / kRun;
  float* partials = q.partials.data + me.group * q.partials.lines * width + c;
  for (int k = me.slot * kTapRun; q.p.grad_weight.data && k < taps; k += slots * kTapRun) {
    float before[kTapRun], sums[kTapRun] = {};
#pragma unroll
    for (int r = 0; r < kTapRun; ++r) {
      before[r] = first_tile || k + r >= taps ? 0.0f : partials[(1 + k + r) * width];
    }
#pragma unroll 1
    for (int i = 0; i < frames; i += kFrameRun) add_taps<kFrameRun, 1>(sums, dy + i, n + i + k);
#pragma unroll
    for (int r = 0; r < kTapRun; ++r) {
      if (k + r < taps) partials[(1 + k + r) * width] = before[r] + sums[r];
    }
  }
  if (q.p.grad_bias.data && me.slot == slots - 1) {
    const float before = first_tile ? 0.0f : *partials;
    float sum = 0;
#pragma unroll 8
    for (int i = 0; i < frames; ++i) sum += dy[i];
    *partials = before + sum;
  }
}

// Writes the tile's gradients from `results` and `dn`, and with a norm the frames' sums.
template <class T>
__device__ __forceinline__ void store_gradients(const Backward& q, const Thread& me,
                                                const Tile& tile, const float* dn) {
  const ConvParams& p = q.p.conv;
  const Plan& plan = q.plan;
  const int64_t c = me.first_channel + me.pack;
#pragma unroll 1
  for (int i = me.pack_frame; i < plan.tile; i += me.pack_step) {
    const int t = tile.start + i;
    const bool live = tile.counts(t);
    Values gate = {}, input = {};
    if (live && q.p.grad_gate.data) me.get(me.results, plan.tile_pitch, i, gate);
    if (live && q.dn.data) me.get(dn, plan.window_pitch, i, input);
    if (q.p.grad_gate.data && t < p.x.time) Pack<T>::store(q.p.grad_gate, tile.b, t, c, gate);
    if (!q.frame_sums) {
      if (q.dn.data && t < p.x.time) Pack<T>::store(q.dn, tile.b, t, c, input);
      continue;
    }

    FrameSums sums{0, 0};
    if (live) {
      Pack<float>::store(q.dn, tile.b, t, c, input);
      Values n;
      me.get(me.n, plan.window_pitch, i + p.left, n);
#pragma unroll
      for (int j = 0; j < kChannels; ++j) {  // n - norm_bias is norm_weight * z
        sums.h += input[j] * me.norm_weight[me.pack + j];
        sums.hz += input[j] * (n[j] - me.norm_bias[me.pack + j]);
      }
    }
    for (int distance = 1; distance < plan.strip / kChannels; distance *= 2) {
      sums.h += __shfl_xor_sync(kAllLanes, sums.h, distance);
      sums.hz += __shfl_xor_sync(kAllLanes, sums.hz, distance);
    }
    if (live && me.pack == 0) q.frame_sums[(tile.b * p.x.time + t) * plan.strips + me.strip] = sums;
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) conv_backward_kernel(const Backward q) {
  const ConvParams& p = q.p.conv;
  const Plan& plan = q.plan;
  const Thread me(plan);
  const float bias = me.stage_parameters(p, plan);
  float* dy = me.n + plan.strip * plan.window_pitch;
  const int line = me.channel * plan.window_pitch, run = me.slot * kRun;
  bool first_tile = true;

  me.for_each_tile(p, plan, [&](const Tile& tile) {
    const int frames = clamp(tile.sample.frames - tile.start, 0, plan.tile);
    if (frames > 0) {
      if (q.p.grad_gate.data || q.p.grad_weight.data || q.frame_sums) {
        stage_input<T>(p, plan, me, tile);
      }
      stage_upstream<T>(q, me, tile, dy);
      __syncthreads();
    }
    if (frames > 0 || first_tile) {
      const float* own = dy + line + p.taps - 1 - p.left;
      add_parameter_gradients(q, me, own, me.n + line, frames, first_tile);
    }
    first_tile = false;
    if (frames > 0 && q.p.grad_gate.data) {
      float y[kRun] = {};
      convolve(p, plan, me, y);
      float* results = me.results + me.channel * plan.tile_pitch + run;
#pragma unroll
      for (int r = 0; r < kRun; ++r) results[r] *= y[r] + bias;
    }
    if (frames > 0 && q.dn.data) {
      float dn[kRun] = {};
      const float* last_tap = me.weights + me.channel * plan.tap_pitch + p.taps - 1;
      correlate<-1>(dn, last_tap, dy + line + run, p.taps);
      __syncthreads();  // dn takes the place of dy
#pragma unroll
      for (int r = 0; r < kRun; ++r) dy[line + run + r] = dn[r];
    }
    __syncthreads();
    store_gradients<T>(q, me, tile, dy);
    __syncthreads();
  });
}

}  // namespace

void conv_forward(const ConvForwardParams& p, Queue queue) {
  use_device(queue.device);
  if (p.conv.x.width == 0) return;
  if (p.conv.stats) norm_stats(p.conv, queue);
  const Plan plan(p.conv, 1, kForwardBlocks, kForwardBlocks);
  with_storage(p.conv.x.dtype, [&](auto element) {
    launch("convolution", conv_forward_kernel<decltype(element)>,
           {plan.strips * plan.groups, kThreads, plan.bytes(1)}, queue, Forward{p, plan});
  });
}

void conv_backward(const ConvBackwardParams& p, Queue queue,
                   const std::function<void*(int64_t)>& allocate) {
  use_device(queue.device);
  const Rows& x = p.conv.x;
  if (x.width == 0) return;
  const bool norm_parameters = p.grad_norm_weight.data || p.grad_norm_bias.data;
  const bool through_norm = p.conv.norm_weight.data && (p.grad_x.data || norm_parameters);
  const Plan plan(p.conv, 2, kBackwardBlocks, kMaxBackwardGroups);
  const int lines = p.grad_weight.data ? 1 + p.conv.taps : p.grad_bias.data ? 1 : 0;
  Backward q{p, plan, p.grad_x, nullptr, {nullptr, int(plan.groups), lines}};
  Partials norm{nullptr, norm_groups(x), norm_parameters ? 2 : 0};

  Arena arena{0};
  const auto lay_out = [&] {
    q.partials.data = arena.take<float>(plan.groups * lines * x.width);
    if (!through_norm) return;
    norm.data = arena.take<float>(norm.groups * 2 * x.width);
    q.frame_sums = arena.take<FrameSums>(x.batch * x.time * plan.strips);
    // On its way through the norm dn stays in float32, so that x's gradient is rounded only once.
    if (p.grad_x.data && x.dtype == Dtype::float32) return;
    float* data = arena.take<float>(x.batch * x.time * x.width);
    q.dn = {data, Dtype::float32, x.batch, x.time, x.width, x.time * x.width, x.width, 1};
  };
  lay_out();
  arena = {reinterpret_cast<uintptr_t>(allocate(arena.used))};
  lay_out();

  with_storage(x.dtype, [&](auto element) {
    launch("convolution gradient", conv_backward_kernel<decltype(element)>,
           {plan.strips * plan.groups, kThreads, plan.bytes(2)}, queue, q);
  });
  if (through_norm) norm_backward({p, q.dn, q.frame_sums, plan.strips, norm}, queue);
  add_partials(p, q.partials, norm, queue);
}

}  // namespace fastctc::cuda
