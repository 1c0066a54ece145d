// From two models' logits to a divergence's sums and its gradient. The lanes of a vector are either
// classes of one token, or one class of as many tokens.
#pragma once

#include <type_traits>

#include "cpu/tokens/divergence_arithmetic.h"

namespace fastctc::cpu::FASTCTC_ISA {

// A model's logits are `factor()` times its `value`s. A plain scale is left to the factor, so that
// two rows can be subtracted before either has been rounded.
struct LogitTransform {
  float scale, softcap;

  // A scale that is not positive would spoil a filling of -inf.
  FASTCTC_INLINE bool changes_values() const { return softcap != 0 || scale <= 0; }

  FASTCTC_INLINE float factor() const { return changes_values() ? 1 : scale; }

  FASTCTC_INLINE Floats value(Floats x) const {
    if (!changes_values()) return x;
    return softcap == 0 ? x * scale : tanh(x * (scale / softcap)) * softcap;
  }

  FASTCTC_INLINE Floats slope(Floats z) const {
    if (softcap == 0) return splat(scale);
    const Floats share = z * (1 / softcap);
    return (1 - share * share) * scale;
  }
};

FASTCTC_INLINE LogitTransform students_transform(const DivergenceOptions& options) {
  return {options.scale, options.softcap};
}

FASTCTC_INLINE LogitTransform teachers_transform(const DivergenceOptions& options) {
  const bool has_logits = options.kind != DivergenceKind::probabilities;
  return {has_logits ? options.teacher_scale : 1, options.teacher_softcap};
}

// Given probabilities, smoothed.
FASTCTC_INLINE Floats as_target(const DivergenceOptions& options, Floats probabilities) {
  return probabilities * options.teacher_scale + options.floor;
}

struct Classes {
  Floats z, below_top, q;  // the second is z - top
  ClassParts parts;
};

// What the scans of both models have found.
struct Softmaxes {
  DivergenceOptions options;
  float factor, teacher_factor;
  Floats top, log_sum, share, teacher_top, teacher_share, log_sum_gap, offset;
  Ints is_close;

  // summary_of(i) is lane i's DivergenceSummary.
  template <class F>
  FASTCTC_INLINE Softmaxes(const DivergenceOptions& given, F summary_of)
      : options(given),
        factor(students_transform(given).factor()),
        teacher_factor(teachers_transform(given).factor()) {
    top = generate<Floats>([&](int i) { return summary_of(i).student.top; });
    log_sum = generate<Floats>([&](int i) { return summary_of(i).student.log_sum; });
    teacher_top = generate<Floats>([&](int i) { return summary_of(i).teacher.top; });
    const auto teacher_sum = generate<Floats>([&](int i) { return summary_of(i).teacher.log_sum; });
    share = exp(-log_sum);
    teacher_share = exp(-teacher_sum);
    // The difference between two close logits is exact, which that of their depths is not.
    log_sum_gap = log_sum - teacher_sum;
    offset = (top - teacher_top) + log_sum_gap;
    is_close = factor == teacher_factor ? max(offset, -offset) < 1 : Ints{};
  }

  // Takes both models' values, or the student's and a weighted target.
  template <DivergenceKind kKind>
  FASTCTC_INLINE Classes classes(Floats own, Floats other) const {
    Classes found;
    // Adding zero rounds a product at once. Fused into z - top, it would miss top itself.
    found.z = own * factor + 0.0f;
    found.below_top = found.z - top;
    found.q = exp_bounded(found.below_top) * share;
    if constexpr (kKind == DivergenceKind::probabilities) {
      const Floats loss = times(other, log_sum - found.below_top);
      found.parts = {.loss = loss, .drift = Floats{}, .pull = -other};
    } else {
      const Floats teacher_below_top = (other * teacher_factor + 0.0f) - teacher_top;
      const Floats p = exp_bounded(teacher_below_top) * teacher_share;
      const Floats ratio = is_close ? (own - other) * factor - offset
                                    : (found.below_top - teacher_below_top) - log_sum_gap;
      found.parts = parts_of<kKind>(options, found.q, p, ratio);
    }
    return found;
  }
};

// Sums that are short enough for float32.
struct BlockSums {
  Floats loss, drift, pull_at_top, pull_below;

  FASTCTC_INLINE void add(const Classes& classes) {
    loss += classes.parts.loss;
    drift += classes.parts.drift;
    pull_at_top += classes.below_top == 0 ? classes.parts.pull : Floats{};
    pull_below += classes.below_top == 0 ? Floats{} : classes.parts.pull;
  }
};

// What a gradient needs beside the classes.
struct GradientTerms {
  LogitTransform transform;
  Floats soft_factor, level, sure_top, at_sure_top;
  bool has_hard;
  float temperature;
  Floats hard_factor{}, hard_dense{}, hard_at_label{};
  Ints label{};

  // token_of(i) is the number of lane i's token.
  template <class F>
  FASTCTC_INLINE GradientTerms(const DivergenceGradientParams& p, F token_of)
      : transform(students_transform(p.rows.options)),
        has_hard(p.hard.labels != nullptr),
        temperature(p.hard.temperature) {
    const auto each = [&](auto field) __attribute__((always_inline)) {
      return generate<Floats>([&](int i) { return field(token_of(i)); });
    };
    const Floats factor = each([&](int64_t n) { return p.factor[n]; });
    const Floats top = each([&](int64_t n) { return p.summary[n].student.top; });
    const Floats log_sum = each([&](int64_t n) { return p.summary[n].student.log_sum; });
    const Floats loss = each([&](int64_t n) { return p.summary[n].loss; });
    const Floats pull = each([&](int64_t n) { return p.summary[n].pull; });
    const Floats pull_below = each([&](int64_t n) { return p.summary[n].pull_below; });

    soft_factor = factor * (1 - p.hard.hard_weight);
    const Floats penalty = p.z_loss == 0 ? Floats{} : 2 * p.z_loss * (top + log_sum);
    level = loss == loss ? pull - penalty : splat(kNan);
    // At a top that has most of the probability, pull - q * level would cancel.
    sure_top = is_small(log_sum) ? Floats{} : splat(kNan);
    at_sure_top = penalty - level * (above_tangent(-log_sum) - log_sum) - pull_below;

    if (!has_hard) return;
    hard_factor = factor * p.hard.hard_weight;
    hard_dense = each([&](int64_t n) { return p.hard.terms[n].dense; });
    hard_at_label = each([&](int64_t n) { return p.hard.terms[n].label; });
    label = generate<Ints>([&](int i) { return p.hard.labels[token_of(i)]; });
  }

  // `numbers` says which classes these are.
  FASTCTC_INLINE Floats gradient(const Classes& classes, Ints numbers) const {
    const Floats slope = transform.slope(classes.z);
    const Floats by_z =
        classes.below_top == sure_top ? at_sure_top : classes.parts.pull - classes.q * level;
    const Floats of_soft = by_z * slope * soft_factor;
    if (!has_hard) return of_soft;
    const Floats softmax = exp_bounded(classes.below_top * temperature) * hard_dense;
    const Floats of_hard = numbers == label ? hard_at_label : softmax * temperature * slope;
    return (soft_factor == 0 ? Floats{} : of_soft) + of_hard * hard_factor;
  }
};

// Calls f with a type whose `value` is the kind.
template <class F>
FASTCTC_INLINE void with_kind(DivergenceKind kind, F f) {
  using Kind = DivergenceKind;
  if (kind == Kind::forward) return f(std::integral_constant<Kind, Kind::forward>{});
  if (kind == Kind::reverse) return f(std::integral_constant<Kind, Kind::reverse>{});
  if (kind == Kind::mixed) return f(std::integral_constant<Kind, Kind::mixed>{});
  return f(std::integral_constant<Kind, Kind::probabilities>{});
}

}  // namespace fastctc::cpu::FASTCTC_ISA
