// Forced alignment: the best path through the lattice, without a table of frames by labels.
//
// "Time t" is after t frames. A path that is in slot s at time t was no lower than s - n at time
// t - n, so all that led to it lies in a cone. A sweep of that cone leaves up to 32 checkpoints.
// The pieces between them are then taken from last to first, each as a far smaller cone, until one
// has so few frames that all its states are kept and the path can be read from them. That holds 32
// rows of states, and a few narrower ones, and on speech adds about a tenth to one plain sweep.
//
// Threads take whole samples. If there are too few, they take tiles of one cone's slots, and each
// tile follows the one below it through time.
#include <sched.h>

#include "cpu/align/arithmetic.h"
#include "cpu/common/parallel.h"
#include "cpu/instruction_set.h"
#include "shared/align/params.h"
#include "shared/common/arena.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int64_t kPieces = 32;
constexpr int64_t kLeaf = 32;  // frames; every piece but a cone's last has a multiple of them
constexpr int kLevels = 5;     // enough for 2^25 frames
constexpr int64_t kLeastTile = 256;
constexpr int64_t kWorthThreads = 1 << 21;  // frames times slots: about a millisecond
static_assert(kLeaf % kPass == 0 && kLeastTile % kLanes == 0 && kTile % kLanes == 0);

constexpr int64_t piece_frames(int64_t frames) {
  return round_up(ceil_div(frames, kPieces), kLeaf);
}

struct Cone {
  int64_t begin, end;    // times
  int64_t first, width;  // its slots at `begin`; the path is in the last of them at `end`
  double* rows;          // each with `pitch` blanks and then as many labels
  int64_t pitch;

  double* row(int64_t k) const { return rows + 2 * k * pitch; }

  // Relative to `first`: the start of the lowest vector that matters at time t.
  int64_t lowest(int64_t t) const {
    return max<int64_t>(width - 1 - (end - t), 0) / kSlots * kSlots;
  }
};

struct alignas(64) Progress {
  int64_t time;
};

class Aligner {
 public:
  Aligner(const AlignParams& p, Arena& arena, const float* stats, int threads, const bool* stop)
      : p_(p), stats_(stats), threads_(threads), stop_(stop) {
    classes_ = arena.take<int32_t>(p.longest + 1 + kLanes);
    entries_ = arena.take<int32_t>(p.longest + 1 + kLanes);
    differs_ = arena.take<double>(p.longest + 1 + kLanes);
    edge_ = arena.take<double>(p.longest < kLeastTile ? 0 : p.x.time);
    progress_ = arena.take<Progress>(p.longest / kLeastTile + 1);
    int64_t frames = p.x.time + 1;
    for (double*& rows : rows_) {
      rows = arena.take<double>(2 * (max(kPieces, kLeaf) + 1) * pitch(min(p.longest, frames) + 1));
      frames = piece_frames(frames);
    }
  }

  void align(int64_t b) {
    b_ = b, frames_ = p_.input_lengths[b], path_ = p_.labels + b * p_.x.time;
    const bool found = p_.found[b] = read_target() && is_finite() && find_path();
    const int64_t counted = max<int64_t>(min(frames_, p_.x.time), 0);
    float* scores = p_.scores + b * p_.x.time;
    for (int64_t t = found ? counted : 0; t < p_.x.time; ++t) {
      path_[t] = p_.blank, scores[t] = t < counted ? -kInf : 0;
    }
    if (!found) return;
    with_format(p_.x.dtype, [&](auto format) {
      for (int64_t t = 0; t < counted; ++t) {
        if (path_[t] == p_.x.width) {
          path_[t] = p_.wildcard;
          scores[t] = 0;
          continue;
        }
        const Row<decltype(format)> x(p_.x, b, t);
        const float score = x.pick(1, [&](int) { return path_[t]; })[0];
        scores[t] = stats_ ? score - stats_of(t)[0] - stats_of(t)[1] : score;
      }
    });
  }

 private:
  static int64_t pitch(int64_t width) { return round_up(width, kLanes); }
  const float* stats_of(int64_t t) const { return stats_ + 2 * (b_ * p_.x.time + t); }
  bool stopped() const { return __atomic_load_n(stop_, __ATOMIC_RELAXED); }

  // Whether the lengths and labels are valid, and there are enough frames for them.
  bool read_target() {
    size_ = p_.target_lengths[b_];
    if (frames_ < 0 || frames_ > p_.x.time || size_ < 0 || size_ > p_.longest) return false;
    const int64_t* target = p_.targets + b_ * p_.target_width;
    int64_t needed = size_;
    for (int64_t i = 0; i < size_; ++i) {
      const bool wild = p_.has_wildcard && target[i] == p_.wildcard;
      const bool is_class = target[i] >= 0 && target[i] < p_.x.width && target[i] != p_.blank;
      if (!wild && !is_class) return false;
      const bool repeat = i > 0 && target[i] == target[i - 1];
      classes_[i] = int32_t(wild ? 0 : target[i]);
      entries_[i] = int32_t(wild ? p_.x.width : target[i]);
      differs_[i] = !repeat, needed += repeat;
    }
    for (int64_t i = size_; i <= size_ + kLanes; ++i)
      classes_[i] = entries_[i] = 0, differs_[i] = 0;
    return needed <= frames_;
  }

  // Whether the frames are free of NaN and +inf.
  bool is_finite() const {
    return with_format(p_.x.dtype, [&](auto format) {
      Ints bad{};
      for (int64_t t = 0; t < frames_ && !stopped(); ++t) {
        const Row<decltype(format)> x(p_.x, b_, t);
        if (stats_) bad |= ~(splat(stats_of(t)[0] + stats_of(t)[1]) < kInf);
        for (int64_t v = 0; !stats_ && v < x.width; v += kLanes) bad |= ~(x.read_some(v) < kInf);
      }
      return !any(bad);
    });
  }

  // One more frame, in the last blank, makes the choice between the two ends a step like the
  // others.
  bool find_path() {
    slot_ = size_, on_label_ = false;
    return frames_ == 0 || trace(0, 0, frames_ + 1, nullptr, 0);
  }

  // Follows the path back from `end` to `begin`, whose states are a row of `outer`, or else the
  // initial ones. Returns whether there is a path.
  bool trace(int level, int64_t begin, int64_t end, const Cone* outer, int64_t outer_row) {
    const int64_t first = max<int64_t>(slot_ - (end - begin), 0), width = slot_ + 1 - first;
    const Cone cone{begin, end, first, width, rows_[level], pitch(width)};
    for (int side = 0; side < 2; ++side) {
      double* to = cone.rows + side * cone.pitch;
      const double* from =
          outer ? outer->row(outer_row) + side * outer->pitch + first - outer->first : nullptr;
      if (from) __builtin_memcpy(to, from, width * sizeof *to);
      for (int64_t i = from ? width : 0; i < cone.pitch; ++i) to[i] = kNever;
    }
    if (!outer) cone.rows[0] = 0;
    if (end - begin <= kLeaf) return read_path(cone);

    const int64_t span = piece_frames(end - begin), pieces = ceil_div(end - begin, span);
    sweep(cone, span, pieces);
    for (int64_t k = pieces - 1; k >= 0; --k) {
      const int64_t t = begin + k * span;
      if (stopped() || !trace(level + 1, t, min(t + span, end), &cone, k)) return false;
    }
    return true;
  }

  // Fills row k with the states after k pieces.
  void sweep(const Cone& cone, int64_t span, int64_t pieces) {
    const int threads = (cone.end - cone.begin) * cone.width < kWorthThreads ? 1 : threads_;
    const int64_t even = round_up(ceil_div(cone.width, kTile), threads);
    const int64_t tile = max(pitch(ceil_div(cone.width, even)), kLeastTile);
    const int64_t tiles = ceil_div(cone.width, tile);
    for (int64_t j = 0; j < tiles; ++j) progress_[j].time = 0;
    // Tiles must start in order, whatever OpenMP's schedule is, since each waits for the one below.
    int64_t next = 0;
    parallel_for(tiles, threads, [&](int64_t, int) {
      const int64_t j = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED);
      const int64_t low = j * tile, high = min(low + tile, cone.width);
      for (int64_t k = 1; k < pieces && !stopped(); ++k) {
        for (int64_t at : {low, cone.pitch + low}) {
          __builtin_memcpy(cone.row(k) + at, cone.row(k - 1) + at, pitch(high - low) * 8);
        }
        for (int64_t t = cone.begin + (k - 1) * span; t < cone.begin + k * span; t += kLeaf) {
          while (j > 0 && __atomic_load_n(&progress_[j - 1].time, __ATOMIC_ACQUIRE) <= t) {
            if (stopped()) return;
            sched_yield();
          }
          if (stopped()) return;
          sweep_tile(cone, cone.row(k), low, high, t);
          __atomic_store_n(&progress_[j].time, t + kLeaf, __ATOMIC_RELEASE);
        }
      }
    });
  }

  // kLeaf frames, of the slots that are in the cone and within reach of the start. Where the tile
  // below has left the cone, what it last put in `edge_` reaches only slots that have left it too.
  void sweep_tile(const Cone& cone, double* row, int64_t low, int64_t high, int64_t begin) const {
    Emissions y;
    for (int64_t t = begin; t < begin + kLeaf; t += kPass) {
      const int64_t from = max(low, cone.lowest(t)), to = min(high, t + kPass + 1 - cone.first);
      if (from >= to) continue;
      double edge[kPass];
      for (int k = 0; k < kPass; ++k) edge[k] = low > 0 ? edge_[t + k] : kNever;
      look_up(y, t, cone.first + from, to - from);
      advance<false>(row + from, cone.pitch, to - from, differs_ + cone.first + from, y, edge);
      if (high < cone.width) __builtin_memcpy(edge_ + t, edge, sizeof edge);
    }
  }

  // The score that stands for probability 1 in frame t.
  double certainty(int64_t t) const {
    const double log_sum_exp = stats_ ? double(stats_of(t)[0]) + stats_of(t)[1] : 0;
    return log_sum_exp == kNever ? 0 : log_sum_exp;
  }

  void look_up(Emissions& y, int64_t t, int64_t slot, int64_t slots) const {
    const SlotLabels labels{classes_ + slot, entries_ + slot, slots};
    with_format(p_.x.dtype, [&](auto format) {
      y.fill<decltype(format)>(p_.x, b_, t, frames_ - 1, p_.blank, labels);
    });
    if (!p_.has_wildcard) return;
    double certain[kPass];
    for (int k = 0; k < kPass; ++k) certain[k] = certainty(min(t + k, frames_ - 1));
    y.set_wildcard(p_.x.width, labels, certain);
  }

  // Keeps all of a short cone's states. Of equal predecessors, the one furthest along is taken.
  bool read_path(const Cone& cone) {
    Emissions y;
    for (int64_t t = cone.begin; t < cone.end - 1; t += kPass) {
      const int64_t from = cone.lowest(t), slot = cone.first + from, slots = cone.width - from;
      double edge[kPass] = {kNever, kNever, kNever, kNever};
      look_up(y, t, slot, slots);
      advance<true>(cone.row(t - cone.begin) + from, cone.pitch, slots, differs_ + slot, y, edge);
    }
    int64_t slot = slot_;
    bool on_label = on_label_;
    for (int64_t t = cone.end - 1; t >= max<int64_t>(cone.begin, 1); --t) {
      const double* at = cone.row(t - cone.begin) + slot - cone.first;
      const double blank = at[0], label = at[cone.pitch], before = at[cone.pitch - 1];
      const bool may_move = (slot > 0) & (!on_label | (differs_[slot] != 0));
      const bool moves = may_move & (before > blank) & (!on_label | (before > label));
      on_label = moves | (on_label & (label >= blank));
      if (t == frames_ && !moves && blank == kNever) return false;
      slot -= moves;
      path_[t - 1] = p_.blank + on_label * (entries_[slot] - p_.blank);
    }
    slot_ = slot, on_label_ = on_label;
    return true;
  }

  const AlignParams& p_;
  const float* stats_;
  const int threads_;
  const bool* stop_;
  int32_t* classes_;  // of each slot's label, as in SlotLabels
  int32_t* entries_;  // likewise. The path holds these until its scores are read.
  double* differs_;   // 1 where a slot's label is not the one before
  double* edge_;      // at each time, the last label of the highest tile that has been there
  Progress* progress_;
  double* rows_[kLevels];
  int64_t b_, frames_, size_;
  int64_t* path_;
  int64_t slot_;  // where the path is, at the earliest time that it has been followed to
  bool on_label_;
};

// How the threads and the scratch memory are shared out.
struct Plan {
  int workers, threads_each;
  int32_t* frames;
  float* stats;
  uintptr_t workspaces, workspace_bytes, bytes;

  Plan(const AlignParams& p, uintptr_t scratch, int threads) {
    const bool by_tile = p.x.batch < min<int64_t>(threads, p.longest / kLeastTile) &&
                         p.x.time * p.longest >= kWorthThreads;
    workers = by_tile ? 1 : threads, threads_each = by_tile ? threads : 1;
    Arena shared{uintptr_t(round_up(scratch, Arena::kAlignment))}, one{0};
    frames = shared.take<int32_t>(p.x.batch);
    stats = p.from_logits ? shared.take<float>(2 * p.x.batch * p.x.time) : nullptr;
    Aligner(p, one, nullptr, 1, nullptr);
    workspaces = shared.start + shared.used, workspace_bytes = one.used;
    bytes = Arena::kAlignment + shared.used + min<int64_t>(p.x.batch, workers) * one.used;
  }
};

}  // namespace

int64_t align_scratch(const AlignParams& p, int threads) { return Plan(p, 0, threads).bytes; }

void align(const AlignParams& p, void* scratch, int threads, const bool* stop) {
  const Plan plan(p, reinterpret_cast<uintptr_t>(scratch), threads);
  if (p.from_logits) {
    for (int64_t b = 0; b < p.x.batch; ++b) {
      plan.frames[b] = int32_t(max<int64_t>(min(p.input_lengths[b], p.x.time), 0));
    }
    row_stats({p.x, plan.frames, plan.stats}, threads);
  }
  parallel_for(p.x.batch, plan.workers, [&](int64_t b, int thread) {
    Arena arena{plan.workspaces + (p.x.batch < plan.workers ? b : thread) * plan.workspace_bytes};
    Aligner(p, arena, plan.stats, plan.threads_each, stop).align(b);
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
