// The lattice primitive: CTC's forward-backward over each sample's label columns.
//
// A sweep is one block. Its thread i keeps in registers the i-th blank and the i-th label that it
// meets, so the backward sweep is the forward one on the reversed problem. With `before` the label
// of thread i - 1, which comes by shuffle,
//
//   blank' = (blank + before) * y[blank]
//   label' = (label + (label differs from before ? blank + before : blank)) * y[label]
//
// where y is the frame's probabilities relative to its likeliest column. The two sweeps run at the
// same time. The forward one stores its states, and the backward one its sums before the product
// with y. Their product is each state's share of the total, which a last kernel adds up by column.
//
// That takes 32 bytes a slot and frame, written once and read once, and y takes 8 a column and
// frame. So long inputs are cut into K segments of S frames, of which only two are held, in
// "windows". In turn r the forward sweep takes segment r and the backward one segment K - 1 - r,
// and both leave a checkpoint. Once they have met, two more blocks repeat the opposite sweeps of
// those segments from their checkpoints. That adds launches but changes no bit. Short inputs have
// K = 1.
//
// A sweep is serial in time, so its cost is the latency of a step: a shuffle and about 20 dependent
// operations. Barriers and loads are kept out of that. Values only move to higher threads, so each
// warp runs a round of kSteps steps behind the one before, and a barrier a round is enough. A
// round's loads start in the round before. A target longer than a block is swept a tile at a time.
#include <algorithm>

#include "cuda/common/launch.cuh"
#include "cuda/ctc/cell.cuh"
#include "cuda/ctc/reduce.cuh"

namespace fastctc::cuda {

struct alignas(16) Slot {
  Cell blank, label;
};

namespace {

constexpr int kSteps = 4;
constexpr int kMaxSweepThreads = 512;
constexpr int kFrameThreads = 128;  // of the kernels that give each frame a warp

struct Params : CtcLatticeParams, LatticeScratch {
  int turn, windows;
  bool keeps;  // whether this turn's states are stored

  __device__ const int32_t* places(int64_t b, Plane plane) const {
    return labels.places + (b * kPlanes + plane) * (labels.longest + 1);
  }
};

// This warp's frame.
struct Frame {
  int64_t held, b, t;  // `held` is its row in the windows
  int lane;
  bool counts;

  __device__ explicit Frame(const Params& p)
      : held((int64_t{blockIdx.x} * kFrameThreads + threadIdx.x) / kWarp),
        lane(threadIdx.x % kWarp) {
    const int64_t run = held / p.span;
    const bool second = run >= p.x.batch;
    b = second ? run - p.x.batch : run;
    t = held + ((second ? p.segments - 1 - p.turn : p.turn) - run) * p.span;
    counts = run < p.windows * p.x.batch && t < p.labels.frames[b];
  }
};

template <class T>
__global__ void __launch_bounds__(kFrameThreads) emissions_kernel(const Params p) {
  const Frame f(p);
  if (!f.counts) return;
  const T* x = row_at<T>(p.x, f.b, f.t);
  const int max_columns = int(p.labels.max_columns);
  const int32_t* columns = p.labels.columns + f.b * max_columns;
  // A segment has too few frames to hide the latency of these loads, so several go out together.
  const auto for_each_logit = [&](auto visit) {
    constexpr int kTogether = 4;
    for (int first = f.lane; first < max_columns; first += kTogether * kWarp) {
      float logits[kTogether];
#pragma unroll
      for (int k = 0; k < kTogether; ++k) {
        const int u = first + k * kWarp, label = u < max_columns ? columns[u] : -1;
        logits[k] = label >= 0 ? widen(x[label * p.x.stride_v]) : -INFINITY;
      }
#pragma unroll
      for (int k = 0; k < kTogether; ++k) {
        if (first + k * kWarp < max_columns) visit(first + k * kWarp, logits[k]);
      }
    }
  };
  float top = -INFINITY;
  // NaN counts as inf, which a maximum cannot lose.
  for_each_logit([&](int, float logit) { top = fmaxf(top, logit == logit ? logit : INFINITY); });
  top = warp_reduce(top, Max{});
  Cell* y = p.emissions + f.held * max_columns;
  for_each_logit([&](int u, float logit) { y[u] = exp_cell(logit, top); });
  if (f.lane != 0) return;
  const int64_t row = f.b * p.x.time + f.t;
  double offset = top;
  if (p.stats) {
    const float row_top = p.stats[2 * row], log_sum = p.stats[2 * row + 1];
    offset = log_sum == -INFINITY ? -INFINITY : offset - row_top - log_sum;
  }
  p.offsets[row] = top == INFINITY ? NAN : offset;
}

// This block's sweep over one segment. A sample's blocks are its forward and backward sweep, and
// then the two that repeat.
struct Sweep {
  int64_t b;
  int frames, size, steps;
  bool forward, leads, resumes;
  int64_t first_row;  // in the windows
  Slot *source, *sink;
  Cell* edge;

  __device__ explicit Sweep(const Params& p) {
    const int job = blockIdx.x / unsigned(p.x.batch), side = job % 2;
    b = blockIdx.x % unsigned(p.x.batch);
    frames = p.labels.frames[b], size = p.labels.sizes[b];
    forward = side == 0, leads = job < 2;
    const int passed = leads ? p.turn : p.segments - 1 - p.turn;  // the segments behind it
    const int segment = forward ? passed : p.segments - 1 - passed;
    const int64_t run = segment == p.turn ? b : p.x.batch + b;
    resumes = passed > 0;
    steps = clamp(frames - segment * p.span, 0, p.span);
    first_row = run * p.span + (forward ? 0 : max(steps - 1, 0));
    // No sweep is repeated beyond the middle, so from there on one checkpoint is overwritten.
    const int middle = p.segments / 2;
    Slot* checkpoints = p.checkpoints + (2 * b + side) * (middle + 1) * p.slots;
    source = checkpoints + min(passed, middle) * p.slots;
    sink = checkpoints + min(passed + 1, middle) * p.slots;
    edge = p.edges + (2 * run + side) * p.span;
  }
};

struct alignas(16) Mailbox {
  Cell labels[kSteps];
};

// Takes one tile of a sweep's slots through its segment. Threads beyond the target compute on the
// blank's y, which nothing reads, so that no load needs a predicate of its own.
//
// Whatever is loaded before the loop must also be used before it. Otherwise ptxas has its first use
// wait on the same scoreboard as the prefetch, and every round pays a full memory latency.
template <bool forward>
__device__ __forceinline__ void sweep_tile(const Params& p, const Sweep& s, int first_slot) {
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int slot = first_slot + threadIdx.x, direction = forward ? 1 : -1;
  const bool has_blank = slot <= s.size, has_label = slot < s.size;
  const int position = forward ? slot + 1 : s.size - slot;
  const int32_t* column_of = p.places(s.b, kColumnOfPosition);
  const int column = has_label ? column_of[position] : 0;
  const bool skip = has_label && slot > 0 && column != column_of[position - direction];

  Slot state = {slot == 0 ? Cell{1.0f, 0} : zero_cell(), zero_cell()};
  if (s.resumes && has_blank) {
    const Slot saved = s.source[slot];
    state = {normalise(saved.blank), normalise(saved.label)};  // normal already: their early use
  }

  const Cell* y = p.emissions + s.first_row * p.labels.max_columns;
  const int y_stride = direction * int(p.labels.max_columns);
  const auto load = [&] {
    const Slot emitted = {y[0], y[column]};
    y += y_stride;
    return emitted;
  };

  const bool stores = p.keeps && has_blank;
  Slot* stored = p.states + (2 * s.first_row + !forward) * p.slots + slot;
  const int state_stride = direction * 2 * int(p.slots);
  const auto step = [&](Cell posted, Slot emitted) {
    const Cell shuffled = from_lane_before(state.label);
    const Cell both = add<1>(lane == 0 ? posted : shuffled, state.blank);
    const Cell sum = add<32>(state.label, skip ? both : state.blank);
    state = {multiply(both, emitted.blank), multiply(sum, emitted.label)};
    if (stores) *stored = forward ? state : Slot{both, sum};
    stored += state_stride;
  };

  // Warp w finds the labels before its first lane in one of its two mailboxes, which take turns.
  // Warp 0 fills its own from `edge`, which the last warp overwrites for the next tile, after a
  // barrier.
  Mailbox* mailboxes = shared<Mailbox>();
  const Cell* inflow = s.edge + lane;
  Cell* outflow = s.edge;
  const bool receives = threadIdx.x < kSteps && first_slot > 0;
  const bool sends = threadIdx.x == blockDim.x - 1 && has_label;
  const int busy_warps = min(warps, (s.size - first_slot) / kWarp + 1);
  const int full_rounds = s.steps / kSteps;
  const unsigned own_rounds = warp < busy_warps ? full_rounds : 0;

  Slot now[kSteps] = {}, next[kSteps] = {};
  Cell received = zero_cell();
  int box = 2 * warp, own = -1 - warp;  // `own` counts this warp's rounds
  for (int left = full_rounds + busy_warps; left > 0; --left, ++own, box ^= 1) {
    if (unsigned(own + 1) < own_rounds) {
#pragma unroll
      for (int k = 0; k < kSteps; ++k) next[k] = load();
      if (receives) received = *inflow;
      inflow += kSteps;
    }
    if (unsigned(own) < own_rounds) {
      const Mailbox posted = mailboxes[box];
      Mailbox sent;
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        sent.labels[k] = state.label;
        step(posted.labels[k], now[k]);
      }
      if (lane == kWarp - 1) mailboxes[(box ^ 1) + 2] = sent;
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        if (sends) outflow[k] = sent.labels[k];
      }
      outflow += kSteps;
    }
    if (threadIdx.x < kSteps) mailboxes[box ^ 1].labels[lane] = received;
#pragma unroll
    for (int k = 0; k < kSteps; ++k) now[k] = next[k];
    __syncthreads();
  }

  // The steps that fill no round are taken by all warps together.
#pragma unroll
  for (int k = 0; k < kSteps - 1; ++k) {
    if (k >= s.steps % kSteps) break;
    const Slot emitted = load();
    if (threadIdx.x == 0) mailboxes[0].labels[k] = load_if(receives, inflow + k);
    if (lane == kWarp - 1) mailboxes[2 * warp + 2].labels[k] = state.label;
    __syncthreads();
    if (sends) outflow[k] = state.label;
    step(mailboxes[2 * warp].labels[k], emitted);
  }
  if (s.leads && has_blank) s.sink[slot] = state;
  __syncthreads();  // other threads read this tile's edge and the last states, and reuse mailboxes
}

__global__ void __launch_bounds__(kMaxSweepThreads, 1) sweep_kernel(const Params p) {
  const Sweep s(p);
  const bool possible = s.size >= 0 && s.size <= s.frames;
  for (int first_slot = 0; possible && first_slot <= s.size; first_slot += blockDim.x) {
    s.forward ? sweep_tile<true>(p, s, first_slot) : sweep_tile<false>(p, s, first_slot);
  }
  if (!s.forward || !s.leads || p.turn != p.segments - 1) return;

  double offset = 0;
  for (int t = threadIdx.x; t < s.frames; t += blockDim.x) offset += p.offsets[s.b * p.x.time + t];
  offset = block_reduce(offset, Sum{});
  if (threadIdx.x != 0) return;
  const Cell blank = possible ? s.sink[s.size].blank : zero_cell();
  const Cell label = possible && s.size > 0 ? s.sink[s.size - 1].label : zero_cell();
  const Cell total = normalise(add<1>(label, blank));
  const double log_total = total.exponent < kImpossible
                               ? -INFINITY
                               : log(double(total.mantissa)) + total.exponent * kLn2;
  p.nll[s.b] = s.size < 0 ? NAN : 0.0 - log_total - offset;
}

struct PosteriorParams : Params {
  CtcForwardParams call;
};

// The last block has no frames. In the last turn it makes the reduction, which saves a launch.
__global__ void __launch_bounds__(kFrameThreads) posterior_kernel(const PosteriorParams p) {
  if (blockIdx.x == gridDim.x - 1 && threadIdx.x < kWarp && p.turn == p.segments - 1) {
    return reduce(p.call, p.labels, p.nll);
  }
  const Frame f(p);
  if (!f.counts) return;
  const int size = p.labels.sizes[f.b];
  if (size < 0 || size > p.labels.frames[f.b]) return;
  const Slot *forward = p.states + f.held * 2 * p.slots, *backward = forward + p.slots;
  const auto label_share = [&](int i) {
    return multiply(forward[i].label, backward[size - 1 - i].label);
  };
  Cell blanks = zero_cell(), labels = zero_cell();
#pragma unroll 4
  for (int i = f.lane; i <= size; i += kWarp) {
    blanks = normalise(add<1>(blanks, multiply(forward[i].blank, backward[size - i].blank)));
    labels = normalise(add<1>(labels, i < size ? label_share(i) : zero_cell()));
  }
  const int32_t unit =
      warp_reduce(max(blanks.exponent, labels.exponent), [](int a, int b) { return max(a, b); });
  const float blank = warp_reduce(to_float(blanks, unit), Sum{});
  // Dividing by the frame's own sum, not the total, removes the rounding drift of the sweeps.
  const float whole = blank + warp_reduce(to_float(labels, unit), Sum{});

  const int64_t max_columns = p.labels.max_columns;
  const int32_t* columns = p.labels.columns + f.b * max_columns;
  const int32_t* next = p.places(f.b, kNextPosition);
  for (int u = f.lane; u < max_columns && columns[u] >= 0; u += kWarp) {
    float mass = 0;
    for (int at = p.places(f.b, kFirstPositionOfColumn)[u]; at >= 0; at = next[at]) {
      mass += at == 0 ? blank : to_float(label_share(at - 1), unit);
    }
    p.posterior[(f.b * p.x.time + f.t) * max_columns + u] = mass / whole;
  }
}

}  // namespace

LatticeScratch::LatticeScratch(const CtcLatticeParams& p, int segment_frames, Arena& arena) {
  const int64_t batch = p.x.batch, time = p.x.time, columns = p.labels.max_columns;
  slots = clamp<int64_t>(p.labels.longest, 0, time) + 1;
  const int64_t kept = p.posterior ? slots : 0;
  span = segment_frames;
  segments = std::max(int(ceil_div(time, span)), 1);
  const int64_t rows = std::min(segments, 2) * batch * span;
  offsets = arena.take<double>(batch * time);
  emissions = arena.take<Cell>(rows * columns);
  states = arena.take<Slot>(rows * 2 * kept);
  edges = arena.take<Cell>(2 * rows);
  checkpoints = arena.take<Slot>(batch * 2 * (segments / 2 + 1) * slots);
}

void ctc_lattice(const CtcForwardParams& call, const CtcLatticeParams& lattice,
                 const LatticeScratch& scratch, Queue queue) {
  const int64_t batch = lattice.x.batch;
  // Without samples there is no memory to point to, and the call is made to load the kernels.
  const bool with_posterior = lattice.posterior || batch == 0;
  const int sides = with_posterior ? 2 : 1;
  const int warps =
      int(std::min<int64_t>(ceil_div(scratch.slots, kWarp), kMaxSweepThreads / kWarp));
  const size_t bytes = std::max(2 * (warps + 1) * sizeof(Mailbox), kReduceBytes);

  for (int turn = 0; turn < scratch.segments; ++turn) {
    // How far the sweeps have passed each other.
    const int beyond = 2 * turn + 1 - scratch.segments;
    const Params p{lattice, scratch, turn, beyond ? sides : 1, with_posterior && beyond >= 0};
    const Shape by_frames{ceil_div(p.windows * batch * p.span, kFrameThreads / kWarp),
                          kFrameThreads};
    with_element(p.x.dtype, [&](auto element) {
      launch("emissions", emissions_kernel<decltype(element)>, by_frames, queue, p);
    });
    const int jobs = p.keeps ? 2 * p.windows : sides;
    launch("sweep", sweep_kernel, {jobs * batch, warps * kWarp, bytes}, queue, p);
    if (!p.keeps) continue;
    const int64_t blocks = lattice.posterior ? by_frames.blocks + 1 : 0;
    launch("posterior", posterior_kernel, {blocks, kFrameThreads}, queue, PosteriorParams{p, call});
  }
}

}  // namespace fastctc::cuda
