// The lattice primitive: CTC's forward-backward over one sample's label columns. On a CPU it also
// fills the rows' stats.
//
// Slot i of a sweep holds blank i and the label that the sweep meets after it: label i going
// forward, label i - 1 going backward. With `before` the label that it meets before that blank,
//
//   blank' = (blank + before) * y[blank]
//   label' = (label + (label differs from before ? blank + before : blank)) * y[label]
//
// in both directions, where y is the frame's probabilities relative to its likeliest column. The
// sweeps meet in the middle, which gives the total. Each then crosses the other's half, where its
// sum before the product with y, times the other's state, is that state's share of the total.
//
// A state's share can be too small for float32. So is that of every path through it, and the second
// half leaves those slots out: it works on a narrow strip around the alignment. The loss never
// depends on this. A half too long for the cache keeps a checkpoint per segment of frames, and the
// strip of a segment is computed again when it is crossed, in O(sqrt(T) * L) memory.
//
// A frame costs about 45 vector operations per vector of slots, and is bound by their latency. The
// bits of the result depend on neither the segment length nor the threads.
#include <new>

#include "cpu/common/parallel.h"
#include "cpu/common/rows.h"
#include "cpu/ctc/cell.h"
#include "cpu/ctc/sample_per_lane.h"
#include "cpu/instruction_set.h"
#include "shared/common/arena.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int64_t kCachedBytes = 1 << 20;  // the largest half that is kept whole
constexpr int64_t kMinThreadedSlots = 1 << 11;
constexpr int64_t kFramesAhead = 4, kFramesAheadWithStats = 2;
// Up to this many classes to a column, gathering the columns touches most of a row's cache lines.
constexpr int64_t kClassesPerColumn = 16;

struct Range {
  int64_t begin, end;

  Range operator&(Range other) const { return {max(begin, other.begin), min(end, other.end)}; }
  Range extended(int direction, int64_t by) const {
    return direction > 0 ? Range{begin, end + by} : Range{begin - by, end};
  }
};

// All slots at one frame, as four arrays with a spare vector on either side.
struct State {
  enum Kind { kBlank = 0, kLabel = 2 };
  float* data;
  int64_t pitch;

  FASTCTC_INLINE Cells get(Kind kind, int64_t slot) const {
    const float* at = data + kind * pitch + kLanes + slot;
    return {load<Floats>(at), load<Ints>(at + pitch)};
  }
  FASTCTC_INLINE void set(Kind kind, int64_t slot, Cells cells) const {
    float* at = data + kind * pitch + kLanes + slot;
    store(at, cells.mantissa);
    store(at + pitch, cells.exponent);
  }
  FASTCTC_INLINE void clear(int64_t slot) const {
    set(kBlank, slot, zero_cells());
    set(kLabel, slot, zero_cells());
  }
  // A range of slots moves by at most a vector a frame, so nothing further out is ever read.
  FASTCTC_INLINE void fence(Range slots) const {
    clear(slots.begin - kLanes);
    clear(slots.end);
  }
  FASTCTC_INLINE State operator[](int64_t i) const { return {data + i * 4 * pitch, pitch}; }
  void copy(State from) const { __builtin_memcpy(data, from.data, 4 * pitch * sizeof(float)); }
};

// Sizes that hold any sample of the batch.
struct Layout {
  int64_t pitch;     // of a State
  int64_t table;     // cells in one frame's emissions
  int64_t segment;   // frames
  int64_t segments;  // in one half
  int threads;
  bool fills_stats;  // whether the sweeps do, so that a row comes from memory once for both

  Layout(const CtcLatticeParams& p, int available_threads) {
    int64_t frames = 0, size = 0, work = 0;
    for (int64_t b = 0; b < p.x.batch; ++b) {
      frames = max<int64_t>(frames, p.labels.frames[b]);
      size = max<int64_t>(size, p.labels.sizes[b]);
      work += int64_t{p.labels.frames[b]} * (p.labels.sizes[b] + kLanes);
    }
    pitch = round_up(size + 1, kLanes) + 2 * kLanes;
    table = round_up(min(size + 1, p.labels.max_columns) + 1, kLanes);
    const int64_t half = frames / 2 + 1;
    const int64_t frame_bytes = 4 * pitch * sizeof(float) + table * (sizeof(Cell) + sizeof(float));
    segment = 1 + (half * frame_bytes <= kCachedBytes ? half : int64_t(__builtin_sqrt(half)));
    segments = ceil_div(half, segment);
    threads = work < kMinThreadedSlots ? 1 : available_threads;
    // A pass of their own divides the rows evenly, which samples do only if there are many.
    fills_stats = p.stats && p.x.width <= kClassesPerColumn * p.labels.max_columns &&
                  p.x.batch >= 4 * available_threads && !stats_take_row_per_lane(p.x);
  }
};

struct Sweep {
  int direction;      // +1 or -1
  int64_t steps;      // frames in its first half
  double offset;      // the sum over those of the log-probability that y is relative to
  int32_t* column;    // of each slot's label
  State checkpoints;  // before each segment; segment 0 ends in the middle
  State segment;      // after each frame of one segment
  float* logits;      // of each frame of that segment, by column
  Cell* emissions;    // likewise
  State current;      // two, used in turn; the first holds the state in the middle
  float* shares;      // at one frame: a vector of labels', then one of those plus the blanks', ...
  float* mass;        // of each column at one frame
};

// One sample's problem, placed at the start of its scratch memory.
class Lattice {
 public:
  Lattice(const CtcLatticeParams& p, const Layout& layout, Arena& arena) : p_(p), layout_(layout) {
    const auto states = [&](int64_t count) {
      return State{arena.take<float>(count * 4 * layout.pitch), layout.pitch};
    };
    skip_ = arena.take<int32_t>(layout.pitch);
    column_ = arena.take<int32_t>(layout.pitch);
    for (int side = 0; side < 2; ++side) {
      Sweep& s = sweeps_[side];
      s.direction = side == 0 ? 1 : -1;
      s.column = side == 0 ? column_ + 1 : column_;
      s.checkpoints = states(layout.segments);
      s.segment = states(layout.segment);
      s.emissions = arena.take<Cell>(layout.segment * layout.table);
      s.current = states(2);
      s.logits = arena.take<float>(layout.segment * layout.table);
      s.shares = arena.take<float>(2 * layout.pitch);
      s.mass = arena.take<float>(layout.table);
    }
  }

  void start(int64_t b) {
    b_ = b;
    size_ = p_.labels.sizes[b];
    frames_ = size_ < 0 ? 0 : p_.labels.frames[b];
    columns_ = p_.labels.columns + b * p_.labels.max_columns;
    count_ = count_columns(columns_, p_.labels.max_columns);
    sweeps_[0].steps = frames_ / 2;
    sweeps_[1].steps = frames_ - frames_ / 2;
    // Slots without a label get column count_, whose probability is always zero.
    const int32_t* places = p_.labels.places + b * (p_.labels.longest + 1);
    for (int64_t i = 0; i < layout_.pitch; ++i) {
      column_[i] = i >= 1 && i <= size_ ? places[i] : int32_t(count_);
    }
    for (int64_t i = 0; i + 1 < layout_.pitch; ++i) skip_[i] = -(column_[i] != column_[i + 1]);
  }

  void first_half(int side) {
    Sweep& s = sweeps_[side];
    s.offset = 0;
    if (frames_ == 0 || stopped()) return;
    const int64_t segments = ceil_div(s.steps, layout_.segment);
    const auto state_before = [&](int64_t j) { return j < 0 ? s.current : s.checkpoints[j]; };
    const State origin = state_before(segments - 1);
    for (int64_t i = -kLanes; i <= size_ + kLanes; i += kLanes) origin.clear(i);
    const int64_t end = side == 0 ? 0 : size_;
    origin.set(State::kBlank, end / kLanes * kLanes,
               select(lane_index() == int(end % kLanes), {splat(1.0f), Ints{}}, zero_cells()));
    for (int64_t j = segments - 1; j >= 0 && !stopped(); --j) {
      state_before(j - 1).copy(run_segment(s, j, all_slots(), j == 0 && p_.posterior, &s.offset));
    }
  }

  void meet() {
    if (stopped()) return;
    const double offset = sweeps_[0].offset + sweeps_[1].offset;
    const double log_total = size_ < 0         ? kNan
                             : size_ > frames_ ? -kInf
                             : frames_ == 0    ? 0.0
                                               : total();
    p_.nll[b_] = 0.0 - (log_total + offset);
  }

  void second_half(int side) {
    if (!p_.posterior || !__builtin_isfinite(p_.nll[b_])) return;
    const Sweep &s = sweeps_[side], &other = sweeps_[1 - side];
    int turn = 0;
    Range strip = all_slots();
    for (int64_t j = 0; j * layout_.segment < other.steps && !stopped(); ++j) {
      const Range steps = segment_steps(other, j);
      const int64_t count = steps.end - steps.begin;
      if (j > 0) {
        // Paths move a slot a frame at most, so all that leave the strip stay within this reach.
        const Range reach = strip.extended(s.direction, round_up(count, kLanes) + kLanes);
        run_segment(other, j, reach, true, nullptr);
      }
      for (int64_t k = count - 1; k >= 0; --k, turn ^= 1) {
        const int64_t t = frame_at(other, steps.begin + k);
        strip = cross(s, t, strip.extended(s.direction, kLanes) & band(t), s.current[turn],
                      s.current[turn ^ 1], other.emissions + k * layout_.table, other.segment[k]);
      }
    }
  }

 private:
  struct Sums {
    Cells blank, label;
  };

  bool stopped() const { return __atomic_load_n(p_.stop, __ATOMIC_RELAXED); }

  int64_t frame_at(const Sweep& s, int64_t step) const {
    return s.direction > 0 ? step : frames_ - 1 - step;
  }

  Range segment_steps(const Sweep& s, int64_t j) const {
    const int64_t end = s.steps - j * layout_.segment;
    return {max<int64_t>(end - layout_.segment, 0), end};
  }

  Range all_slots() const { return {0, layout_.pitch}; }

  // The slots that can lie on a whole path at frame t, widened to whole vectors.
  Range band(int64_t t) const {
    return {max<int64_t>(size_ - frames_ + t, 0) / kLanes * kLanes,
            round_up(min(size_, t + 1) + 1, kLanes)};
  }

  static FASTCTC_INLINE Sums sums(State from, int64_t i, int direction, const int32_t* skip) {
    const Cells blank = from.get(State::kBlank, i);
    const Cells both = add<1>(from.get(State::kLabel, i - direction), blank);
    return {both, add<32>(from.get(State::kLabel, i), select(load<Ints>(skip + i), both, blank))};
  }

  // One frame of a sweep. visit(slot, sums) sees each vector before the product with y.
  template <class F>
  FASTCTC_INLINE void step(const Sweep& s, Range slots, State from, State to, const Cell* y,
                           F visit) const {
    const int direction = s.direction;
    const int32_t *skip = skip_, *column = s.column;
    const Cells y_blank = {splat(y[0].mantissa), splat(y[0].exponent)};
    to.pitch = from.pitch;  // equal already; saying so frees registers
    for (int64_t i = slots.begin; i < slots.end; i += kLanes) {
      const Sums sum = sums(from, i, direction, skip);
      to.set(State::kBlank, i, multiply(sum.blank, y_blank));
      to.set(State::kLabel, i, multiply(sum.label, gather_cells(y, column + i)));
      visit(i, sum);
    }
  }

  // Copies the label logits of frame t. The loop is kept short so that its cache misses overlap.
  template <class Format>
  FASTCTC_INLINE void gather_logits(int64_t t, int direction, bool with_stats,
                                    float* logits) const {
    const int64_t ahead = direction * (with_stats ? kFramesAheadWithStats : kFramesAhead);
    const Row<Format> x(p_.x, b_, t), later(p_.x, b_, t + ahead);
    const int32_t* columns = columns_;
    const int64_t count = count_, line = 64 / sizeof *x.data;
    if (with_stats) {
      const int64_t bytes = ahead * p_.x.stride_t * int64_t{sizeof *x.data};
      write_stats(x, p_.stats + 2 * (b_ * p_.x.time + t), bytes);
    } else if (x.stride == 1 && x.width <= count * line) {
      for (int64_t v = 0; v < x.width; v += line) __builtin_prefetch(later.data + v);
    }
    for (int64_t u = 0; u < count; u += kLanes) {
      store(logits + u, x.pick(count - u, [&](int i) { return columns[u + i]; }));
    }
  }

  // Turns frame t's label logits into y, and returns the log-probability that y is relative to.
  FASTCTC_INLINE double emit(int64_t t, const float* logits, Cell* y) const {
    const int64_t count = count_;
    Floats tops = splat(-kInf);
    Ints invalid{};
    for (int64_t u = 0; u < count; u += kLanes) {
      const Floats v = load<Floats>(logits + u);
      tops = max(v, tops);
      invalid |= ~(v < kInf);
    }
    const float top = fold_max(tops);
    for (int64_t u = 0; u < count; u += kLanes) {
      store_cells(y + u, exp_cells(load<Floats>(logits + u), splat(top)));
    }
    y[count] = {1.0f, kZero};
    if (any(invalid)) return kNan;
    return log_probability(top, p_.stats ? p_.stats + 2 * (b_ * p_.x.time + t) : nullptr);
  }

  // Sweeps segment j from its checkpoint, within `reach`, and returns the last state. Only with
  // `keep` do all its frames stay in the sweep's buffers. `offset` is null on a second visit.
  State run_segment(const Sweep& s, int64_t j, Range reach, bool keep, double* offset) const {
    const Range steps = segment_steps(s, j);
    const int64_t count = steps.end - steps.begin;
    with_format(p_.x.dtype, [&](auto format) {
      for (int64_t k = 0; k < count; ++k) {
        gather_logits<decltype(format)>(frame_at(s, steps.begin + k), s.direction,
                                        offset && layout_.fills_stats,
                                        s.logits + k * layout_.table);
      }
    });
    double sum = offset ? *offset : 0;
    for (int64_t k = 0; k < count; ++k) {
      const int64_t at = k * layout_.table;
      sum += emit(frame_at(s, steps.begin + k), s.logits + at, s.emissions + at);
    }
    if (offset) *offset = sum;
    State from = s.checkpoints[j];
    if (size_ > frames_) return from;  // no path, but the offset still has to show a NaN
    for (int64_t k = 0; k < count; ++k) {
      const State to = s.segment[keep ? k : k % 2];
      const Range slots = band(frame_at(s, steps.begin + k)) & reach;
      step(s, slots, from, to, s.emissions + k * layout_.table, [](int64_t, Sums) {});
      to.fence(slots);
      from = to;
    }
    return from;
  }

  // Each state's share of the total, from one sweep's sums and the other's state.
  static FASTCTC_INLINE Sums shares(Sums sum, State other, int64_t i, int direction) {
    return {multiply(sum.blank, other.get(State::kBlank, i)),
            multiply(sum.label, other.get(State::kLabel, i + direction))};
  }

  // The log of the total, taken at the backward sweep's last frame.
  double total() {
    const Range slots = band(sweeps_[0].steps);
    Cells lanes = zero_cells();
    for (int64_t i = slots.begin; i < slots.end; i += kLanes) {
      const Sums share = shares(sums(sweeps_[0].current, i, 1, skip_), sweeps_[1].current, i, 1);
      lanes = normalise(add<32>(lanes, add<1>(share.label, share.blank)));
    }
    unit_ = kZero;
    for (int i = 0; i < kLanes; ++i) unit_ = max(unit_, lanes.exponent[i]);
    if (unit_ < kImpossible) return -kInf;
    const Floats scaled = to_float(lanes, unit_);
    double sum = 0;
    for (int i = 0; i < kLanes; ++i) sum += scaled[i];
    return __builtin_log(sum) + unit_ * kLn2;
  }

  // One frame of the second half. Writes its posterior, and returns the slots that have a share.
  Range cross(const Sweep& s, int64_t t, Range slots, State from, State to, const Cell* y,
              State other) const {
    // The shares go to memory first: a branch on them in the sweep would wait for its long chain.
    float* shared = s.shares;
    Floats blanks{};
    other.pitch = from.pitch;
    step(s, slots, from, to, y, [&, unit = unit_, direction = s.direction](int64_t i, Sums sum) {
      const Sums share = shares(sum, other, i, direction);
      const Floats blank = to_float(share.blank, unit), label = to_float(share.label, unit);
      blanks += blank;
      store(shared + 2 * i, label);
      store(shared + 2 * i + kLanes, blank + label);
    });
    const auto empty = [&](int64_t i) { return !any(load<Floats>(shared + 2 * i + kLanes) > 0); };
    Range strip = slots;
    while (strip.end - strip.begin > kLanes && empty(strip.begin)) strip.begin += kLanes;
    while (strip.end - strip.begin > kLanes && empty(strip.end - kLanes)) strip.end -= kLanes;
    to.fence(strip);

    float* mass = s.mass;
    const int32_t* column = s.column;
    for (int64_t u = 0; u <= count_; u += kLanes) store(mass + u, Floats{});
    for (int64_t i = strip.begin; i < strip.end; i += kLanes) {
      const auto add = [&](int lane) { mass[column[i + lane]] += shared[2 * i + lane]; };
      if (i + kLanes <= size_ + 1) {
        for (int lane = 0; lane < kLanes; ++lane) add(lane);
      } else {  // lanes without a label share a spare column, where each would wait for the last
        for (int lane = 0; i + lane <= size_; ++lane) add(lane);
      }
    }
    // Dividing by the frame's own sum, not the total, removes the rounding drift of the sweeps.
    const float blank = fold_sum(blanks);
    Floats sum{};
    for (int64_t u = 0; u < count_; u += kLanes) sum += load<Floats>(mass + u);
    const float whole = fold_sum(sum) + blank;
    float* posterior = p_.posterior + (b_ * p_.x.time + t) * p_.labels.max_columns;
    for (int64_t u = 0; u < count_; ++u) posterior[u] = mass[u] / whole;
    posterior[0] = (mass[0] + blank) / whole;
    return strip;
  }

  const CtcLatticeParams& p_;
  const Layout& layout_;
  Sweep sweeps_[2];
  int32_t* column_;  // of nothing, label 0, label 1, ...
  int32_t* skip_;    // all ones where label i differs from label i - 1
  const int32_t* columns_;
  int64_t b_, frames_, size_, count_;
  int32_t unit_;  // about the total's exponent
};

// Bytes for one Lattice and its arrays.
int64_t workspace_bytes(const CtcLatticeParams& p, const Layout& layout) {
  Arena arena{0};
  arena.take<Lattice>(1);
  Lattice(p, layout, arena);
  return arena.used;
}

}  // namespace

int64_t ctc_lattice_scratch(const CtcLatticeParams& p, int threads) {
  if (takes_sample_per_lane(p)) return sample_per_lane_scratch(p, threads);
  const Layout layout(p, threads);
  return min<int64_t>(p.x.batch, layout.threads) * workspace_bytes(p, layout) + Arena::kAlignment;
}

void ctc_lattice(const CtcLatticeParams& p, void* scratch, int threads) {
  if (takes_sample_per_lane(p)) return sample_per_lane(p, scratch, threads);
  const Layout layout(p, threads);
  // Narrow rows cost little beside their sample's sweeps, which then find them in the cache.
  const bool by_sample = p.stats && stats_take_row_per_lane(p.x) && p.x.batch >= threads &&
                         p.x.width <= kClassesPerColumn * p.labels.max_columns;
  const RowStatsParams stats{p.x, p.labels.frames, p.stats};
  if (p.stats && !layout.fills_stats && !by_sample) row_stats(stats, threads);
  const int64_t batch = p.x.batch, bytes = workspace_bytes(p, layout);
  const uintptr_t base = round_up(reinterpret_cast<uintptr_t>(scratch), Arena::kAlignment);
  const auto lattice = [&](int64_t i) { return reinterpret_cast<Lattice*>(base + i * bytes); };
  for (int64_t i = 0; i < min<int64_t>(batch, layout.threads); ++i) {
    Arena arena{base + i * bytes};
    void* place = arena.take<Lattice>(1);
    new (place) Lattice(p, layout, arena);
  }

  if (batch >= layout.threads) {
    parallel_for(batch, layout.threads, [&](int64_t b, int thread) {
      Lattice& mine = *lattice(thread);
      if (by_sample) sample_stats(stats, b, 0, p.x.time);
      mine.start(b);
      for (int side = 0; side < 2; ++side) mine.first_half(side);
      mine.meet();
      for (int side = 0; side < 2; ++side) mine.second_half(side);
    });
    return;
  }
  // With threads to spare, a sample's two sweeps run at the same time.
  for (int64_t b = 0; b < batch; ++b) lattice(b)->start(b);
  parallel_for(2 * batch, layout.threads,
               [&](int64_t i, int) { lattice(i / 2)->first_half(i % 2); });
  for (int64_t b = 0; b < batch; ++b) lattice(b)->meet();
  parallel_for(2 * batch, layout.threads,
               [&](int64_t i, int) { lattice(i / 2)->second_half(i % 2); });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
