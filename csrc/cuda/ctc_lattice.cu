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
// same time. The first launch takes each to the middle and stores its states. In the second each
// crosses the other's half, and multiplies the states there by its own sums before the product with
// y. That is each state's share of the total, which a last kernel adds up by column.
//
// A sweep is serial in time, so its cost is the latency of a step: a shuffle and about 20 dependent
// operations. Barriers and loads are kept out of that. Values only move to higher threads, so each
// warp runs a round of kSteps steps behind the one before, and a barrier a round is enough. A
// round's loads start in the round before. A target longer than a block is swept a tile at a time.
//
// The states take 16 bytes a slot and frame, and are written twice and read twice.
#include <algorithm>

#include "cuda/cell.cuh"
#include "cuda/launch.cuh"

namespace fastctc::cuda {
namespace {

constexpr int kSteps = 4;
constexpr int kMaxSweepThreads = 512;
constexpr int kFrameThreads = 128;  // of the kernels that give each frame a warp

enum class Part { whole, first_half, second_half };

struct Params : CtcLatticeParams, LatticeScratch {
  __device__ const int32_t* places(int64_t b, Plane plane) const {
    return labels.places + (b * kPlanes + plane) * (labels.longest + 1);
  }
};

// This warp's frame.
struct Frame {
  int64_t row, b, t;
  int lane;
  bool counts;

  __device__ explicit Frame(const Params& p)
      : row((int64_t{blockIdx.x} * kFrameThreads + threadIdx.x) / kWarp),
        b(row / p.x.time),
        t(row % p.x.time),
        lane(threadIdx.x % kWarp),
        counts(b < p.x.batch && t < p.labels.frames[b]) {}
};

template <class T>
__global__ void __launch_bounds__(kFrameThreads) emissions_kernel(const Params p) {
  const Frame f(p);
  if (!f.counts) return;
  const T* x = row_at<T>(p.x, f.b, f.t);
  const int64_t max_columns = p.labels.max_columns;
  const int32_t* columns = p.labels.columns + f.b * max_columns;
  float top = -INFINITY;
  for (int u = f.lane; u < max_columns && columns[u] >= 0; u += kWarp) {
    const float logit = widen(x[columns[u] * p.x.stride_v]);
    top = fmaxf(top, logit == logit ? logit : INFINITY);  // a maximum would lose NaN
  }
  top = warp_reduce(top, Max{});
  for (int u = f.lane; u < max_columns && columns[u] >= 0; u += kWarp) {
    p.emissions[f.row * max_columns + u] = exp_cell(widen(x[columns[u] * p.x.stride_v]), top);
  }
  if (f.lane != 0) return;
  double offset = top;
  if (p.stats) {
    const float row_top = p.stats[2 * f.row], log_sum = p.stats[2 * f.row + 1];
    offset = log_sum == -INFINITY ? -INFINITY : offset - row_top - log_sum;
  }
  p.offsets[f.row] = top == INFINITY ? NAN : offset;
}

// What a thread loads for one step.
struct Inputs {
  Cell y_blank, y_label;
  Cell other_blank, other_label;  // in the second half
};

// Takes one tile of a sweep's slots through its part of the frames.
//
// Whatever is loaded before the loop must also be used before it. Otherwise ptxas has its first use
// wait on the same scoreboard as the prefetch, and every round pays a full memory latency.
template <Part part>
__device__ __forceinline__ void sweep_tile(const Params& p, int64_t b, int side, int first_slot,
                                           int frames, int size) {
  const int half = (frames + side) / 2;
  const int begin = part == Part::second_half ? half : 0;
  const int end = part == Part::first_half ? half : frames;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
  const int slot = first_slot + threadIdx.x, direction = side == 0 ? 1 : -1;
  const bool has_blank = slot <= size, has_label = slot < size;
  const int position = side == 0 ? slot + 1 : size - slot;
  const int blank_at = side == 0 ? slot : size - slot, label_at = int(p.slots) + position;
  const int32_t* column_of = p.places(b, kColumnOfPosition);
  const int column = has_label ? column_of[position] : 0;
  const bool skip = has_label && slot > 0 && column != column_of[position - direction];
  const int64_t first_row = b * p.x.time + (side == 0 ? 0 : frames - 1);
  const Cell* first_y = p.emissions + first_row * p.labels.max_columns;
  Cell* first_states = p.states + first_row * 2 * p.slots;
  const int y_stride = direction * int(p.labels.max_columns);
  const int state_stride = direction * 2 * int(p.slots);

  Cell* carry = p.carry + (2 * b + side) * 2 * p.slots + slot;
  Cell blank = slot == 0 ? Cell{1.0f, 0} : zero_cell(), label = zero_cell();
  if (part == Part::second_half) {
    blank = normalise(load_if(has_blank, carry));  // normal already: this is their early use
    label = normalise(load_if(has_blank, carry + p.slots));
  }

  // Warp w finds the labels before its first lane in mailbox w. Warp 0 fills its own from `edge`,
  // which the last warp overwrites for the next tile, rounds later.
  const auto mailbox = [&](int round, int w) {
    return shared<Cell>() + ((round & 1) * (warps + 1) + w) * kSteps;
  };
  Cell* edge = p.edges + (2 * b + side) * p.x.time;
  const bool feeds_next_tile = threadIdx.x == blockDim.x - 1 && has_label;
  const int busy_warps = min(warps, (size - first_slot) / kWarp + 1);
  const int rounds = int(ceil_div(end - begin, kSteps)) + busy_warps - 1;

  Inputs now[kSteps] = {};
  const auto play = [&](int round) {
    const int first = begin + (round - warp) * kSteps;
    const auto is_due = [&](int step) { return step >= begin && step < end; };
    Inputs next[kSteps];
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      const int step = first + kSteps + k;
      const Cell* y = first_y + int64_t{step} * y_stride;
      next[k].y_blank = load_if(is_due(step), y);
      next[k].y_label = load_if(is_due(step) && has_label, y + column);
      if (part == Part::second_half) {
        const Cell* states = first_states + int64_t{step} * state_stride;
        next[k].other_blank = load_if(is_due(step) && has_blank, states + blank_at);
        next[k].other_label = load_if(is_due(step) && has_label, states + label_at);
      }
    }
    const int edge_step = first + kSteps + threadIdx.x;
    const Cell inflow =
        load_if(threadIdx.x < kSteps && first_slot > 0 && edge_step < end, edge + edge_step);

#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      const int step = first + k;
      if (!is_due(step)) break;
      const Cell posted = mailbox(round, warp)[k], shuffled = from_lane_before(label);
      if (lane == kWarp - 1) mailbox(round + 1, warp + 1)[k] = label;
      if (feeds_next_tile) edge[step] = label;
      const Cell both = add<1>(lane == 0 ? posted : shuffled, blank);
      const Cell sum = add<32>(label, skip ? both : blank);
      blank = multiply(both, now[k].y_blank);
      label = multiply(sum, now[k].y_label);
      if (part != Part::whole) {
        const bool share = part == Part::second_half;
        Cell* states = first_states + int64_t{step} * state_stride;
        if (has_blank) states[blank_at] = share ? multiply(both, now[k].other_blank) : blank;
        if (has_label) states[label_at] = share ? multiply(sum, now[k].other_label) : label;
      }
    }

    if (threadIdx.x < kSteps) mailbox(round + 1, 0)[threadIdx.x] = inflow;
#pragma unroll
    for (int k = 0; k < kSteps; ++k) now[k] = next[k];
  };
  for (int round = -1; round < rounds; ++round) {
    if (warp < busy_warps) play(round);
    __syncthreads();
  }
  if (has_blank) {
    carry[0] = blank;
    carry[p.slots] = label;
  }
}

template <Part part>
__global__ void __launch_bounds__(kMaxSweepThreads, 1) sweep_kernel(const Params p) {
  constexpr int kSides = part == Part::whole ? 1 : 2;
  const int64_t b = blockIdx.x / kSides;
  const int side = blockIdx.x % kSides;
  const int frames = p.labels.frames[b], size = p.labels.sizes[b];
  const bool possible = size >= 0 && size <= frames;
  for (int first_slot = 0; possible && first_slot <= size; first_slot += blockDim.x) {
    sweep_tile<part>(p, b, side, first_slot, frames, size);
  }
  if (part == Part::first_half || side != 0) return;

  double offset = 0;
  for (int t = threadIdx.x; t < frames; t += blockDim.x) offset += p.offsets[b * p.x.time + t];
  offset = block_reduce(offset, Sum{});  // after its barrier, `carry` is complete
  if (threadIdx.x != 0) return;
  const Cell* carry = p.carry + 2 * b * 2 * p.slots;
  const Cell total = normalise(add<1>(load_if(possible && size > 0, carry + p.slots + size - 1),
                                      load_if(possible, carry + size)));
  const double log_total = total.exponent < kImpossible
                               ? -INFINITY
                               : log(double(total.mantissa)) + total.exponent * kLn2;
  p.nll[b] = size < 0 ? NAN : 0.0 - log_total - offset;
  p.units[b] = total.exponent;
}

__global__ void __launch_bounds__(kFrameThreads) posterior_kernel(const Params p) {
  const Frame f(p);
  if (!f.counts || !(fabs(p.nll[f.b]) < INFINITY)) return;
  const int size = p.labels.sizes[f.b], unit = p.units[f.b];
  const Cell *blanks = p.states + f.row * 2 * p.slots, *labels = blanks + p.slots;
  float blank = 0, label = 0;
  for (int i = f.lane; i <= size; i += kWarp) {
    blank += to_float(blanks[i], unit);
    if (i > 0) label += to_float(labels[i], unit);
  }
  blank = warp_reduce(blank, Sum{});
  // Dividing by the frame's own sum, not the total, removes the rounding drift of the sweeps.
  const float whole = blank + warp_reduce(label, Sum{});

  const int64_t max_columns = p.labels.max_columns;
  const int32_t* columns = p.labels.columns + f.b * max_columns;
  const int32_t* next = p.places(f.b, kNextPosition);
  for (int u = f.lane; u < max_columns && columns[u] >= 0; u += kWarp) {
    float mass = 0;
    for (int at = p.places(f.b, kFirstPositionOfColumn)[u]; at >= 0; at = next[at]) {
      mass += at == 0 ? blank : to_float(labels[at], unit);
    }
    p.posterior[f.row * max_columns + u] = mass / whole;
  }
}

}  // namespace

LatticeScratch::LatticeScratch(const CtcLatticeParams& p, Arena& arena) {
  const int64_t batch = p.x.batch, rows = batch * p.x.time;
  slots = clamp<int64_t>(p.labels.longest, 0, p.x.time) + 1;
  emissions = arena.take<Cell>(rows * p.labels.max_columns);
  offsets = arena.take<double>(rows);
  states = arena.take<Cell>(p.posterior ? rows * 2 * slots : 0);
  carry = arena.take<Cell>(batch * 4 * slots);
  edges = arena.take<Cell>(slots > kMaxSweepThreads ? 2 * rows : 0);
  units = arena.take<int32_t>(batch);
}

void ctc_lattice(const CtcLatticeParams& lattice, const LatticeScratch& scratch, Queue queue) {
  const Params p{lattice, scratch};
  const int64_t batch = p.x.batch;
  const Shape by_frames{ceil_div(batch * p.x.time, kFrameThreads / kWarp), kFrameThreads};
  const int warps = int(clamp<int64_t>(ceil_div(p.slots, kWarp), 1, kMaxSweepThreads / kWarp));
  const size_t bytes = std::max(2 * (warps + 1) * kSteps * sizeof(Cell), kReduceBytes);

  with_element(p.x.dtype, [&](auto element) {
    launch("emissions", emissions_kernel<decltype(element)>, by_frames, queue, p);
  });
  if (!p.posterior) {
    return launch("sweep", sweep_kernel<Part::whole>, {batch, warps * kWarp, bytes}, queue, p);
  }
  const Shape by_sweeps{2 * batch, warps * kWarp, bytes};
  launch("first half sweep", sweep_kernel<Part::first_half>, by_sweeps, queue, p);
  launch("second half sweep", sweep_kernel<Part::second_half>, by_sweeps, queue, p);
  launch("posterior", posterior_kernel, by_frames, queue, p);
}

}  // namespace fastctc::cuda
