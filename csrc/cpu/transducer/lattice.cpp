// The transducer's lattice, in float64 logarithms.
//
//   alpha(t, u) = log of the sum over the paths from the start to that cell
//   beta(t, u)  = log of the sum over the paths from that cell to the end
//   an arc's share of all paths = exp(alpha(its start) + its score + beta(its end) - beta(0, 0))
//
// No arc stays within a diagonal t + u, so a diagonal's cells go into the lanes of vectors. There
// are three steps: the cells' log-probabilities, the two sweeps, and the shares and terms. The
// sweeps take a thread each, and the other two steps any number. An RNN-T cell takes 13
// exponentials, 3 logarithms and 32 bytes of scratch memory.
#include "cpu/common/parallel.h"
#include "cpu/instruction_set.h"
#include "cpu/transducer/reals.h"
#include "shared/common/arena.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

constexpr int kMaxArcs = 2 * kMaxDurations;
constexpr int64_t kTaskDiagonals = 32;
constexpr int64_t kLeastThreadedCells = 1024;
constexpr double kNegligible = 1e-30;  // so that no later product is slowed by subnormal numbers

// One way to leave a cell.
struct Arc {
  int64_t frames;
  int labels;    // 0 for the blank, 1 for the label
  int duration;  // which of the durations it takes, or -1
};

struct Arcs {
  Arc each[kMaxArcs];
  int count = 0;

  explicit Arcs(const Durations& durations) {
    if (durations.count == 0) {
      each[count++] = {1, 0, -1};
      each[count++] = {0, 1, -1};
    }
    for (int i = 0; i < durations.count; ++i) {
      if (durations.frames[i] > 0) each[count++] = {durations.frames[i], 0, i};
      each[count++] = {durations.frames[i], 1, i};
    }
  }
};

// A vector of cells on one diagonal. Some lanes may lie outside the sample.
struct Run {
  int64_t diagonal, state;  // of its first lane

  FASTCTC_INLINE Reals states() const { return counting_from(state); }
  FASTCTC_INLINE Reals frames() const { return double(diagonal) - states(); }
  FASTCTC_INLINE Run before(Arc arc) const {
    return {diagonal - arc.frames - arc.labels, state - arc.labels};
  }
  FASTCTC_INLINE Run after(Arc arc) const {
    return {diagonal + arc.frames + arc.labels, state + arc.labels};
  }
};

// The softmax over the blank, the label and the other tokens, as exp(logit - highest) / total.
struct TokenSoftmax {
  Reals highest, blank, label, top, total;
};

// One sample's scratch memory. A plane has a number for each cell, diagonal by diagonal, and each
// diagonal is filled up to whole vectors.
class Sample {
 public:
  Sample(const TransducerParams& p, int64_t index, Arena& arena)
      : p_(p), index_(index), frames_(p.grid.frames[index]), size_(p.grid.sizes[index]) {
    const int64_t most_diagonals = p.grid.time + p.grid.states;
    const int64_t room = p.grid.time * p.grid.states + (most_diagonals + 2) * kRealLanes;
    const auto plane = [&] { return arena.take<double>(room); };
    starts_ = arena.take<int64_t>(most_diagonals);
    is_spoilt_ = arena.take<bool>(1);
    blank_ = plane();
    label_ = plane();
    for (int i = 0; i < p.durations.count; ++i) durations_[i] = plane();
    beta_ = plane();
    alpha_ = p.shares || p.terms ? plane() : nullptr;
  }

  int64_t diagonals() const { return frames_ > 0 ? frames_ + size_ : 0; }

  void lay_out() {
    *is_spoilt_ = false;
    int64_t used = kRealLanes;  // a vector that reaches into a diagonal may start before it
    for (int64_t n = 0; n < diagonals(); ++n) {
      starts_[n] = used - first_state(n);
      used += round_up(last_state(n) - first_state(n) + 1, kRealLanes);
    }
  }

  template <class F>
  FASTCTC_INLINE void for_each_run(int64_t diagonal, F visit) const {
    for (int64_t u = first_state(diagonal); u <= last_state(diagonal); u += kRealLanes) {
      visit(Run{diagonal, u});
    }
  }

  // The first step: log-probabilities, with sigma and the delay penalty.
  FASTCTC_INLINE void normalise(Run run) const {
    Reals scores[kTokenFields + kMaxDurations];
    gather(run, scores);
    Mask is_bad{};
    for (int i = 0; i < fields(); ++i) is_bad |= ~(scores[i] < __builtin_inf());
    if (any((Ints)is_bad)) __atomic_store_n(is_spoilt_, true, __ATOMIC_RELAXED);

    Reals blank = scores[kBlankField], label = scores[kLabelField];
    Reals of_durations{};
    if (p_.from_logits) {
      const TokenSoftmax softmax = token_softmax(scores, label_is_blank(run));
      const Reals log_total = log(max(softmax.total, splat(1.0)));
      blank = (blank - softmax.highest) - log_total;
      label = (label - softmax.highest) - log_total;
      if (p_.durations.count) of_durations = log_sum_exp(scores + kTokenFields, p_.durations.count);
    }
    const Reals earliness = double(frames_ - 1) / 2 - run.frames();
    store(blank_ + at(run), blank - p_.sigma);
    store(label_ + at(run), label - p_.sigma + p_.delay_penalty * earliness);
    for (int i = 0; i < p_.durations.count; ++i) {
      const Reals logit = scores[kTokenFields + i];
      store(durations_[i] + at(run), logit > kNever ? logit - of_durations : logit);
    }
  }

  void sweep_forward(const Arcs& arcs) const {
    if (diagonals() > 0) store(alpha_ + at({0, 0}), Reals{});
    for (int64_t n = 1; n < diagonals(); ++n) {
      for_each_run(n, [&](Run run) __attribute__((always_inline)) {
        Reals arriving[kMaxArcs];
        for (int i = 0; i < arcs.count; ++i) arriving[i] = arriving_by(arcs.each[i], run);
        store(alpha_ + at(run), log_sum_exp(arriving, arcs.count));
      });
    }
  }

  // Also writes the nll.
  void sweep_backward(const Arcs& arcs) const {
    for (int64_t n = diagonals() - 1; n >= 0; --n) {
      for_each_run(n, [&](Run run) __attribute__((always_inline)) {
        Reals leaving[kMaxArcs];
        for (int i = 0; i < arcs.count; ++i) leaving[i] = leaving_by(arcs.each[i], run);
        store(beta_ + at(run), log_sum_exp(leaving, arcs.count));
      });
    }
    p_.nll[index_] = *is_spoilt_ ? kNan : float(0 - total());
  }

  // The last step: shares and terms.
  FASTCTC_INLINE void finish(Run run, const Arcs& arcs) const {
    const Reals before = load<Reals>(alpha_ + at(run)) - total();
    const auto share_of = [&](Reals after) { return exp(min(splat(0.0), before + after)); };
    if (p_.shares) {
      const Reals share = share_of(load<Reals>(beta_ + at(run)));
      scatter(run, p_.shares, 1, share);
    }
    if (!p_.terms) return;

    Reals taken[2] = {}, of_duration[kMaxDurations];  // by `Arc::labels`, and by duration
    for (int i = 0; i < p_.durations.count; ++i) of_duration[i] = Reals{};
    for (int i = 0; i < arcs.count; ++i) {
      const Arc arc = arcs.each[i];
      const Reals share = share_of(leaving_by(arc, run));
      taken[arc.labels] += share;
      if (arc.duration >= 0) of_duration[arc.duration] += share;
    }
    write_terms(run, taken[0], taken[1], of_duration);
  }

 private:
  int fields() const { return kTokenFields + p_.durations.count; }
  int64_t first_state(int64_t diagonal) const { return max<int64_t>(0, diagonal - frames_ + 1); }
  int64_t last_state(int64_t diagonal) const { return min(diagonal, size_); }
  int64_t at(Run run) const { return starts_[run.diagonal] + run.state; }
  double total() const { return diagonals() > 0 ? beta_[at({0, 0})] : size_ == 0 ? 0 : kNever; }

  // Whether any lane is a cell. Only then may a plane be read there.
  FASTCTC_INLINE bool has_cells(Run run) const {
    return run.diagonal >= 0 && run.diagonal < diagonals() &&
           run.state <= last_state(run.diagonal) &&
           run.state + kRealLanes > first_state(run.diagonal);
  }

  FASTCTC_INLINE Reals score(Arc arc, Run from) const {
    const Reals of_token = load<Reals>((arc.labels ? label_ : blank_) + at(from));
    return arc.duration < 0 ? of_token
                            : of_token + load<Reals>(durations_[arc.duration] + at(from));
  }

  // The paths that reach these cells by the arc.
  FASTCTC_INLINE Reals arriving_by(Arc arc, Run run) const {
    const Run from = run.before(arc);
    if (!has_cells(from)) return splat(kNever);
    const Mask is_cell = (from.frames() >= 0) & (from.states() >= 0);
    return is_cell ? load<Reals>(alpha_ + at(from)) + score(arc, from) : splat(kNever);
  }

  // The paths that leave these cells by the arc. Only a blank may land on the end.
  FASTCTC_INLINE Reals leaving_by(Arc arc, Run run) const {
    const Run to = run.after(arc);
    Reals beta = splat(kNever);
    if (has_cells(to)) {
      const Mask is_cell = (to.frames() < double(frames_)) & (to.states() <= double(size_));
      beta = is_cell ? load<Reals>(beta_ + at(to)) : beta;
    } else if (to.diagonal == diagonals() && arc.labels == 0) {
      beta = to.states() == double(size_) ? Reals{} : beta;
    }
    return beta + score(arc, run);
  }

  // The index of a lane's cell in the batch. A lane past the diagonal's end repeats its last cell.
  FASTCTC_INLINE int64_t cell(Run run, int lane) const {
    const int64_t state = min(run.state + lane, last_state(run.diagonal));
    return (index_ * p_.grid.time + run.diagonal - state) * p_.grid.states + state;
  }

  FASTCTC_INLINE void gather(Run run, Reals* scores) const {
    const float* of_lane[kRealLanes];
    for (int lane = 0; lane < kRealLanes; ++lane) {
      of_lane[lane] = p_.scores + cell(run, lane) * fields();
    }
    for (int i = 0; i < fields(); ++i) {
      scores[i] = generate<Reals>([&](int lane) { return double(of_lane[lane][i]); });
    }
  }

  // To an array that has a cell's number at every `stride`.
  FASTCTC_INLINE void scatter(Run run, float* to, int64_t stride, Reals values) const {
    values = max(values, -values) < kNegligible ? Reals{} : values;
    const int64_t lanes = min<int64_t>(kRealLanes, last_state(run.diagonal) - run.state + 1);
    float* first = to + cell(run, 0) * stride;
    const int64_t step = (1 - p_.grid.states) * stride;
    for (int lane = 0; lane < lanes; ++lane) first[lane * step] = float(values[lane]);
  }

  FASTCTC_INLINE Mask label_is_blank(Run run) const {
    const int32_t* labels = p_.grid.labels + index_ * p_.grid.states + run.state;
    return generate<Mask>(
        [&](int lane) { return -int64_t(run.state + lane < size_ && labels[lane] == p_.blank); });
  }

  // A label that is the blank must not count twice.
  static FASTCTC_INLINE TokenSoftmax token_softmax(const Reals* scores, Mask label_is_blank) {
    TokenSoftmax softmax;
    softmax.highest = max(max(scores[kBlankField], scores[kLabelField]), scores[kTopField]);
    softmax.blank = exp(scores[kBlankField] - softmax.highest);
    softmax.label = exp(scores[kLabelField] - softmax.highest);
    softmax.top = exp(scores[kTopField] - softmax.highest);
    softmax.total = softmax.blank + (label_is_blank ? Reals{} : softmax.label) +
                    scores[kRestField] * softmax.top;
    return softmax;
  }

  // From the shares of the paths that leave by the blank, by the label and with each duration.
  FASTCTC_INLINE void write_terms(Run run, Reals by_blank, Reals by_label,
                                  const Reals* by_duration) const {
    const Mask is_blank = label_is_blank(run);
    const Reals passing = by_blank + by_label;
    const Reals emitted = (1 + p_.fastemit_lambda) * by_label;
    const Reals of_tokens = by_blank + emitted;
    Reals blank = is_blank ? -of_tokens : -by_blank;
    Reals label = is_blank ? -of_tokens : -emitted;
    Reals rest{};
    if (p_.from_logits) {
      Reals scores[kTokenFields + kMaxDurations];
      gather(run, scores);
      const TokenSoftmax softmax = token_softmax(scores, is_blank);
      const Reals unit = of_tokens / max(softmax.total, splat(1.0));
      blank += unit * softmax.blank;
      label += unit * softmax.label;
      rest = unit * softmax.top;
    }
    scatter(run, p_.terms + kBlankField, fields(), blank);
    scatter(run, p_.terms + kLabelField, fields(), label);
    scatter(run, p_.terms + kRestField, fields(), rest);
    for (int i = 0; i < p_.durations.count; ++i) {
      Reals term = -by_duration[i];
      if (p_.from_logits) term += passing * exp(load<Reals>(durations_[i] + at(run)));
      scatter(run, p_.terms + kTokenFields + i, fields(), term);
    }
  }

  const TransducerParams& p_;
  const int64_t index_, frames_, size_;
  int64_t* starts_;  // of each diagonal in a plane, less its first state
  bool* is_spoilt_;
  double *blank_, *label_, *durations_[kMaxDurations], *alpha_, *beta_;
};

int64_t sample_bytes(const TransducerParams& p) {
  Arena arena{0};
  if (p.grid.batch > 0) Sample(p, 0, arena);
  return arena.used;
}

}  // namespace

int64_t transducer_lattice_scratch(const TransducerParams& p, int) {
  return p.grid.batch * sample_bytes(p);
}

void transducer_lattice(const TransducerParams& p, void* scratch, int threads) {
  const CellGrid& grid = p.grid;
  const Arcs arcs(p.durations);
  const int64_t bytes = sample_bytes(p);
  if (grid.batch * grid.time * grid.states < kLeastThreadedCells) threads = 1;
  ask_for_huge_pages(scratch, grid.batch * bytes);
  const auto sample_at = [&](int64_t index) {
    Arena arena{reinterpret_cast<uintptr_t>(scratch) + index * bytes};
    return Sample(p, index, arena);
  };
  const auto for_all_runs = [&](auto is_wanted, auto visit) {
    const int64_t tasks = ceil_div(grid.time + grid.states, kTaskDiagonals);
    parallel_for(grid.batch * tasks, threads, [&](int64_t task, int) {
      if (!is_wanted(task / tasks)) return;
      const Sample sample = sample_at(task / tasks);
      const int64_t first = task % tasks * kTaskDiagonals;
      for (int64_t n = first; n < min(first + kTaskDiagonals, sample.diagonals()); ++n) {
        sample.for_each_run(n, [&](Run run) { visit(sample, run); });
      }
    });
  };

  for (int64_t index = 0; index < grid.batch; ++index) sample_at(index).lay_out();
  for_all_runs([](int64_t) { return true; },
               [](const Sample& sample, Run run) { sample.normalise(run); });

  const int sweeps = p.shares || p.terms ? 2 : 1;
  parallel_for(grid.batch * sweeps, threads, [&](int64_t task, int) {
    const Sample sample = sample_at(task / sweeps);
    if (task % sweeps == 0) return sample.sweep_backward(arcs);
    sample.sweep_forward(arcs);
  });
  if (sweeps == 1) return;

  for_all_runs([&](int64_t index) { return __builtin_isfinite(p.nll[index]); },
               [&](const Sample& sample, Run run) { sample.finish(run, arcs); });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
