// The convolution for K up to 4 and no norm, which is bound by memory. launchers.cuh and gates.cuh
// have the derivation.
//
// A thread walks a pack of channels along a run of frames, a few frames at a time, while the next
// few arrive. It holds a window of n in registers, from which it computes y. In backward it then
// computes dy, and adds that to a like window of dn, whose oldest frames are then complete. So each
// tensor is read or written once, but for the few frames at either end of a run.
//
// Every kernel has four taps, of which the first 4 - K never count. Nor does a tap whose frame is
// padding, or in another document. That is a condition and not a factor of zero, so NaN stays put.
#include "cuda/conv/gates.cuh"
#include "cuda/conv/window.cuh"

namespace fastctc::cuda {
namespace {

using G = Tiling<128, 128, 16>;  // of which only the lines and the packs matter here
constexpr int kTaps = kShortTaps, kHalo = kTaps - 1;
constexpr int kRuns = G::kStep;  // in a tile
constexpr int kShortestRun = 16, kLongestRun = 128;
constexpr int64_t kBlocks = 512;  // runs are cut shorter until there are this many

// The frames that a thread takes at a time.
template <class T, bool Gated>
constexpr int kSteps = (Gated ? 4 : 8) / sizeof(T);

// A block first works out a byte for each frame of its tile, and for a margin on either side. Bit k
// says that tap k counts in the frame's result.
enum Mark : unsigned { kShown = 1 << kTaps, kLive = 2 << kTaps };  // it has a result; its x counts
constexpr int kMargin = 2 * kTaps;

// Shared memory has a line for each tap and for the bias, and the marks. In backward each row then
// has lines of its own, since registers are too few: its sums, and with `add_x` the last of dy.
constexpr int kSums = kTaps + 1, kOwnLines = kSums + kTaps;
constexpr size_t kForwardBytes = G::line_bytes(kSums) + kRuns * kLongestRun + 2 * kMargin;
constexpr size_t kBackwardBytes = kForwardBytes + G::line_bytes(kRuns * kOwnLines);
static_assert(kBackwardBytes <= kUsualShared);
static_assert(kForwardBytes % sizeof(HalfPack) == 0 && G::kThreads == G::kStrip);

// Blocks are strips times groups, and the batch's tiles go round the groups.
struct Runs {
  int64_t strips, tiles_per_sample, tiles, groups;
  int length = 1;

  explicit Runs(const Rows& x) : strips(ceil_div(x.width, G::kStrip)) {
    const int64_t even = x.batch * x.time * strips / (kRuns * kBlocks);
    tiles_per_sample = ceil_div(x.time, kRuns * clamp<int64_t>(even, kShortestRun, kLongestRun));
    if (x.time > 0) length = ceil_div(x.time, kRuns * tiles_per_sample);
    tiles = x.batch * tiles_per_sample;
    groups = tiles > 0 ? ceil_div(tiles, ceil_div(tiles, Partials::kMaxGroups)) : 0;
  }

  template <class Params>
  void launch(const char* name, void (*kernel)(Params), size_t bytes, Queue queue,
              const Params& params) const {
    cuda::launch(name, kernel, {strips * groups, G::kThreads, bytes}, queue, params);
  }
};

// A thread's frames [first, end) of a sample.
struct Run : Sample {
  int first, end;
  const uint8_t* marks;  // from the first's on

  __device__ unsigned mark(int t) const { return marks[t - first]; }
  __device__ bool owns(int t) const { return unsigned(t - first) < unsigned(end - first); }
};

struct Walker : Lines<G> {
  const Gating& from;
  const ConvParams& p;
  int strip, group, row;
  int lag, right;  // the window for frame t is from t - lag to t + right
  int64_t c;
  float* taps;
  uint8_t* marks;

  // `for_each_run` has the barrier.
  __device__ __forceinline__ Walker(const Gating& from, const Runs& runs) : from(from), p(from.p) {
    strip = blockIdx.x % unsigned(runs.strips), group = blockIdx.x / unsigned(runs.strips);
    right = p.taps - 1 - p.left, lag = kHalo - right;
    const int channel = threadIdx.x % G::kPacks * kChannels;
    row = threadIdx.x / G::kPacks, pack = held(G::position(channel));
    c = int64_t{strip} * G::kStrip + channel;
    taps = shared<float>(), marks = reinterpret_cast<uint8_t*>(line(taps, kSums));

    const int64_t own = int64_t{strip} * G::kStrip + threadIdx.x;
    float* to = taps + G::position(threadIdx.x);
    const bool exists = own < p.x.width;
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      const int tap = k - (kTaps - p.taps);
      *line(to, k) =
          read(p.weight, own * p.taps + tap, exists && tap >= 0) + (p.residual && k == lag);
    }
    *line(to, kTaps) = read(p.bias, own, exists);
  }

  __device__ __forceinline__ unsigned mark(const Sample& sample, int t) const {
    if (unsigned(t) >= unsigned(from.shown(sample.frames))) return 0;
    int low = max(t - p.left, -from.early(sample.frames)), high = min(t + right, sample.frames - 1);
    if (p.seq_idx) {
      const int64_t* at = p.seq_idx + sample.b * p.x.time + t;
      const int64_t index = *at;
      const int before = t - low, after = high - t;
#pragma unroll
      for (int i = kHalo; i > 0; --i) {
        if (i <= before && at[-i] != index) low = t - i + 1;
        if (i <= after && at[i] != index) high = t + i - 1;
      }
      if (index < 0) return 0;
    }
    const unsigned counting = low > high ? 0 : (2u << (high - t + lag)) - (1u << (low - t + lag));
    return counting | kShown | (t < sample.frames ? unsigned{kLive} : 0);
  }

  // There is a barrier before each visit, and one after.
  template <class F>
  __device__ __forceinline__ void for_each_run(const Runs& runs, F visit) const {
    for (int64_t tile = group; tile < runs.tiles; tile += runs.groups) {
      const Sample sample(p, tile / runs.tiles_per_sample);
      const int start = int(tile - sample.b * runs.tiles_per_sample) * kRuns * runs.length;
#pragma unroll 1
      for (int i = threadIdx.x; i < kRuns * runs.length + 2 * kMargin; i += G::kThreads) {
        marks[i] = mark(sample, start - kMargin + i);
      }
      __syncthreads();
      const int first = start + row * runs.length, end = min(first + runs.length, int(p.x.time));
      if (first < end && c < p.x.width)
        visit(Run{sample, first, end, marks + kMargin + (first - start)});
      __syncthreads();
    }
  }

  // Moves a window on by Steps frames, and returns those, which are yet to be set.
  template <int Size, int Steps = Size - kHalo>
  static __device__ __forceinline__ auto slide(Values (&window)[Size]) -> Values (&)[Steps] {
    for_each_element<kHalo>([&](int f, int j) { window[f][j] = window[f + Steps][j]; });
    return reinterpret_cast<Values(&)[Steps]>(window[kHalo]);
  }

  // Takes in the frames of n from t on.
  template <bool Gated, class T, int Steps>
  __device__ __forceinline__ void take(const Run& run, int t, const GatedPacks<T, Steps>& x,
                                       Values (&n)[kHalo + Steps]) const {
    gate_input<Gated>(p, x, slide(n));
    if (t >= 0 || !p.initial_state.data) return;
#pragma unroll
    for (int f = 0; f < Steps; ++f) {
      if (t + f < 0 && t + f >= -p.left) read_state<T>(p, run.b, t + f, c, n[kHalo + f]);
    }
  }

  // Calls add(f, k, j, w) for each channel j of each tap k that counts in frame f. Registers are
  // too few to hold the taps, so their place is hidden from the compiler.
  template <int Steps, class F>
  __device__ __forceinline__ void for_each_tap(const unsigned (&marks)[Steps], F add) const {
    float* lines = taps + held(0);
#pragma unroll
    for (int k = 0; k < kTaps; ++k) {
      Values w;
      get(lines, k, w);
#pragma unroll
      for (int f = 0; f < Steps; ++f) {
        if (marks[f] >> k & 1) for_each_element<1>([&](int, int j) { add(f, k, j, w[j]); });
      }
    }
  }

  // y from frame t on, and those frames' marks.
  template <bool Gated, class T, int Steps>
  __device__ __forceinline__ void convolve(const Run& run, Frames<1, Steps> frames,
                                           const Column<T>& x, const Values (&n)[kHalo + Steps],
                                           unsigned (&marks)[Steps], Values (&y)[Steps]) const {
    Values bias;
    get(taps + held(0), kTaps, bias);
    for_each_element<Steps>([&](int f, int j) { y[f][j] = bias[j] * run.factor; });
#pragma unroll
    for (int f = 0; f < Steps; ++f) marks[f] = run.mark(frames[f]);
    for_each_tap(marks, [&](int f, int k, int j, float w) { y[f][j] += w * n[f + k][j]; });
    if (Gated && from.add_x) add(x, frames, y);
  }
};

// Writes those frames from t on that are the run's, with zeros where a mark lacks `wanted`.
template <class T, int Steps>
__device__ __forceinline__ void write(const Column<T>& to, const Run& run, int t, Mark wanted,
                                      const Values (&values)[Steps]) {
  Pack<T> packs[Steps];
  round_to(to.rows.dtype, values, packs);
#pragma unroll
  for (int f = 0; f < Steps; ++f) {
    if (run.owns(t + f)) to.store(t + f, run.mark(t + f) & wanted ? packs[f] : Pack<T>{});
  }
}

struct Forward {
  Gating from;
  Runs runs;
  PackedRows out;
  int64_t* lengths_copy;
};

template <class T, bool Gated>
__global__ void __launch_bounds__(G::kThreads, 3) short_forward_kernel(const Forward q) {
  constexpr int kCount = kSteps<T, Gated>;
  using Some = Frames<1, kCount>;
  const ConvParams& p = q.from.p;
  const Walker me(q.from, q.runs);
  copy_lengths<G::kThreads>(p, q.lengths_copy);

  me.for_each_run(q.runs, [&](const Run& run) {
    const GatedColumn<T, Gated> input(q.from.x, q.from.input_gate, run.b, me.c);
    const Column<T> gate(q.from.gate, run.b, me.c), out(q.out, run.b, me.c);
    const int frames = min(run.frames, run.end + me.right);
    Values n[kHalo + kCount] = {};
    int t = run.first - kTaps;  // the first steps only fill the window
    auto x = input.fetch(Some{t + me.right, frames});
#pragma unroll 1
    for (; t < run.end; t += kCount) {
      me.take<Gated>(run, t + me.right, x, n);
      x = input.fetch(Some{t + kCount + me.right, frames});
      if (t < run.first) continue;
      Pack<T> gates[kCount];
      if constexpr (Gated) gate.load(Some{t, frames}, gates);
      unsigned marks[kCount];
      Values y[kCount];
      me.convolve<Gated>(run, Some{t, frames}, input.values, n, marks, y);
      gate_output<Gated>(p, gates, y);
      write(out, run, t, kShown, y);
    }
  });
}

struct Backward {
  Gating from;
  Runs runs;
  PackedRows grad_x, grad_gate, grad_input_gate;
  Rows grad_state;
  Partials partials;
};

// Adds the frames from t on to the sums of each tap, and then of the bias.
template <int Steps>
__device__ __forceinline__ void add_sums(const Walker& me, const Run& run, int t,
                                         const unsigned (&marks)[Steps],
                                         const Values (&n)[kHalo + Steps],
                                         const Values (&dy)[Steps], float* lines) {
  static_assert(kShown == 1 << (kSums - 1));
#pragma unroll
  for (int k = 0; k < kSums; ++k) {
    Values sums;
    me.get(lines, k, sums);
#pragma unroll
    for (int f = 0; f < Steps; ++f) {
      if (!((run.owns(t + f) ? marks[f] : 0) >> k & 1)) continue;
      for_each_element<1>(
          [&](int, int j) { sums[j] += k < kTaps ? dy[f][j] * n[f + k][j] : dy[f][j]; });
    }
    me.put(lines, k, sums);
  }
}

// `lines` are the first row's.
__device__ __forceinline__ void write_partials(const Partials& partials, const Walker& me,
                                               float* lines) {
  const int64_t width = me.p.x.width, c = int64_t{me.strip} * G::kStrip + threadIdx.x;
  if (c >= width) return;
#pragma unroll 1
  for (int k = kTaps - me.p.taps; k < kSums; ++k) {
    const int line = k == kTaps ? Partials::kBias : Partials::kFirstTap + k - (kTaps - me.p.taps);
    float sum = 0;
#pragma unroll
    for (int row = 0; row < kRuns; ++row) {
      sum += me.line(lines, row * kOwnLines + k)[G::position(threadIdx.x)];
    }
    if (line < partials.lines)
      partials.data[(int64_t{me.group} * partials.lines + line) * width + c] = sum;
  }
}

template <class T, bool Gated>
__global__ void __launch_bounds__(G::kThreads, 2) short_backward_kernel(const Backward q) {
  constexpr int kCount = kSteps<T, Gated>;
  using Some = Frames<1, kCount>;
  const ConvParams& p = q.from.p;
  const Walker me(q.from, q.runs);
  float* lines = reinterpret_cast<float*>(shared<char>() + kForwardBytes);
  float* own = me.line(lines, me.row * kOwnLines);
#pragma unroll
  for (int k = 0; k < kSums; ++k) me.put(own, k, Values{});

  me.for_each_run(q.runs, [&](const Run& run) {
    const GatedColumn<T, Gated> input(q.from.x, q.from.input_gate, run.b, me.c);
    const GatedColumn<T, Gated> output(q.from.upstream, q.from.gate, run.b, me.c);
    const Column<T> grad_x(q.grad_x, run.b, me.c);
    const auto column = [&](const PackedRows& rows) { return Column<T>(rows, run.b, me.c); };
    const int start = run.first - me.right, end = run.end + me.lag;
    const int frames = min(run.frames, end + me.right), shown = min(q.from.shown(run.frames), end);
    Values n[kHalo + kCount] = {}, dn[kHalo + kCount] = {};
    int t = start - kTaps;  // the first steps only fill the window
    auto x = input.fetch(Some{t + me.right, frames});
    GatedPacks<T, kCount> d{};
#pragma unroll 1
    for (; t < end; t += kCount) {
      me.take<Gated>(run, t + me.right, x, n);
      x = input.fetch(Some{t + kCount + me.right, frames});
      if (t < start) {
        if (t + kCount == start) d = output.fetch(Some{start, shown});
        continue;
      }
      unsigned marks[kCount];
      Values y[kCount], dy[kCount];
      me.convolve<Gated>(run, Some{t, frames}, input.values, n, marks, y);
      through_output<Gated>(p, d, run.factor, y, dy);
      d = output.fetch(Some{t + kCount, shown});
      if (Gated && q.grad_gate.data) write(column(q.grad_gate), run, t, kShown, y);

      if (q.partials.lines > 0) add_sums(me, run, t, marks, n, dy, own);
      auto& fresh = me.slide(dn);
      for_each_element<kCount>([&](int f, int j) { fresh[f][j] = 0; });
      me.for_each_tap(marks, [&](int f, int k, int j, float w) { dn[f + k][j] += w * dy[f][j]; });

      const int done = t - me.lag;
      auto& dx = reinterpret_cast<Values(&)[kCount]>(dn);
      if (done < 0 && run.first == 0 && q.grad_state.data && run.frames > 0) {
#pragma unroll
        for (int f = 0; f < kCount; ++f) {
          if (done + f < 0 && done + f >= -p.left)
            write_state<T>(q.grad_state, run.b, done + f, me.c, dx[f]);
        }
      }
      if (Gated && p.input_gate.data) {  // these frames were read just now, so they are in cache
        Values unused[kCount], by_x[kCount], by_gate[kCount];
        gate_input(p, input.fetch(Some{done, frames}), unused, by_x, by_gate);
        multiply(by_gate, dx), multiply(dx, by_x);
        if (q.grad_input_gate.data) write(column(q.grad_input_gate), run, done, kLive, by_gate);
      }
      if (Gated && q.from.add_x) {
#pragma unroll
        for (int f = 0; f < kCount; ++f) {
          me.put(own, kSums + ((t + f) & kHalo), dy[f]);
          me.get(own, kSums + ((done + f) & kHalo), dy[f]);
          for_each_element<1>([&](int, int j) { dx[f][j] += dy[f][j]; });
        }
      }
      if (q.grad_x.data) write(grad_x, run, done, kLive, dx);
    }
  });
  if (q.partials.lines > 0) write_partials(q.partials, me, lines);
}

// Calls f with an element of the storage, and whether there is any gate.
template <class F>
void with_variant(const ConvParams& p, F f) {
  with_storage(p.x.dtype, [&](auto element) {
    p.gate.data || p.input_gate.data ? f(element, std::true_type{}) : f(element, std::false_type{});
  });
}

}  // namespace

void short_forward(const ConvForwardParams& p, Queue queue) {
  const Forward q{{p.conv, Rows{}}, Runs(p.conv.x), p.out, p.lengths_copy};
  with_variant(p.conv, [&](auto element, auto gated) {
    q.runs.launch("short convolution", short_forward_kernel<decltype(element), gated.value>,
                  kForwardBytes, queue, q);
  });
}

void short_backward(const ConvBackwardParams& p, Queue queue, const Allocate& allocate) {
  const Runs runs(p.conv.x);
  Backward q{
      {p.conv, p.upstream}, runs, p.grad_x, p.grad_gate, p.grad_input_gate, p.grad_initial_state,
      {p, runs.groups}};
  with_scratch(allocate, [&](Arena& arena) { q.partials.take(arena, p.conv.x.width); });
  with_variant(p.conv, [&](auto element, auto gated) {
    runs.launch("short convolution gradient", short_backward_kernel<decltype(element), gated.value>,
                kBackwardBytes, queue, q);
  });
  add_partials(p, q.partials, queue);
}

}  // namespace fastctc::cuda
