// lattice.cpp has the recurrence. With a few labels, a frame of its sweeps is one or two vectors,
// and waits for the frame before. Here each slot is a vector of samples, so a frame's slots
// overlap. The forward sweep keeps all its frames, which fit in the cache, and the backward one
// crosses them.
#include "cpu/ctc/sample_per_lane.h"

#include "cpu/common/rows.h"
#include "cpu/ctc/cell.h"
#include "cpu/instruction_set.h"
#include "shared/common/arena.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int64_t kMinSamples = 32;
constexpr int kMaxSlots = 32;
constexpr int64_t kMaxCells = 2048;  // frames times slots

// Slot i has blank i and label i.
struct Slot {
  Cells blank, label;
};

// What a thread keeps of each frame and slot.
struct Kept {
  Slot state;      // after the frame
  Cells emission;  // of the label; the last slot has no label, and holds the blank's
};

int64_t most_cells(const CtcLatticeParams& p) { return p.x.time * (p.labels.longest + 1); }

// Up to kLanes samples. Lanes past the last one have no frames.
class Group {
 public:
  Group(const CtcLatticeParams& p, int64_t first, Kept* kept)
      : p_(p), first_(first), count_(min<int64_t>(kLanes, p.x.batch - first)), kept_(kept) {
    for (int lane = 0; lane < count_; ++lane) {
      const int32_t size = p.labels.sizes[first + lane];
      sizes_[lane] = max(size, 0);
      frames_[lane] = size < 0 ? 0 : p.labels.frames[first + lane];
      last_ = max(last_, sizes_[lane]);
      time_ = max(time_, frames_[lane]);
    }
    Ints before{};
    for (int i = 0; i <= last_; ++i) {
      Ints place{};  // the blank's, where there is no label
      for (int lane = 0; lane < kLanes; ++lane) {
        const int64_t b = first + min(lane, count_ - 1);
        if (i < sizes_[lane]) place[lane] = places_of(b)[i];
        const int64_t column = p.labels.columns[b * p.labels.max_columns + place[lane]];
        offsets_[i][lane] = b * p.x.stride_b + column * p.x.stride_v;
      }
      differs_[i] = place != before;
      before = place;
    }
  }

  void forward() {
    Slot start[kMaxSlots];
    for (int i = 0; i <= last_; ++i) start[i] = {zero_cells(), zero_cells()};
    start[0].blank = one_cells();
    for (int t = 0; t < time_; ++t) {
      with_format(p_.x.dtype, [&](auto format) { emit<decltype(format)>(t); });
      Kept* frame = frame_at(t);
      const Ints live = t < frames_;
      Cells label_before = zero_cells();
      for (int i = 0; i <= last_; ++i) {
        const Slot from = start[i];
        const Cells emission = i < last_ ? frame[i].emission : zero_cells();
        const Slot to =
            times(sums(from, label_before, differs_[i]), frame[last_].emission, emission);
        frame[i].state = to;
        start[i] = select_slot(live, to, from);
        label_before = from.label;
      }
    }
    finish(start);
  }

  // Its slot i has blank i and label i - 1.
  void backward() const {
    Slot state[kMaxSlots];
    for (int i = 0; i <= last_; ++i) {
      state[i] = {select(sizes_ == i, one_cells(), zero_cells()), zero_cells()};
    }
    for (int t = time_ - 1; t >= 0; --t) {
      const Kept* frame = frame_at(t);
      const Ints live = t < frames_;
      Floats labels[kMaxSlots], blank{}, whole{};
      Cells label_before = zero_cells();
      for (int i = last_; i >= 0; --i) {
        const Slot from = state[i], sum = sums(from, label_before, differs_[i]);
        const Cells emission = i > 0 ? frame[i - 1].emission : zero_cells();
        state[i] = select_slot(live, times(sum, frame[last_].emission, emission), from);
        label_before = from.label;
        blank += to_float(multiply(sum.blank, frame[i].state.blank), unit_);
        if (i == 0) break;
        labels[i - 1] = to_float(multiply(sum.label, frame[i - 1].state.label), unit_);
        whole += labels[i - 1];
      }
      write_posterior(t, labels, blank, whole + blank);
    }
  }

 private:
  static FASTCTC_INLINE Cells one_cells() { return {splat(1.0f), Ints{}}; }

  static FASTCTC_INLINE Slot select_slot(Ints mask, Slot a, Slot b) {
    return {select(mask, a.blank, b.blank), select(mask, a.label, b.label)};
  }

  static FASTCTC_INLINE Slot sums(Slot from, Cells label_before, Ints differs) {
    const Cells both = add<1>(label_before, from.blank);
    return {both, add<32>(from.label, select(differs, both, from.blank))};
  }

  static FASTCTC_INLINE Slot times(Slot sum, Cells blank, Cells label) {
    return {multiply(sum.blank, blank), multiply(sum.label, label)};
  }

  const int32_t* places_of(int64_t b) const {
    return p_.labels.places + b * (p_.labels.longest + 1) + 1;
  }

  Kept* frame_at(int t) const { return kept_ + t * (last_ + 1); }

  // Fills frame t's emissions, and adds the log-probability that they are relative to.
  template <class Format>
  FASTCTC_INLINE void emit(int t) {
    const auto* data = Row<Format>(p_.x, 0, t).data;
    Floats logits[kMaxSlots], top = splat(-kInf);
    Ints invalid{};
    for (int i = 0; i <= last_; ++i) {
      logits[i] = Format::widen(
          generate<typename Format::Packed>([&](int lane) { return data[offsets_[i][lane]]; }));
      top = max(logits[i], top);
      invalid |= ~(logits[i] < kInf);
    }
    for (int i = 0; i <= last_; ++i) {
      const Ints is_used = i < last_ ? i < sizes_ : ~Ints{};
      frame_at(t)[i].emission = select(is_used, exp_cells(logits[i], top), zero_cells());
    }
    for (int lane = 0; lane < count_; ++lane) {
      if (t >= frames_[lane]) continue;
      const float* stats = p_.stats ? p_.stats + 2 * ((first_ + lane) * p_.x.time + t) : nullptr;
      relative_to_[lane] += invalid[lane] ? kNan : log_probability(top[lane], stats);
    }
  }

  // From each sample's state after its last frame.
  void finish(const Slot* state) {
    Cells total = zero_cells();
    for (int i = 0; i <= last_; ++i) {
      const Cells label_before = i > 0 ? state[i - 1].label : zero_cells();
      total = select(sizes_ == i, normalise(add<1>(label_before, state[i].blank)), total);
    }
    unit_ = total.exponent;
    for (int lane = 0; lane < count_; ++lane) {
      const int64_t b = first_ + lane;
      const double log_total = p_.labels.sizes[b] < 0 ? kNan
                               : unit_[lane] < kImpossible
                                   ? -kInf
                                   : __builtin_log(total.mantissa[lane]) + unit_[lane] * kLn2;
      p_.nll[b] = 0.0 - (log_total + relative_to_[lane]);
      columns_[lane] =
          count_columns(p_.labels.columns + b * p_.labels.max_columns, p_.labels.max_columns);
    }
  }

  // Dividing by the frame's own sum, not the total, removes the rounding drift of the sweeps.
  FASTCTC_INLINE void write_posterior(int t, const Floats* labels, Floats blank,
                                      Floats whole) const {
    Floats mass[kMaxSlots];
    mass[0] = blank;
    for (int u = 1; u <= last_; ++u) mass[u] = Floats{};
    for (int lane = 0; lane < count_; ++lane) {
      const int32_t* places = places_of(first_ + lane);
      for (int i = 0; i < sizes_[lane]; ++i) mass[places[i]][lane] += labels[i][lane];
    }
    for (int u = 0; u <= last_; ++u) mass[u] /= whole;
    for (int lane = 0; lane < count_; ++lane) {
      const int64_t b = first_ + lane;
      if (t >= frames_[lane] || !__builtin_isfinite(p_.nll[b])) continue;
      float* posterior = p_.posterior + (b * p_.x.time + t) * p_.labels.max_columns;
      for (int u = 0; u < columns_[lane]; ++u) posterior[u] = mass[u][lane];
    }
  }

  const CtcLatticeParams& p_;
  const int64_t first_;
  const int count_;
  Kept* const kept_;
  Ints sizes_{}, frames_{}, columns_{};
  Ints unit_;                           // each total's exponent
  int last_ = 0, time_ = 0;             // the largest of the sizes, and of the frames
  Ints differs_[kMaxSlots];             // all ones where label i differs from label i - 1
  int64_t offsets_[kMaxSlots][kLanes];  // in a frame of x, of each slot's label
  double relative_to_[kLanes] = {};     // as a sweep's `offset`
};

}  // namespace

bool takes_sample_per_lane(const CtcLatticeParams& p) {
  return p.x.batch >= kMinSamples && p.labels.longest < kMaxSlots && most_cells(p) <= kMaxCells;
}

int64_t sample_per_lane_scratch(const CtcLatticeParams& p, int threads) {
  return threads * most_cells(p) * sizeof(Kept) + Arena::kAlignment;
}

void sample_per_lane(const CtcLatticeParams& p, void* scratch, int threads) {
  const RowStatsParams stats{p.x, p.labels.frames, p.stats};
  const bool by_sample = p.stats && stats_take_row_per_lane(p.x);
  if (p.stats && !by_sample) row_stats(stats, threads);
  const auto kept = reinterpret_cast<Kept*>(round_up(uintptr_t(scratch), Arena::kAlignment));
  parallel_for(ceil_div(p.x.batch, kLanes), threads, [&](int64_t i, int thread) {
    if (__atomic_load_n(p.stop, __ATOMIC_RELAXED)) return;
    const int64_t first = i * kLanes, end = min(first + kLanes, p.x.batch);
    for (int64_t b = first; by_sample && b < end; ++b) sample_stats(stats, b, 0, p.x.time);
    Group group(p, first, kept + thread * most_cells(p));
    group.forward();
    if (p.posterior) group.backward();
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
