// A student's rows beside a teacher's. divergence_arithmetic.h has each class's formulas.
//
// Forward reads both rows from memory to scan them, and again from cache for the sums. The gradient
// reads both and writes one. Each of these three passes takes two exponentials for a class, and
// the mixed kind adds a third and a logarithm to the last two.
//
// A row is taken a block at a time, as float32. So the arithmetic is compiled once for each kind,
// and not for each pair of dtypes.
#include <type_traits>

#include "cpu/common/rows.h"
#include "cpu/instruction_set.h"
#include "cpu/tokens/divergence_arithmetic.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

using Kind = DivergenceKind;

struct alignas(64) Block {
  float values[kBlock];
};

// A row whose logits are `scale()` times the values of its blocks. A plain scale is left to the
// reader, who can then subtract two rows before either has been rounded.
class Source {
 public:
  FASTCTC_INLINE Source(const Rows& rows, int64_t b, int64_t t, float scale, float softcap)
      : rows_(rows), b_(b), t_(t), scale_(scale), softcap_(softcap) {}

  FASTCTC_INLINE float scale() const { return is_transformed() ? 1 : scale_; }

  FASTCTC_INLINE Floats slope(Floats z) const {
    if (softcap_ == 0) return splat(scale_);
    const Floats share = z * (1 / softcap_);
    return (1 - share * share) * scale_;
  }

  // Whole vectors, filled up with -inf. They are in `room`, unless the row has them as they are.
  const float* read(int64_t start, int64_t count, Block& room) const {
    const bool is_ready = rows_.dtype == Dtype::float32 && rows_.stride_v == 1;
    if (is_ready && count % kLanes == 0 && !is_transformed()) {
      return Row<Float32>(rows_, b_, t_).data + start;
    }
    with_format(rows_.dtype, [&](auto format) {
      const Row<decltype(format)> row(rows_, b_, t_);
      for (int64_t v = 0; v < count; v += kLanes) store(room.values + v, row.read_some(start + v));
    });
    for (int64_t v = 0; is_transformed() && v < count; v += kLanes) {
      const Floats x = load<Floats>(room.values + v);
      const Floats z = softcap_ == 0 ? x * scale_ : tanh(x * (scale_ / softcap_)) * softcap_;
      store(room.values + v, lane_index() < int(count - v) ? z : splat(-kInf));
    }
    return room.values;
  }

  Normaliser scan() const {
    RunningSum sum;
    if (scale_ == 1 && softcap_ == 0) {
      with_format(rows_.dtype,
                  [&](auto format) { sum = sum_exp(Row<decltype(format)>(rows_, b_, t_)); });
      return {sum.top, sum.log_sum()};
    }
    const float factor = scale();
    for (int64_t start = 0; start < rows_.width; start += kBlock) {
      const int64_t count = min(kBlock, rows_.width - start);
      Block room;
      const float* values = read(start, count, room);
      for (int64_t v = 0; v < count; v += kLanes) {
        __builtin_prefetch(values + v + kBlock);
        store(room.values + v, load<Floats>(values + v) * factor);
      }
      sum.add(Row<Float32>(room.values, kBlock), 0, round_up(count, kLanes), nullptr);
    }
    return {sum.top, sum.log_sum()};
  }

 private:
  // A scale that is not positive would spoil the filling.
  FASTCTC_INLINE bool is_transformed() const { return softcap_ != 0 || scale_ <= 0; }

  const Rows& rows_;
  int64_t b_, t_;
  float scale_, softcap_;
};

struct Pair {
  Source student, teacher;

  FASTCTC_INLINE Pair(const DivergenceRows& rows, int64_t b, int64_t t)
      : student(rows.x, b, t, rows.options.scale, rows.options.softcap),
        teacher(rows.teacher, b, t,
                rows.options.kind == Kind::probabilities ? 1 : rows.options.teacher_scale,
                rows.options.teacher_softcap) {}
};

// A vector of classes.
struct Classes {
  Floats z, below_top, q;  // the second is z - top
  ClassParts parts;
};

// Calls visit(start, v, classes) for each vector of a block, and then finish(start, count).
template <Kind kKind, class Visit, class Finish>
FASTCTC_INLINE void for_each_vector(const DivergenceRows& rows, const Pair& pair,
                                    const DivergenceSummary& summary, Visit visit, Finish finish) {
  const DivergenceOptions options = rows.options;
  const Normaliser student = summary.student, teacher = summary.teacher;
  const float scale = pair.student.scale(), teacher_scale = pair.teacher.scale();
  const float share = __builtin_expf(-student.log_sum);
  const float teacher_share = __builtin_expf(-teacher.log_sum);
  // The difference between two close logits is exact, which that of their depths is not.
  const float log_sum_gap = student.log_sum - teacher.log_sum;
  const float offset = (student.top - teacher.top) + log_sum_gap;
  const Ints is_close = splat(-int32_t(scale == teacher_scale && __builtin_fabsf(offset) < 1));
  const Row<Float32> class_weight(rows.class_weight, rows.x.width);

  for (int64_t start = 0; start < rows.x.width; start += kBlock) {
    const int64_t count = min(kBlock, rows.x.width - start);
    Block student_room, teacher_room;
    const float* of_student = pair.student.read(start, count, student_room);
    const float* of_teacher = pair.teacher.read(start, count, teacher_room);
    for (int64_t v = 0; v < count; v += kLanes) {
      __builtin_prefetch(of_student + v + kBlock);
      __builtin_prefetch(of_teacher + v + kBlock);
      const Floats own = load<Floats>(of_student + v), other = load<Floats>(of_teacher + v);
      Classes classes;
      // Adding zero rounds a product at once. Fused into z - top, it would miss top itself.
      classes.z = own * scale + 0.0f;
      classes.below_top = classes.z - student.top;
      classes.q = exp_bounded(classes.below_top) * share;
      if constexpr (kKind == Kind::probabilities) {
        Floats target = other * options.teacher_scale + options.floor;
        if (class_weight.data) target *= class_weight.read_some(start + v);
        target = lane_index() < int(count - v) ? target : Floats{};
        const Floats loss = times(target, student.log_sum - classes.below_top);
        classes.parts = {.loss = loss, .drift = Floats{}, .pull = -target};
      } else {
        const Floats teacher_below_top = (other * teacher_scale + 0.0f) - teacher.top;
        const Floats p = exp_bounded(teacher_below_top) * teacher_share;
        const Floats ratio = is_close ? (own - other) * scale - offset
                                      : (classes.below_top - teacher_below_top) - log_sum_gap;
        classes.parts = parts_of<kKind>(options, classes.q, p, ratio);
      }
      visit(start, v, classes);
    }
    finish(start, count);
  }
}

template <Kind kKind>
void write_sums(const DivergenceRows& rows, const Pair& pair, DivergenceSummary& summary) {
  Floats losses{}, drifts{}, pulls_at_top{}, pulls_below{};
  double loss = 0, drift = 0, pull_at_top = 0, pull_below = 0;
  const auto add = [&](int64_t, int64_t, const Classes& classes) __attribute__((always_inline)) {
    losses += classes.parts.loss;
    drifts += classes.parts.drift;
    pulls_at_top += classes.below_top == 0 ? classes.parts.pull : Floats{};
    pulls_below += classes.below_top == 0 ? Floats{} : classes.parts.pull;
  };
  const auto end_block = [&](int64_t, int64_t) __attribute__((always_inline)) {
    loss += fold_sum(losses);
    drift += fold_sum(drifts);
    pull_at_top += fold_sum(pulls_at_top);
    pull_below += fold_sum(pulls_below);
    losses = drifts = pulls_at_top = pulls_below = Floats{};
  };
  for_each_vector<kKind>(rows, pair, summary, add, end_block);
  summary.loss = float(loss);
  summary.drift = float(drift);
  summary.pull = float(pull_at_top + pull_below);
  summary.pull_below = float(pull_below);
}

void write_block(const Rows& to, int64_t b, int64_t t, int64_t start, int64_t count,
                 const Block& block) {
  with_format(to.dtype, [&](auto format) {
    const Row<decltype(format)> row(to, b, t);
    int64_t v = 0;
    for (; v + kLanes <= count; v += kLanes) row.write(start + v, load<Floats>(block.values + v));
    if (v == count) return;
    row.place(count - v, [&](int i) { return start + v + i; }, load<Floats>(block.values + v));
  });
}

template <Kind kKind>
void write_gradient(const DivergenceGradientParams& p, int64_t b, int64_t t, int64_t token) {
  const Pair pair(p.rows, b, t);
  const DivergenceSummary summary = p.summary[token];
  const Normaliser student = summary.student;
  const float factor = p.factor[token];
  const float soft_factor = factor * (1 - p.hard.hard_weight);
  const float penalty = p.z_loss == 0 ? 0 : 2 * p.z_loss * (student.top + student.log_sum);
  const float level = summary.loss == summary.loss ? summary.pull - penalty : kNan;
  // At a top that has most of the probability, pull - q * level would cancel.
  const float sure_top = student.log_sum < 0.5f ? 0 : kNan;
  const float at_sure_top =
      penalty - level * __builtin_expm1f(-student.log_sum) - summary.pull_below;

  const bool has_hard = p.hard.labels != nullptr;
  const float temperature = p.hard.temperature;
  const float hard_factor = factor * p.hard.hard_weight;
  const TokenTerms hard = has_hard ? p.hard.terms[token] : TokenTerms{};
  const int32_t label = has_hard ? p.hard.labels[token] : -1;

  Block block;
  const auto write = [&](int64_t start, int64_t v,
                         const Classes& classes) __attribute__((always_inline)) {
    const Floats slope = pair.student.slope(classes.z);
    const Floats by_z =
        classes.below_top == sure_top ? splat(at_sure_top) : classes.parts.pull - classes.q * level;
    Floats grad = by_z * slope * soft_factor;
    if (has_hard) {
      const Floats softmax = exp_bounded(classes.below_top * temperature) * hard.dense;
      const Floats of_hard = lane_index() == int32_t(label - start - v)
                                 ? splat(hard.label)
                                 : softmax * temperature * slope;
      grad = (soft_factor == 0 ? Floats{} : grad) + of_hard * hard_factor;
    }
    store(block.values + v, grad);
  };
  for_each_vector<kKind>(p.rows, pair, summary, write, [&](int64_t start, int64_t count) {
    write_block(p.grad, b, t, start, count, block);
  });
}

// Calls f with a type whose `value` is the kind.
template <class F>
FASTCTC_INLINE void with_kind(Kind kind, F f) {
  if (kind == Kind::forward) return f(std::integral_constant<Kind, Kind::forward>{});
  if (kind == Kind::reverse) return f(std::integral_constant<Kind, Kind::reverse>{});
  if (kind == Kind::mixed) return f(std::integral_constant<Kind, Kind::mixed>{});
  return f(std::integral_constant<Kind, Kind::probabilities>{});
}

}  // namespace

void divergence(const DivergenceParams& p, int threads) {
  const DivergenceRows& rows = p.rows;
  for_each_row(rows.x, threads, [&](int64_t b, int64_t t) {
    const int64_t token = b * rows.x.time + t;
    const bool is_live = !rows.live || rows.live[token];
    const bool has_logits = rows.options.kind != Kind::probabilities;
    const Pair pair(rows, b, t);
    DivergenceSummary& summary = p.summary[token];
    if (p.with_scan) {
      summary.student = is_live ? pair.student.scan() : Normaliser{};
      summary.teacher = is_live && has_logits ? pair.teacher.scan() : Normaliser{};
    }
    if (!p.with_sums) return;
    summary.loss = summary.drift = summary.pull = summary.pull_below = 0;
    if (!is_live) return;
    with_kind(rows.options.kind,
              [&](auto kind) { write_sums<decltype(kind)::value>(rows, pair, summary); });
  });
}

void divergence_gradient(const DivergenceGradientParams& p, int threads) {
  const DivergenceRows& rows = p.rows;
  if (p.grad.data != rows.x.data) ask_for_huge_pages(p.grad);
  for_each_row(rows.x, threads, [&](int64_t b, int64_t t) {
    const int64_t token = b * rows.x.time + t;
    if (p.factor[token] == 0 || (rows.live && !rows.live[token])) {
      return with_format(p.grad.dtype,
                         [&](auto format) { clear_row(Row<decltype(format)>(p.grad, b, t)); });
    }
    with_kind(rows.options.kind,
              [&](auto kind) { write_gradient<decltype(kind)::value>(p, b, t, token); });
  });
}

}  // namespace fastctc::cpu::FASTCTC_ISA
