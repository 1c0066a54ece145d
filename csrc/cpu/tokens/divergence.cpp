// A student's rows beside a teacher's. divergence_terms.h has what the classes add up to.
//
// Forward reads both rows from memory to scan them, and again from cache for the sums. The gradient
// reads both and writes one. Each of these three passes takes two exponentials for a class, and
// the mixed kind adds a third and a logarithm to the last two.
//
// A row is taken a block at a time, as float32. So the arithmetic is compiled once for each kind,
// and not for each pair of dtypes.
#include "cpu/common/rows.h"
#include "cpu/instruction_set.h"
#include "cpu/tokens/divergence_per_lane.h"
#include "cpu/tokens/divergence_terms.h"

namespace fastctc::cpu::FASTCTC_ISA {
namespace {

using Kind = DivergenceKind;

struct alignas(64) Block {
  float values[kBlock];
};

// A row, a block at a time.
class Source {
 public:
  const LogitTransform transform;

  FASTCTC_INLINE Source(const Rows& rows, int64_t b, int64_t t, LogitTransform given)
      : transform(given), rows_(rows), b_(b), t_(t) {}

  // Whole vectors, filled up with -inf. They are in `room`, unless the row has them as they are.
  const float* read(int64_t start, int64_t count, Block& room) const {
    const bool is_ready = rows_.dtype == Dtype::float32 && rows_.stride_v == 1;
    if (is_ready && count % kLanes == 0 && !transform.changes_values()) {
      return Row<Float32>(rows_, b_, t_).data + start;
    }
    with_format(rows_.dtype, [&](auto format) {
      const Row<decltype(format)> row(rows_, b_, t_);
      for (int64_t v = 0; v < count; v += kLanes) store(room.values + v, row.read_some(start + v));
    });
    for (int64_t v = 0; transform.changes_values() && v < count; v += kLanes) {
      const Floats z = transform.value(load<Floats>(room.values + v));
      store(room.values + v, lane_index() < int(count - v) ? z : splat(-kInf));
    }
    return room.values;
  }

  Normaliser scan() const {
    RunningSum sum;
    if (transform.scale == 1 && transform.softcap == 0) {
      with_format(rows_.dtype,
                  [&](auto format) { sum = sum_exp(Row<decltype(format)>(rows_, b_, t_)); });
      return {sum.top, sum.log_sum()};
    }
    const float factor = transform.factor();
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
  const Rows& rows_;
  int64_t b_, t_;
};

struct Pair {
  Source student, teacher;

  FASTCTC_INLINE Pair(const DivergenceRows& rows, int64_t b, int64_t t)
      : student(rows.x, b, t, students_transform(rows.options)),
        teacher(rows.teacher, b, t, teachers_transform(rows.options)) {}
};

// Calls visit(start, v, classes) for each vector of a block, and then finish(start, count).
template <Kind kKind, class Visit, class Finish>
FASTCTC_INLINE void for_each_vector(const DivergenceRows& rows, const Pair& pair,
                                    const DivergenceSummary& summary, Visit visit, Finish finish) {
  const Softmaxes softmaxes(rows.options, [&](int) -> const auto& { return summary; });
  const Row<Float32> class_weight(rows.class_weight, rows.x.width);

  for (int64_t start = 0; start < rows.x.width; start += kBlock) {
    const int64_t count = min(kBlock, rows.x.width - start);
    Block student_room, teacher_room;
    const float* of_student = pair.student.read(start, count, student_room);
    const float* of_teacher = pair.teacher.read(start, count, teacher_room);
    for (int64_t v = 0; v < count; v += kLanes) {
      __builtin_prefetch(of_student + v + kBlock);
      __builtin_prefetch(of_teacher + v + kBlock);
      Floats other = load<Floats>(of_teacher + v);
      if constexpr (kKind == Kind::probabilities) {
        other = as_target(softmaxes.options, other);
        if (class_weight.data) other *= class_weight.read_some(start + v);
        other = lane_index() < int(count - v) ? other : Floats{};
      }
      visit(start, v, softmaxes.template classes<kKind>(load<Floats>(of_student + v), other));
    }
    finish(start, count);
  }
}

template <Kind kKind>
void write_sums(const DivergenceRows& rows, const Pair& pair, DivergenceSummary& summary) {
  BlockSums block{};
  double loss = 0, drift = 0, pull_at_top = 0, pull_below = 0;
  const auto add = [&](int64_t, int64_t, const Classes& classes)
                       __attribute__((always_inline)) { block.add(classes); };
  const auto end_block = [&](int64_t, int64_t) __attribute__((always_inline)) {
    loss += fold_sum(block.loss);
    drift += fold_sum(block.drift);
    pull_at_top += fold_sum(block.pull_at_top);
    pull_below += fold_sum(block.pull_below);
    block = BlockSums{};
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
  const GradientTerms terms(p, [=](int) { return token; });
  Block block;
  const auto write = [&](int64_t start, int64_t v,
                         const Classes& classes) __attribute__((always_inline)) {
    store(block.values + v, terms.gradient(classes, lane_index() + int32_t(start + v)));
  };
  for_each_vector<kKind>(p.rows, pair, p.summary[token], write, [&](int64_t start, int64_t count) {
    write_block(p.grad, b, t, start, count, block);
  });
}

}  // namespace

void divergence(const DivergenceParams& p, int threads) {
  const DivergenceRows& rows = p.rows;
  if (divergence_takes_row_per_lane(rows.x)) return divergence_per_lane(p, threads);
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
  if (divergence_takes_row_per_lane(rows.x)) return divergence_gradient_per_lane(p, threads);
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
